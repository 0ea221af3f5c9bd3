"""The processes that run tasks. They hold no farm file, so a hung share cannot stop a kill."""
