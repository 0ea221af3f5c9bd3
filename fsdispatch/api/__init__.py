"""Python on the farm."""
