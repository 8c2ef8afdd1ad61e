"""The public command, run as a user runs it."""

import json
import subprocess
import sys
import tempfile
from pathlib import Path


def quantcheck(*words, env=None, runner=None):
    """The JSON report, with the exit code and what was printed. `runner` replaces the shell."""
    split = words.index("--") if "--" in words else len(words)
    with tempfile.TemporaryDirectory() as scratch:
        path = Path(scratch, "report.json")
        arguments = [*words[:split], "--json", path, *words[split:]]
        if runner:
            done = runner(list(map(str, arguments)))
        else:
            command = [sys.executable, "-m", "quantcheck", *map(str, arguments)]
            done = subprocess.run(command, capture_output=True, text=True, env=env)
        if not path.exists():
            raise RuntimeError(f"no report, exit code {done.returncode}:\n{done.stderr}")
        return json.loads(path.read_text()) | {"exit_code": done.returncode, "stdout": done.stdout}


def defects(report):
    """Failing findings, apart from the loss budget and symptoms of loss."""
    return [
        it
        for it in report["findings"]
        if it["severity"] == "fail" and ("blame" in it["evidence"] or it["code"] == "damaged-file")
    ]


def places(report):
    """The modules with a defect. Lint and the engine may both name one."""
    named = (it["location"] and it["location"]["module"] for it in defects(report))
    return list(dict.fromkeys(named))


def skipped(report):
    return [check for check in report["checks"] if check["status"] == "skipped"]


def codes(report):
    return [finding["code"] for finding in report["findings"]]


def finding(report, code):
    found = [it for it in report["findings"] if it["code"] == code]
    assert found, f"no {code} in:\n{report['stdout']}"
    return found[0]
