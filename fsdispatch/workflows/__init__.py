"""Workflows: a TOML file of steps that wrap programs, run as the Python calls of one job.

`document` reads a file, `planning` makes a `plan` of it, and `submitting` starts the job. Its
`tasks` spawn one another, and have `running` make each step's outputs in the `results` folder.
"""
