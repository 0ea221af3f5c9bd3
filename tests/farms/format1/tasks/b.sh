echo slow; echo careful >&2; sleep 2
