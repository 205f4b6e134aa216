"""Errors that reach the user as one sentence."""


class InputError(Exception):
    """Bad usage or input. The message names the cause and, where there is one, the remedy."""


class Unreadable(InputError):
    """The system would not let us read a file."""
