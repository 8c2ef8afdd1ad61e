"""The file of a soak's bad requests, in OpenAI's batch layout, which `--prompts` reads too."""

import json
import os
import tempfile
from contextlib import suppress
from pathlib import Path

from quantcheck._engines.openai.fields import Body
from quantcheck._recording.cache import cache_folder

# For each kind of fault. A server that is bad throughout would fill the disk.
_MOST_SAVED = 1000


class BadRequests:
    """Each is written as it comes, so that they outlive a run that is killed."""

    def __init__(self) -> None:
        self.path: Path | None = None
        self._counts: dict[str, int] = {}

    def add(self, number: int, route: str, body: Body, fault: str, reply: str) -> None:
        self._counts[fault] = self._counts.get(fault, 0) + 1
        if self._counts[fault] > _MOST_SAVED:
            return
        row = {"custom_id": f"soak-{number}", "method": "POST", "url": f"/v1{route}", "body": body}
        # The counts matter more than the file, so a full disk does not end the soak.
        with suppress(OSError):
            self.path = self.path or _new_file()
            with self.path.open("a", encoding="utf-8") as file:
                print(json.dumps(row | {"fault": fault, "reply": reply}), file=file)


def _new_file() -> Path:
    """An empty file that only the user can read, since it will hold their prompts."""
    folder = cache_folder() / "soak"
    with suppress(OSError):
        folder.mkdir(parents=True, exist_ok=True)
    writable = folder if os.access(folder, os.W_OK) else None
    descriptor, name = tempfile.mkstemp(".jsonl", "bad-requests-", writable)
    os.close(descriptor)
    return Path(name)
