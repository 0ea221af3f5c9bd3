"""A workflow's steps as tasks of a graph, and the folder that holds what they make.

Both sides use this package: `workflows` to submit the tasks, and `slot.steps` to run them.
"""
