"""`data_parallel`, and the attaching of DDP and FSDP2 models."""
