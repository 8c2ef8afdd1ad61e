"""The public command, run as a user runs it."""

import json
import subprocess
import sys
import tempfile
from pathlib import Path


def quantcheck(*args, env=None, runner=None):
    """Run a command, and return its JSON report with `exit_code` and `stdout` added.

    `runner(argv)` replaces the subprocess.
    """
    argv = list(map(str, args))
    split = argv.index("--") if "--" in argv else len(argv)
    with tempfile.TemporaryDirectory() as scratch:
        if "--json" not in argv[:split]:
            argv[split:split] = ["--json", str(Path(scratch, "report.json"))]
        path = Path(argv[argv.index("--json") + 1])
        if runner:
            done = runner(argv)
        else:
            command = [sys.executable, "-m", "quantcheck", *argv]
            done = subprocess.run(command, capture_output=True, text=True, env=env)
        if not path.exists():
            raise RuntimeError(f"no report, exit code {done.returncode}:\n{done.stderr}")
        return json.loads(path.read_text()) | {"exit_code": done.returncode, "stdout": done.stdout}


def defects(report):
    """Failing findings, apart from the loss budget and symptoms of loss."""
    return [
        finding
        for finding in report["findings"]
        if finding["severity"] == "fail"
        and ("blame" in finding["evidence"] or finding["code"] == "damaged-file")
    ]


def places(report):
    """The modules with a defect. Lint and the engine may both name one."""
    named = (defect["location"] and defect["location"]["module"] for defect in defects(report))
    return list(dict.fromkeys(named))


def skipped(report):
    return [check for check in report["checks"] if check["status"] == "skipped"]


def statuses(report):
    """Each check's status, by the check's name."""
    return {check["name"]: check["status"] for check in report["checks"]}


def codes(report):
    return [finding["code"] for finding in report["findings"]]


def finding(report, code):
    """The first finding with this code, which must exist."""
    found = [finding for finding in report["findings"] if finding["code"] == code]
    assert found, f"no {code} in:\n{report['stdout']}"
    return found[0]
