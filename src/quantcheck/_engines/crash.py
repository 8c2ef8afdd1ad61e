"""The root error behind an engine's death, and whose problem it is."""

import re
import signal
from pathlib import Path

from quantcheck._engines.process import Ending
from quantcheck._errors import describe
from quantcheck._schema.measurements import Crash

# vLLM's own processes log their error, and the driver raises one of these in its place.
_SECOND_HAND = re.compile(
    r"EngineDeadError|Engine core initialization failed|WorkerProc initialization failed"
    r"|Worker failed with error|Executor failed|RuntimeError: cancelled|died unexpectedly"
)
_WORKER_DIED = re.compile(r"Worker proc (\S+) died unexpectedly \(exit code: (-?\d{1,2})\)")
_LOG_PREFIX = re.compile(
    r"^(\([^)]*pid=\d+\) )?(ERROR [\d-]+ [\d:]+ \[[^\]]+\] ?)?(\[rank\d+\]: )?"
)
_OUT_OF_MEMORY = re.compile(
    r"out of memory|OutOfMemory|MemoryError|can't allocate memory|Cannot allocate memory"
    r"|died: Killed|No available memory for the cache"
    r"|KV cache is needed|less than desired \w+ memory",
    re.IGNORECASE,
)
_NO_KERNEL = re.compile(
    r"is not supported for the current GPU|Minimum capability|Min capability"
    r"|quantization is currently not supported in|Forced \w+ kernel \w+ is not supported"
    r"|No \w+ MoE backend supports|requires .{0,40}(AVX|AMX)"
)
# On a GPU this is the checkpoint's shapes; on a CPU, a format that only GPUs run.
_NO_KERNEL_ON_CPU = re.compile(
    r"Failed to find a kernel|'_OpNamespace' '_\w*C' object has no attribute"
    r"|from the 'CPU' backend|KeyError: <PlatformEnum.CPU|0 active drivers|not compiled with CUDA"
    r"|does not support ray"
)
_LONGEST_ERROR = 600
_LOG_TAIL_BYTES = 2**22


def root_error(error: BaseException) -> str:
    """The bottom of a `raise ... from` chain, with its place if it has no words."""
    while error.__cause__ is not None:
        error = error.__cause__
    frame = error.__traceback__
    while frame is not None and frame.tb_next is not None:
        frame = frame.tb_next
    if str(error) or frame is None:
        return describe(error)
    code = frame.tb_frame.f_code
    return (
        f"{describe(error)} in {code.co_qualname} ({Path(code.co_filename).name}:{frame.tb_lineno})"
    )


def first_logged_error(log: str) -> str | None:
    """The last line of the log's first traceback that is not an echo of another process's."""
    frame, in_traceback = "", False
    for line in (_LOG_PREFIX.sub("", line) for line in log.splitlines()):
        if line.startswith("Traceback (most recent call last)"):
            in_traceback = True
        elif in_traceback and (
            place := re.match(r'\s+File ".*?([^/]+)", line (\d+), in (.+)', line)
        ):
            frame = f" in {place[3]} ({place[1]}:{place[2]})"
        elif in_traceback and re.match(r"[\w.]+(Error|Exception)\b", line):
            if not _SECOND_HAND.search(line):
                return line if ":" in line else line + frame
            in_traceback = False
    return None


def explain(ending: Ending, log: Path, *, on_cpu: bool) -> Crash:
    def crash(kind: str, error: str) -> Crash:
        fields = {"kind": kind, "stage": ending.stage, "error": error[:_LONGEST_ERROR]}
        return Crash.model_validate(fields | {"log": str(log)})

    if ending.stalled_for is not None:
        return crash("hang", f"no progress for {ending.stalled_for:.0f} seconds")
    error = ending.last_event.get("crash")
    if error is None:
        code = ending.exit_code
        if code == -9:
            return crash("out-of-memory", "the process was killed, as happens when memory runs out")
        return crash("crash", _death("the engine's process", code))
    if _SECOND_HAND.search(error):
        tail = log.read_bytes()[-_LOG_TAIL_BYTES:].decode(errors="replace")
        died = _WORKER_DIED.search(tail)
        error = first_logged_error(tail) or (died and _death(died[1], int(died[2]))) or error
    if _OUT_OF_MEMORY.search(error):
        return crash("out-of-memory", error)
    lacks_kernel = _NO_KERNEL.search(error) or (on_cpu and _NO_KERNEL_ON_CPU.search(error))
    return crash("no-kernel" if lacks_kernel else "crash", error)


def _death(who: str, code: int | None) -> str:
    is_signal = code is not None and -code in signal.valid_signals()
    return f"{who} died: {signal.strsignal(-(code or 0)) if is_signal else f'exit code {code}'}"
