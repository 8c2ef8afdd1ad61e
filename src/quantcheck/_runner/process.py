"""A child process for one engine, so that memory comes back and a crash can be reported.

The child reads requests from its standard input. It writes events to its standard output as
JSON lines, and everything else to a log.
"""

import json
import os
import queue
import signal
import subprocess
import sys
import threading
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any, Self

import psutil

from quantcheck._environment import number_from
from quantcheck._runner.shared_memory import SharedMemory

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
# Threads that spin while they wait all but stop an engine that shares its cores with another.
# Alone, it is about a tenth quicker if they do.
_SHARING_CORES = {"OMP_WAIT_POLICY": "PASSIVE"}
_LOOPBACK = {"VLLM_HOST_IP": "127.0.0.1", "GLOO_SOCKET_IFNAME": "lo"}


@dataclass(frozen=True, slots=True)
class Ending:
    """How a child ended. `last_event` is its final word, if it had one."""

    last_event: dict[str, Any]
    stage: str
    exit_code: int | None
    stalled_for: float | None = None


def engine_environment(*, one_machine: bool = True) -> dict[str, str]:
    defaults = _ENVIRONMENT | (_LOOPBACK if one_machine and sys.platform == "linux" else {})
    # With the working folder off the path, no file in a checkpoint can pose as a module.
    return defaults | dict(os.environ) | {"PYTHONSAFEPATH": "1"}


def can_share_cores() -> bool:
    return all(os.environ.get(name, it).upper() == it for name, it in _SHARING_CORES.items())


class Child:
    """`python -m module words`. On leaving, none of its processes stays, however it ends."""

    def __init__(
        self,
        module: str,
        words: list[str],
        log: Path,
        scratch: Path,
        one_machine: bool,
        shares_cores: bool = False,
        variables: Iterable[tuple[str, str]] = (),
    ) -> None:
        environment = engine_environment(one_machine=one_machine) | dict(variables)
        environment |= {"TMPDIR": str(scratch), "PYTHONSAFEPATH": "1"}
        stall = number_from("QUANTCHECK_STALL_SECONDS", most=threading.TIMEOUT_MAX / 2)
        self._stall, self._shared = stall or _DEFAULT_STALL_SECONDS, SharedMemory()
        self._events: queue.Queue[dict[str, Any] | None] = queue.Queue()
        self._has_ended = False
        with log.open("wb") as log_file:
            self._process = subprocess.Popen(
                [sys.executable, "-m", module, *words],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=log_file,
                env=_SHARING_CORES | environment if shares_cores else environment,
                start_new_session=True,
            )
        self._shared.watch(self._process.pid)
        reading = (self._process.stdout, self._events)
        threading.Thread(target=_read_events, args=reading, daemon=True).start()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        if not self._has_ended:
            self._has_ended = True
            self._shared.look(self._process.pid)
            with suppress(BrokenPipeError), self._process:
                _end(self._process)
            self._shared.remove()

    @property
    def is_alive(self) -> bool:
        return self._process.poll() is None

    def send(self, line: str) -> None:
        """If it has died, `follow` says so."""
        assert self._process.stdin is not None
        with suppress(BrokenPipeError):
            self._process.stdin.write(line.encode() + b"\n")
            self._process.stdin.flush()

    def follow(self, on_progress: Callable[[str, float | None], None]) -> Ending:
        """Up to its next event that is not progress."""
        stage, allowance = "starting", self._stall
        while True:
            try:
                event = self._events.get(timeout=allowance)
            except queue.Empty:
                return Ending({}, stage, None, stalled_for=allowance)
            if event is None or "stage" not in event:
                # How it exits matters only if it has failed.
                with suppress(subprocess.TimeoutExpired):
                    self._process.wait(_EXIT_SECONDS if event is None or "crash" in event else 0)
                return Ending(event or {}, stage, self._process.returncode)
            stage, allowance = event["stage"], self._stall + event.get("extra_seconds", 0)
            on_progress(stage, event.get("done"))


def run_child(
    module: str,
    job: Path,
    log: Path,
    *,
    one_machine: bool,
    on_progress: Callable[[str, float | None], None],
    spare: Child | None = None,
    variables: Iterable[tuple[str, str]] = (),
) -> Ending:
    """`spare` is a process of that module that waits for a job."""
    with spare or Child(
        module, [str(job)], log, job.parent, one_machine, variables=variables
    ) as child:
        if spare:
            child.send(json.dumps([str(job), str(log)]))
        return child.follow(on_progress)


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
        self.requests: queue.Queue[bytes] = queue.Queue()
        lifeline = os.dup(0)
        os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
        threading.Thread(target=self._die_with_parent, args=(lifeline,), daemon=True).start()

    def send(self, **event: Any) -> None:
        print(json.dumps({"quantcheck": event}), file=self._pipe, flush=True)

    def _die_with_parent(self, lifeline: int) -> None:
        """The pipe closes when the parent goes, even if it was killed outright."""
        shared = SharedMemory()
        for line in os.fdopen(lifeline, "rb"):
            self.requests.put(line)
        shared.look(os.getpid())
        shared.remove()
        if hasattr(os, "killpg"):
            os.killpg(os.getpid(), signal.SIGKILL)
        os._exit(1)
