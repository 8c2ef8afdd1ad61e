"""A file of the driver's, which a worker may or may not be able to open."""

import os
from pathlib import Path
from typing import NamedTuple, Self


class SameFile(NamedTuple):
    """A path with the identity of the file that the driver finds there."""

    path: str
    # Another machine may have another file at that path.
    stamp: list[int]

    @classmethod
    def at(cls, path: Path) -> Self:
        stat = path.stat()
        stamp = [stat.st_dev, stat.st_ino, stat.st_size, stat.st_ctime_ns]
        return cls(os.path.abspath(path), stamp)

    def is_here(self) -> bool:
        """Whether this process can read that same file."""
        return os.access(self.path, os.R_OK) and self.at(Path(self.path)) == self
