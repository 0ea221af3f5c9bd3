"""Workflows: a TOML file of steps that wrap programs, run as the Python calls of one job."""


class StepFailed(Exception):
    """Its text is the whole story: the fault is not in any Python code."""
