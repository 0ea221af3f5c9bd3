"""The processes that run tasks. They hold no farm file, so a hung share cannot stop a kill."""

STRAY_GRACE_SECONDS = 1.0  # For what a task left running, such as `> >(gzip)`, to finish.
