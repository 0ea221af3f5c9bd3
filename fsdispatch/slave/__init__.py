"""Claiming tickets, keeping slots busy and storing what they return."""
