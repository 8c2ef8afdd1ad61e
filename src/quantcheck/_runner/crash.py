"""The root error behind an engine's death, and whose problem it is."""

import os
import re
import signal
import traceback
from contextlib import suppress
from pathlib import Path

from quantcheck._engines.root_errors import HANG, Cause, cause_of
from quantcheck._errors import BugError, describe
from quantcheck._runner.process import Outcome
from quantcheck._runner.protocol import Failure
from quantcheck._schema.measurements import Crash

# vLLM's own processes log their error, and the driver raises one of these in its place.
_RELAYED_ERROR = re.compile(
    r"EngineDeadError|Engine core initialization failed|WorkerProc initialization failed"
    r"|Worker failed with error|Executor failed|RuntimeError: cancelled|died unexpectedly"
    r"|Connection (closed|reset) by peer|remote process exited"
)
_WORKER_DIED = re.compile(r"Worker proc (\S+) died unexpectedly \(exit code: (-?\d{1,2})\)")
_LOG_PREFIX = re.compile(
    r"^(\([^)]*pid=\d+\) )?(ERROR [\d-]+ [\d:]+ \[[^\]]+\] ?)?(\[rank\d+\]: )?"
)
_LONGEST_ERROR = 600
_LOG_TAIL_BYTES, _LAST_LINES = 2**22, 5
_MACHINE_FAULTS = ("machine", "out-of-memory")


def root_cause(error: BaseException) -> BaseException:
    """The bottom of a `raise ... from` chain."""
    while error.__cause__ is not None:
        error = error.__cause__
    return error


def root_error(error: BaseException) -> str:
    """The root cause as one line, with its place if it has no message."""
    error = root_cause(error)
    if str(error) or error.__traceback__ is None:
        return describe(error)
    *_, (frame, line) = traceback.walk_tb(error.__traceback__)
    code = frame.f_code
    return f"{describe(error)} in {code.co_qualname} ({Path(code.co_filename).name}:{line})"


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
            if not _RELAYED_ERROR.search(line):
                return line if ":" in line else line + frame
            in_traceback = False
    return None


def explain(outcome: Outcome, log: Path, *, on_cpu: bool) -> Crash:
    """Why an engine's process gave no result. Raises BugError if quantcheck's own code failed."""

    def crash(error: str, cause: Cause) -> Crash:
        excerpt = error[:_LONGEST_ERROR]
        return Crash(
            kind=cause.kind, stage=outcome.stage, error=excerpt, log=str(log), advice=cause.advice
        )

    if outcome.stalled_for is not None:
        return crash(f"no progress for {outcome.stalled_for:.0f} seconds", HANG)
    failure = outcome.message if isinstance(outcome.message, Failure) else None
    if failure and failure.is_unmeasurable:
        return crash(failure.error, Cause("unmeasurable", ""))
    error = failure.error if failure else None
    if error is None or _RELAYED_ERROR.search(error):
        tail = _tail(log)
        died = _WORKER_DIED.search(tail)
        if error is None:
            # A library that aborts the process has its last message in the log.
            error = _death("the engine's process", outcome.exit_code)
            last = (line.strip() for line in reversed(tail.splitlines()[-_LAST_LINES:]))
            if logged := next((line for line in last if _is_machine_fault(line, on_cpu)), None):
                error += f", after {logged}"
        else:
            error = first_logged_error(tail) or (died and _death(died[1], int(died[2]))) or error
    cause = cause_of(error, on_cpu)
    if failure and failure.is_bug and cause.kind in ("crash", "unexplained"):
        raise BugError(
            f"{error:.{_LONGEST_ERROR}}, while {outcome.stage}. This is a bug in quantcheck, and "
            f"says nothing about the model. The traceback is in {log}"
        )
    return crash(error, cause)


def _is_machine_fault(line: str, on_cpu: bool) -> bool:
    is_routine = re.search(r"\b(INFO|WARN(ING)?|DEBUG)\b", line)
    return not is_routine and cause_of(line, on_cpu).kind in _MACHINE_FAULTS


def _tail(log: Path) -> str:
    with suppress(OSError), log.open("rb") as file:
        file.seek(max(0, file.seek(0, os.SEEK_END) - _LOG_TAIL_BYTES))
        return file.read().decode(errors="replace")
    return ""


def _death(who: str, code: int | None) -> str:
    is_signal = code is not None and -code in signal.valid_signals()
    return f"{who} died: {signal.strsignal(-(code or 0)) if is_signal else f'exit code {code}'}"
