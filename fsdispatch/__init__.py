"""A task farm that needs only a shared folder."""
