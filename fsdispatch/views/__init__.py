"""A farm's state, shown to people and to scripts."""
