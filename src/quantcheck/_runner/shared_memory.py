"""The files that an engine's ranks make in /dev/shm, and remove only in an orderly shutdown."""

import os
import threading
from contextlib import suppress
from pathlib import Path

import psutil

_FOLDER = Path("/dev/shm")
_SECONDS_BETWEEN_LOOKS = 0.2


class SharedMemory:
    """Made before the engine starts. Only a file that is newer, and that it shares, is its own."""

    def __init__(self) -> None:
        self._before, self._stop = _listed(), threading.Event()
        # inode: name. A semaphore is mapped under the name that it had before it was linked.
        self._own: dict[int, str] = {}

    def watch(self, group: int) -> None:
        """A rank that dies takes its maps with it, so they are read while it runs."""

        def look_again() -> None:
            while not self._stop.wait(_SECONDS_BETWEEN_LOOKS):
                self.look(group)

        threading.Thread(target=look_again, daemon=True).start()

    def look(self, group: int) -> None:
        new = {n: it for n, it in _listed().items() if n not in self._before and n not in self._own}
        for pid in psutil.pids() if new else ():
            with suppress(OSError):
                maps = Path(f"/proc/{pid}/maps").read_bytes() if os.getpgid(pid) == group else b""
                shared = (it.split() for it in maps.splitlines() if b" /dev/shm/" in it)
                inodes = {int(fields[4]) for fields in shared if fields[1] == b"rw-s"}
                self._own = self._own | {n: new[n] for n in inodes & new.keys()}

    def remove(self) -> None:
        self._stop.set()
        for _, name in self._own.items() & _listed().items():
            with suppress(OSError):
                (_FOLDER / name).unlink()


def _listed() -> dict[int, str]:
    with suppress(OSError), os.scandir(_FOLDER) as entries:
        return {it.inode(): it.name for it in entries}
    return {}
