"""Submitting work to a farm and reading its state."""
