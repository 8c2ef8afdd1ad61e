"""A child process for one engine, so that memory comes back and a crash can be reported.

`protocol`'s messages go over the child's standard input and output, and all else that it prints
goes to a log.
"""

import os
import queue
import signal
import subprocess
import sys
import threading
from collections.abc import Callable
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Self

import psutil

from quantcheck._environment import number_from
from quantcheck._runner.protocol import Failure, Message, Progress, decode, encode
from quantcheck._runner.shared_memory import SharedMemory
from quantcheck._scratch import scratch_folder

CHILD_MODULE = "quantcheck._runner.child"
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
# Even in eager mode vLLM compiles a helper of its sampler, which on a CPU takes longer than the
# whole run, and needs a C++ compiler.
_NO_COMPILATION = {"TORCH_COMPILE_DISABLE": "1"}
_LOOPBACK = {"VLLM_HOST_IP": "127.0.0.1", "GLOO_SOCKET_IFNAME": "lo"}


@dataclass(frozen=True, slots=True)
class Startup:
    """What must be settled before a process imports an engine."""

    engine: str
    disables_compilation: bool = False
    is_on_one_machine: bool = True
    # The environment variables of a pasted `vllm serve` command.
    variables: tuple[tuple[str, str], ...] = ()
    # Another engine may run on the same cores.
    shares_cores: bool = False


@dataclass(frozen=True, slots=True)
class Outcome:
    """How a request ended. `message` is None if the child died or hung before it answered."""

    message: Message | None
    stage: str
    exit_code: int | None
    stalled_for: float | None = None


def engine_environment(startup: Startup | None = None) -> dict[str, str]:
    """The environment of an engine's process. Without `startup`, that of any on this machine."""
    startup = startup or Startup(engine="")
    defaults = dict(_ENVIRONMENT)
    if startup.is_on_one_machine and sys.platform == "linux":
        defaults |= _LOOPBACK
    if startup.disables_compilation:
        defaults |= _NO_COMPILATION
    if startup.shares_cores:
        defaults |= _SHARING_CORES
    # With the working folder off the path, no file in a checkpoint can pose as a module.
    return defaults | dict(os.environ) | dict(startup.variables) | {"PYTHONSAFEPATH": "1"}


def can_share_cores() -> bool:
    """Whether the user's environment lets an engine's threads sleep while they wait."""
    return all(
        os.environ.get(name, value).upper() == value for name, value in _SHARING_CORES.items()
    )


class Child:
    """The child's process group and pipes.

    On leaving, none of its processes, temporary files or shared memory stays, however it ended.
    Without a `log` the child is prewarmed: it imports the engine while it waits for its job.
    """

    def __init__(self, startup: Startup, log: Path | None = None) -> None:
        stall = number_from("QUANTCHECK_STALL_SECONDS", most=threading.TIMEOUT_MAX / 2)
        self._stall_seconds = stall or _DEFAULT_STALL_SECONDS
        self._shared_memory = SharedMemory()
        # None ends each.
        self._incoming: queue.Queue[Message | None] = queue.Queue()
        self._outgoing: queue.Queue[Message | None] = queue.Queue()
        argv = [sys.executable, "-m", CHILD_MODULE, *([] if log else [startup.engine])]
        with ExitStack() as cleanup:
            scratch = cleanup.enter_context(scratch_folder())
            environment = engine_environment(startup) | {"TMPDIR": str(scratch)}
            self._process = self._spawn(argv, environment, log or Path(os.devnull))
            cleanup.callback(self._kill)
            self._shared_memory.watch(self._process.pid)
            threading.Thread(target=self._read, args=(self._process.stdout,), daemon=True).start()
            threading.Thread(target=self._write, args=(self._process.stdin,), daemon=True).start()
            self._cleanup = cleanup.pop_all()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._cleanup.close()

    @property
    def is_alive(self) -> bool:
        return self._process.poll() is None

    def send(self, message: Message) -> None:
        """Queue a message. This never blocks: if the child is dead or hung, `receive` says so."""
        self._outgoing.put(message)

    def receive(self, on_progress: Callable[[str, float | None], None]) -> Outcome:
        """Wait for the child's next message that is not progress."""
        stage, timeout = "starting", self._stall_seconds
        while True:
            try:
                message = self._incoming.get(timeout=timeout)
            except queue.Empty:
                return Outcome(None, stage, None, stalled_for=timeout)
            if not isinstance(message, Progress):
                break
            stage, timeout = message.stage, self._stall_seconds + message.extra_seconds
            on_progress(stage, message.done)
        if message is None or isinstance(message, Failure):
            with suppress(subprocess.TimeoutExpired):
                self._process.wait(_EXIT_SECONDS)
        return Outcome(message, stage, self._process.poll())

    def _spawn(
        self, argv: list[str], environment: dict[str, str], log: Path
    ) -> subprocess.Popen[bytes]:
        with log.open("ab") as log_file:
            return subprocess.Popen(
                argv,
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=log_file,
                env=environment,
                start_new_session=True,
            )

    def _read(self, pipe: IO[bytes]) -> None:
        with suppress(ValueError, OSError):
            for message in filter(None, map(decode, pipe)):
                self._incoming.put(message)
        self._incoming.put(None)

    def _write(self, pipe: IO[bytes]) -> None:
        with suppress(ValueError, OSError):
            while message := self._outgoing.get():
                pipe.write(encode(message))
                pipe.flush()

    def _kill(self) -> None:
        self._outgoing.put(None)
        self._shared_memory.scan(self._process.pid)
        with suppress(BrokenPipeError), self._process:
            _kill_group(self._process)
        self._shared_memory.remove()


def _kill_group(child: subprocess.Popen[bytes]) -> None:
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


class ParentPipe:
    """The child's end of the pipes. It takes over the standard input and output."""

    def __init__(self) -> None:
        self._to_parent = os.fdopen(os.dup(1), "wb")
        os.dup2(2, 1)
        self._incoming: queue.Queue[Message] = queue.Queue()
        from_parent = os.dup(0)
        os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
        threading.Thread(target=self._read, args=(from_parent,), daemon=True).start()

    def send(self, message: Message) -> None:
        self._to_parent.write(encode(message))
        self._to_parent.flush()

    def receive(self) -> Message:
        return self._incoming.get()

    def _read(self, from_parent: int) -> None:
        """Queue the parent's messages, and die with it: the pipe closes even if it is killed."""
        shared_memory = SharedMemory()
        with suppress(ValueError):
            for message in filter(None, map(decode, os.fdopen(from_parent, "rb"))):
                self._incoming.put(message)
        shared_memory.scan(os.getpid())
        shared_memory.remove()
        if hasattr(os, "killpg"):
            os.killpg(os.getpid(), signal.SIGKILL)
        os._exit(1)
