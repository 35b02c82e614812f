"""Measurements that are too long for the test suite, or that need the library's insides."""
