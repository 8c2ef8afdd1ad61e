"""A recording copied to the user's own folder, which appears whole or not at all."""

import os
import re
import shutil
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from quantcheck._checkpoint.locate import MANIFEST, SEAL, STAND_IN
from quantcheck._errors import QuantcheckError, trying_to
from quantcheck._files import scratch_beside
from quantcheck._recording.manifest import Manifest
from quantcheck._recording.store import seal

_TENSOR_FILE = re.compile(
    r"(hidden-\d+|probes-\w+|head|streams|replayed|experts|embedding|tower|side)\.safetensors"
)
_SWAP_ATTEMPTS = 5


def export(
    source: Path, manifest: Manifest, out: Path, write_stand_in: Callable[[Path], None]
) -> int:
    """Returns its size in bytes."""
    partial = scratch_beside(out)
    with trying_to("write", out):
        try:
            (partial / STAND_IN).mkdir(parents=True)
            manifest.files = {
                k: it for k, it in manifest.files.items() if _TENSOR_FILE.fullmatch(k)
            }
            for name in manifest.files:
                shutil.copyfile(source / name, partial / name)
            write_stand_in(partial / STAND_IN)
            seal(partial, manifest)
            size = sum(path.stat().st_size for path in partial.rglob("*") if path.is_file())
            require_replaceable(out, is_marked=True)
            _swap(partial, out)
        finally:
            shutil.rmtree(partial, ignore_errors=True)
    return size


def _swap(partial: Path, out: Path) -> None:
    """Of two runs that write one folder, the later wins."""
    for attempts_left in reversed(range(_SWAP_ATTEMPTS)):
        old = scratch_beside(out)
        with suppress(FileNotFoundError):
            out.rename(old)
        try:
            partial.rename(out)
            return
        except BaseException as error:
            # This fails if another run has just put its own there.
            with suppress(OSError):
                old.rename(out)
            if not (attempts_left and isinstance(error, OSError)):
                raise
        finally:
            shutil.rmtree(old, ignore_errors=True)


def require_replaceable(out: Path, *, is_marked: bool) -> None:
    """Only a recording is ever replaced."""
    with trying_to("write", out), suppress(FileNotFoundError):
        for name in sorted(os.listdir(out)):
            is_ours = name in (MANIFEST, SEAL, STAND_IN) or _TENSOR_FILE.fullmatch(name)
            if not (is_marked and is_ours) and name != ".DS_Store":
                raise QuantcheckError(
                    f"--out {out} holds {name}, which is no part of a recording and would be "
                    "lost. Name a new folder."
                )
