"""Loaded by the processes that tests start. Importing and tracing make little garbage."""

import gc

gc.set_threshold(100_000)
