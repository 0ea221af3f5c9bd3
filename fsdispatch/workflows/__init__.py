"""Reads, checks and submits workflows, which are TOML files of steps that wrap programs.

`document` reads one file, `plan` resolves its names, and `workflow` submits it as a graph.
"""
