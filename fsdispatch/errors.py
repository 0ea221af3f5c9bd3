"""The errors that users are meant to see."""


class FarmError(Exception):
    """Bad input or set-up. The message names the cause and the remedy."""
