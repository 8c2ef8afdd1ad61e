"""From a report's findings to a repaired copy of a checkpoint."""


class UnrepairableError(Exception):
    """A fix can't be made. The message says why, as a clause to follow "It can't be done:"."""
