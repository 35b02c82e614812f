"""Plain collectives: those that reach c10d's own ops, from Python or from C++."""
