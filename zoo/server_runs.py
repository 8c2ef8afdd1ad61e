"""What the sections of reports/servers.md share: recordings, and results kept in .cache/servers."""

import json
import tempfile
from functools import cache
from pathlib import Path

from zoo import store
from zoo.command import quantcheck
from zoo.run import RUNNER

RESULTS = store.ROOT / ".cache/servers"
REPEATS = 20


def cached(name, make, *arguments):
    """The result of `make` from .cache/servers, where it is put on first use."""
    path = RESULTS / f"{name}.json"
    if not path.exists():
        with tempfile.TemporaryDirectory() as scratch:
            path.write_text(json.dumps(make(Path(scratch), *arguments)))
        print(name, flush=True)
    return json.loads(path.read_text())


@cache
def recording(model):
    if not (folder := RESULTS / model.rpartition("/")[2]).exists():
        quantcheck("record", model, "--out", folder, "--preset", "quick", runner=RUNNER)
    return folder


def compare(target, *flags, model=store.MODEL):
    return quantcheck("compare", recording(model), target, *flags, runner=RUNNER)


def outcome(report):
    codes = (
        f"`{finding['code']}`" for finding in report["findings"] if finding["severity"] != "info"
    )
    return report["verdict"], ", ".join(dict.fromkeys(codes))
