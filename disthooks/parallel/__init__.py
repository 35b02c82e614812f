"""`data_parallel`: its entry point, and its step in the backward graph."""
