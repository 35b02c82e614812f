"""The run time of `data_parallel(shard=True)`."""
