"""The files that an engine's ranks make in /dev/shm, and remove only in an orderly shutdown."""

import os
import threading
from contextlib import suppress
from pathlib import Path

import psutil

_FOLDER = Path("/dev/shm")
_SECONDS_BETWEEN_SCANS = 0.2


class SharedMemory:
    """One engine's files in /dev/shm: those that are newer than this object, and that it maps."""

    def __init__(self) -> None:
        self._before, self._stop = _listed(), threading.Event()
        # inode: name. A semaphore is mapped under the name that it had before it was linked.
        self._own: dict[int, str] = {}

    def watch(self, group: int) -> None:
        """Scan a process group in the background, since a rank that dies takes its maps with it."""

        def keep_scanning() -> None:
            while not self._stop.wait(_SECONDS_BETWEEN_SCANS):
                self.scan(group)

        threading.Thread(target=keep_scanning, daemon=True).start()

    def scan(self, group: int) -> None:
        """Note the new files that a process group has mapped as shared."""
        known = self._before.keys() | self._own.keys()
        new = {inode: name for inode, name in _listed().items() if inode not in known}
        for pid in psutil.pids() if new else ():
            with suppress(OSError):
                maps = Path(f"/proc/{pid}/maps").read_bytes() if os.getpgid(pid) == group else b""
                shared = (line.split() for line in maps.splitlines() if b" /dev/shm/" in line)
                inodes = {int(fields[4]) for fields in shared if fields[1] == b"rw-s"}
                self._own = self._own | {inode: new[inode] for inode in inodes & new.keys()}

    def remove(self) -> None:
        self._stop.set()
        for _, name in self._own.items() & _listed().items():
            with suppress(OSError):
                (_FOLDER / name).unlink()


def _listed() -> dict[int, str]:
    with suppress(OSError), os.scandir(_FOLDER) as entries:
        return {entry.inode(): entry.name for entry in entries}
    return {}
