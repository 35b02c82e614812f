"""The replicated form of `data_parallel`: each rank holds the whole model."""
