"""A child process for one engine, so that memory comes back and a crash can be reported.

The child writes events to its standard output as JSON lines, and everything else to a log.
"""

import json
import os
import queue
import signal
import subprocess
import sys
import threading
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

import psutil

from quantcheck._engines.shared_memory import SharedMemory
from quantcheck._environment import number_from

_DEFAULT_STALL_SECONDS = 900
_EXIT_SECONDS = 15
# The user's own settings win over these.
_ENVIRONMENT = {
    # This child already gives the isolation that vLLM's extra process would, it starts faster, and
    # its batches are the same every time.
    "VLLM_ENABLE_V1_MULTIPROCESSING": "0",
    "VLLM_WORKER_MULTIPROC_METHOD": "spawn",
    "VLLM_NO_USAGE_STATS": "1",
    "VLLM_LOGGING_COLOR": "0",
    "TOKENIZERS_PARALLELISM": "false",
}
_LOOPBACK = {"VLLM_HOST_IP": "127.0.0.1", "GLOO_SOCKET_IFNAME": "lo"}


@dataclass(frozen=True, slots=True)
class Ending:
    """How a child ended. `last_event` is its final word, if it had one."""

    last_event: dict[str, Any]
    stage: str
    exit_code: int | None
    stalled_for: float | None = None


def stall_seconds() -> float:
    chosen = number_from("QUANTCHECK_STALL_SECONDS", most=threading.TIMEOUT_MAX / 2)
    return chosen or _DEFAULT_STALL_SECONDS


def engine_environment(*, one_machine: bool = True) -> dict[str, str]:
    defaults = _ENVIRONMENT | (_LOOPBACK if one_machine and sys.platform == "linux" else {})
    # With the working folder off the path, no file in a checkpoint can pose as a module.
    return defaults | dict(os.environ) | {"PYTHONSAFEPATH": "1"}


def run_child(
    module: str,
    job: Path,
    log: Path,
    *,
    one_machine: bool,
    on_progress: Callable[[str, float | None], None],
) -> Ending:
    """Run `python -m module job`, and leave none of its processes behind, however it ends."""
    stall = stall_seconds()
    environment = engine_environment(one_machine=one_machine) | {"TMPDIR": str(job.parent)}
    shared = SharedMemory()
    with (
        log.open("wb") as log_file,
        subprocess.Popen(
            [sys.executable, "-m", module, str(job)],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=log_file,
            env=environment,
            start_new_session=True,
        ) as child,
    ):
        try:
            shared.watch(child.pid)
            return _follow(child, stall, on_progress)
        finally:
            shared.look(child.pid)
            _end(child)
            shared.remove()


def _follow(
    child: subprocess.Popen[bytes], stall: float, on_progress: Callable[[str, float | None], None]
) -> Ending:
    events: queue.Queue[dict[str, Any] | None] = queue.Queue()
    threading.Thread(target=_read_events, args=(child.stdout, events), daemon=True).start()
    stage, allowance = "starting", stall
    while True:
        try:
            event = events.get(timeout=allowance)
        except queue.Empty:
            return Ending({}, stage, None, stalled_for=allowance)
        if event is None or "stage" not in event:
            with suppress(subprocess.TimeoutExpired):
                child.wait(_EXIT_SECONDS)
            return Ending(event or {}, stage, child.returncode)
        stage, allowance = event["stage"], stall + event.get("extra_seconds", 0)
        on_progress(stage, event.get("done"))


def _read_events(pipe: IO[bytes], events: queue.Queue[dict[str, Any] | None]) -> None:
    with suppress(ValueError, OSError):
        for line in pipe:
            if line.startswith(b'{"quantcheck"'):
                events.put(json.loads(line)["quantcheck"])
    events.put(None)


def _end(child: subprocess.Popen[bytes]) -> None:
    if hasattr(os, "killpg"):
        # The group still holds the workers after the child itself has died.
        with suppress(ProcessLookupError, PermissionError):
            os.killpg(child.pid, signal.SIGKILL)
    elif child.poll() is None:
        parent = psutil.Process(child.pid)
        for process in [*parent.children(recursive=True), parent]:
            with suppress(psutil.Error):
                process.kill()
    child.wait()


class EventPipe:
    """The child's end."""

    def __init__(self) -> None:
        self._pipe = os.fdopen(os.dup(1), "w")
        os.dup2(2, 1)
        lifeline = os.dup(0)
        os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
        threading.Thread(target=self._die_with_parent, args=(lifeline,), daemon=True).start()

    def send(self, **event: Any) -> None:
        print(json.dumps({"quantcheck": event}), file=self._pipe, flush=True)

    @staticmethod
    def _die_with_parent(lifeline: int) -> None:
        """The pipe closes when the parent goes, even if it was killed outright."""
        shared = SharedMemory()
        os.read(lifeline, 1)
        shared.look(os.getpid())
        shared.remove()
        if hasattr(os, "killpg"):
            os.killpg(os.getpid(), signal.SIGKILL)
        os._exit(1)
