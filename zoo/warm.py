"""The command in this process, with each engine forked from one that has imported vLLM already.

Those imports are half of a short run. vLLM and every pass are as real as ever.
"""

import importlib.util
import io
import json
import multiprocessing
import os
import signal
import subprocess
import sys
import tempfile
from contextlib import contextmanager, nullcontext, redirect_stderr, redirect_stdout, suppress
from unittest.mock import patch

from quantcheck._cli import main
from quantcheck._engines.discovery import find_hardware
from quantcheck._runner import child
from quantcheck._runner.process import Ending

_FORKS = multiprocessing.get_context("forkserver")
_FORKS.set_forkserver_preload(["zoo.warm_imports"])
_PATIENCE_SECONDS = 900


def can_fork():
    return bool(importlib.util.find_spec("vllm")) and not find_hardware().gpu_bytes


def run(words):
    with forking():
        return in_this_process(words)


@contextmanager
def forking():
    with (
        patch("quantcheck._runner.job.run_child", _run_child),
        patch("quantcheck._runner.engine_runner.prewarmed", nullcontext),
    ):
        yield


def in_this_process(words):
    printed, complaints = io.StringIO(), io.StringIO()
    with (
        patch("sys.argv", ["quantcheck", *words]),
        patch("signal.signal"),
        redirect_stdout(printed),
        redirect_stderr(complaints),
    ):
        try:
            main()
        except SystemExit as ending:
            code = ending.code
    return subprocess.CompletedProcess(words, code, printed.getvalue(), complaints.getvalue())


def _run_child(_, job, log, **__):
    events = job.with_name("events.jsonl")
    lifeline, held = _FORKS.Pipe(duplex=False)
    process = _FORKS.Process(target=_become_the_child, args=(job, log, events, lifeline))
    with held:
        process.start()
        try:
            process.join(_PATIENCE_SECONDS)
        finally:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
    sent = [json.loads(line)["quantcheck"] for line in events.read_text().splitlines()]
    stage = [event["stage"] for event in sent if "stage" in event][-1]
    return Ending({} if "stage" in sent[-1] else sent[-1], stage, process.exitcode)


def _become_the_child(job, log, events, lifeline):
    assert "vllm" in sys.modules
    os.setsid()
    os.environ["TMPDIR"] = tempfile.tempdir = str(job.parent)
    with events.open("w") as output, log.open("w") as errors:
        for number, file in enumerate((lifeline, output, errors)):
            os.dup2(file.fileno(), number)
    child.main(job)
