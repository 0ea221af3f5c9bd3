"""Turning a script, a line or a template into a program and its arguments."""
