"""Masters, slaves and clients as running threads of one process."""
