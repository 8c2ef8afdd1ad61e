"""The command in this process, with each engine forked from one that has imported vLLM already.

Those imports are half of a short run. vLLM and every pass are as real as ever.
"""

import importlib.util
import io
import multiprocessing
import os
import subprocess
import sys
import tempfile
from contextlib import contextmanager, nullcontext, redirect_stderr, redirect_stdout
from unittest.mock import patch

from quantcheck._cli import main
from quantcheck._engines.discovery import find_hardware
from quantcheck._runner import child
from quantcheck._runner.process import Child

_FORKS = multiprocessing.get_context("forkserver")
_FORKS.set_forkserver_preload(["zoo.warm_imports"])


def can_fork():
    return bool(importlib.util.find_spec("vllm")) and not find_hardware().gpu_bytes


def run(argv):
    with forking():
        return in_this_process(argv)


@contextmanager
def forking():
    with (
        patch("quantcheck._runner.engine_process.Child", _child),
        patch("quantcheck._runner.engine_runner.prewarmed", nullcontext),
    ):
        yield


def in_this_process(argv):
    printed, errors = io.StringIO(), io.StringIO()
    with (
        patch("sys.argv", ["quantcheck", *argv]),
        patch("signal.signal"),
        redirect_stdout(printed),
        redirect_stderr(errors),
    ):
        try:
            main()
        except SystemExit as exiting:
            code = exiting.code
    return subprocess.CompletedProcess(argv, code, printed.getvalue(), errors.getvalue())


def _child(startup, log=None):
    """A fork, unless the engine shares cores: OpenMP reads that variable on import."""
    return (Child if startup.shares_cores else _ForkedChild)(startup, log)


class _ForkedChild(Child):
    def _spawn(self, argv, environment, log):
        return _Fork(environment["TMPDIR"], log)


class _Fork:
    """What Child uses of subprocess.Popen."""

    def __init__(self, scratch, log):
        (its_stdin, stdin), (stdout, its_stdout) = (_FORKS.Pipe(duplex=False) for _ in range(2))
        self._process = _FORKS.Process(
            target=_run_child, args=(its_stdin, its_stdout, log, scratch)
        )
        with its_stdin, its_stdout, stdin, stdout:
            self._process.start()
            self.stdin = os.fdopen(os.dup(stdin.fileno()), "wb")
            self.stdout = os.fdopen(os.dup(stdout.fileno()), "rb")
        self.pid = self._process.pid

    def poll(self):
        return self._process.exitcode

    def wait(self, timeout=None):
        self._process.join(timeout)

    def __enter__(self):
        # It may not have made its own process group yet.
        self._process.kill()

    def __exit__(self, *_):
        self.stdout.close()
        self.stdin.close()


def _run_child(stdin, stdout, log, scratch):
    assert "vllm" in sys.modules
    os.setsid()
    os.environ["TMPDIR"] = tempfile.tempdir = scratch
    with stdin, stdout, log.open("ab") as stderr:
        for number, file in enumerate((stdin, stdout, stderr)):
            os.dup2(file.fileno(), number)
    child.main()


if __name__ == "__main__":
    # A forked child must find these functions under the module's own name.
    from zoo import warm

    done = (warm.run if can_fork() else warm.in_this_process)(sys.argv[1:])
    print(done.stdout)
    print(done.stderr, file=sys.stderr)
    sys.exit(done.returncode)
