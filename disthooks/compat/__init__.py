"""Every use that `disthooks` makes of PyTorch's private interfaces."""
