"""From findings to a changed copy of a checkpoint."""


class UnrepairableError(Exception):
    """The message says why, to follow "It can't be done:"."""
