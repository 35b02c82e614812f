"""The sharded form of `data_parallel`: each rank holds a part of each parameter."""
