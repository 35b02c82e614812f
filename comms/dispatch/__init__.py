"""From an op or an eager call to a transport: the order of collectives, and waiting for them."""
