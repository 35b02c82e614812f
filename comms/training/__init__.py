"""Averaging gradients: the run time of `data_parallel`, and the hook for DDP."""
