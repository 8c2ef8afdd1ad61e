"""However a run ends, it leaves no process and no half-written file."""

import json
import os
import signal
import subprocess
import sys
import time

import psutil
import pytest

from quantcheck._runner.process import Child, Startup


def wait_for(condition):
    deadline = time.monotonic() + 120
    while not (value := condition()):
        assert time.monotonic() < deadline
        time.sleep(0.02)
    return value


def is_gone(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


@pytest.fixture
def started(tiny_model, tmp_path):
    """A run whose engine process has just started, and that process."""

    def start(*argv, **env):
        (tmp_path / "tmp").mkdir()
        env |= {"QUANTCHECK_CACHE": str(tmp_path / "cache"), "TMPDIR": str(tmp_path / "tmp")}
        command = [sys.executable, "-m", "quantcheck", *argv, tiny_model()]
        parent = subprocess.Popen(
            [*command, "--json", tmp_path / "report.json"],
            env=os.environ | env,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            # A shell starts background jobs with SIGINT ignored.
            preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
        )
        next(line for line in parent.stdout if "starting the engine" in line)
        return parent, psutil.Process(parent.pid).children()[0]

    return start


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_ctrl_c_or_termination_leaves_nothing(started, tiny_model, tmp_path, number):
    (tmp_path / "report.json").write_text("the last report")
    parent, engine = started("compare", tiny_model())
    parent.send_signal(number)
    assert "Traceback" not in parent.communicate()[0]
    assert parent.returncode == 128 + number
    assert is_gone(engine)
    assert (tmp_path / "report.json").read_text() == "the last report"
    assert [path.suffix for path in tmp_path.glob("cache/recordings/*")] in ([], [".lock"])
    assert list((tmp_path / "tmp").iterdir()) == []


def test_the_engine_dies_with_a_parent_that_is_killed_outright(started):
    parent, engine = started("smoke")
    parent.kill()
    parent.communicate()
    assert wait_for(lambda: is_gone(engine))


@pytest.mark.parametrize(
    ("number", "code", "message"),
    [
        (signal.SIGSEGV, 2, "Segmentation fault"),
        (signal.SIGKILL, 2, "ran out of memory"),
        (signal.SIGSTOP, 2, "no progress for 3 seconds"),
    ],
)
def test_an_engine_that_dies_or_hangs_is_reported(started, tmp_path, number, code, message):
    parent, engine = started("smoke", QUANTCHECK_STALL_SECONDS="3")
    engine.send_signal(number)
    parent.communicate()
    assert parent.returncode == code
    assert is_gone(engine)
    assert message in json.dumps(json.loads((tmp_path / "report.json").read_text()))


def test_workers_are_ended_after_the_process_that_started_them_has_died(tmp_path, monkeypatch):
    (tmp_path / "abandons.py").write_text(
        "import os, subprocess, sys\n"
        "from quantcheck._runner.process import ParentPipe\n"
        "from quantcheck._runner.protocol import Progress\n"
        "parent = ParentPipe()\n"
        "worker = subprocess.Popen([sys.executable, '-c', 'import time; time.sleep(300)'])\n"
        "parent.send(Progress(str(worker.pid)))\n"
        "os._exit(3)\n"
    )
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    monkeypatch.setattr("quantcheck._runner.process.CHILD_MODULE", "abandons")
    with Child(Startup("transformers"), tmp_path / "log") as child:
        outcome = child.receive(lambda *_: None)
    assert outcome.exit_code == 3
    worker = int(outcome.stage)
    assert wait_for(lambda: not psutil.pid_exists(worker) or is_gone(psutil.Process(worker)))
