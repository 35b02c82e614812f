"""The run time of `data_parallel`, and the adapters for DDP and FSDP2."""
