"""The engines' logs in the cache, of which the newest are kept."""

import re
import tempfile
import uuid
from contextlib import suppress
from pathlib import Path

_KEPT_LOGS = 50
# The folder may hold other people's logs, and `compare-20260115.log` could be anyone's.
_OURS = re.compile(r"[a-z]+-[0-9a-f]{8}\.quantcheck\.log")


def new_log(logs: Path, task: str) -> Path:
    """The path for one engine's log. It is among the temporary files if `logs` is read-only."""
    name = f"{task}-{uuid.uuid4().hex[:8]}.quantcheck.log"
    try:
        logs.mkdir(parents=True, exist_ok=True)
        (logs / name).touch()
    except OSError:
        return Path(tempfile.gettempdir(), name)
    # Another run may be tidying up.
    with suppress(OSError):
        ours = (path for path in logs.iterdir() if _OURS.fullmatch(path.name))
        for old in sorted(ours, key=lambda path: path.stat().st_mtime)[:-_KEPT_LOGS]:
            old.unlink()
    return logs / name
