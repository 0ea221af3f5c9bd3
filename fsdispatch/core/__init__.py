"""Records and the scheduler: events in, decisions out, with no I/O, clock or randomness."""
