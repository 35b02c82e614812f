"""The run time of a replicated `data_parallel` model: it averages each gradient once."""
