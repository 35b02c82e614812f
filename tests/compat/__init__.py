"""Unmodified architectures, run eagerly, with stock `torch.compile`, and with disthooks."""
