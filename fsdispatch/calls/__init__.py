"""Python on the farm.

A call goes from `executor` through `caller`, which has `encoding` pickle it, to a slave. There
`worker` runs it, and it may use `task`. `caller` then gives its `promise` the result.
"""
