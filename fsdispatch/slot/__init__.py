"""The processes that run tasks. They keep no farm file open, so no hung share stops a kill."""
