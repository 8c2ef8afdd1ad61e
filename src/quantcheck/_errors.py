"""The exceptions that cross module boundaries."""

import errno
import re
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

_EXHAUSTED = (errno.ENOSPC, errno.EDQUOT, errno.ENOMEM, errno.EMFILE, errno.ENFILE)
_BUG = "a bug in quantcheck"
# A device reports a kernel's failure, or a lack of memory, to whatever code next waits for it.
_FROM_A_DEVICE = re.compile(r"(?i:memory)|CUDA|CUBLAS|NCCL|HIP error|gloo")


class QuantcheckError(Exception):
    """There is no report to give: the message names the cause. The command exits with 2."""


class DamagedFileError(QuantcheckError):
    """A checkpoint's file is missing, cut short or unreadable."""


class NoReferenceError(QuantcheckError):
    """This machine can't run the reference. Where there is a report, it is inconclusive."""


class BugError(QuantcheckError):
    """quantcheck's own code failed in an engine's process. It says nothing about the model."""


class UnmeasurableError(Exception):
    """One measurement can't be trusted on this model, so its check is skipped with this reason."""

    @property
    def is_bug(self) -> bool:
        return str(self).startswith(_BUG)


class EngineError(RuntimeError):
    """A failure that an engine reported without raising, or that an emulated kernel reproduces."""


@contextmanager
def blaming_the_reference() -> Iterator[None]:
    """Turn a damaged file into an error. In QUANT it is a verdict, but REF must be readable."""
    try:
        yield
    except DamagedFileError as error:
        raise QuantcheckError(f"The reference is damaged. {error}") from None


@contextmanager
def blaming_the_machine() -> Iterator[None]:
    """Turn a lack of memory, disk space or file descriptors into a QuantcheckError."""
    try:
        yield
    except MemoryError:
        raise QuantcheckError("This machine ran out of memory.") from None
    except OSError as error:
        if error.errno not in _EXHAUSTED:
            raise
        place = f" ({error.filename})" if error.filename else ""
        raise QuantcheckError(f"{error.strerror}{place}. Free some, and run it again.") from None


@contextmanager
def trying_to(verb: str, path: object, kind: type[Exception] = QuantcheckError) -> Iterator[None]:
    """Turn an OSError into a `kind` that says "Can't {verb} {path}"."""
    try:
        yield
    except OSError as error:
        raise kind(f"Can't {verb} {path}: {error.strerror}.") from None


@contextmanager
def explained(
    failure: str,
    kind: type[Exception] = QuantcheckError,
    *,
    passing: tuple[type[Exception], ...] = (),
) -> Iterator[None]:
    """Turn any error from a library, but those in `passing`, into a `kind` that says `failure`.

    Only a QuantcheckError gets a full stop, since a skipped check's reason has none.
    """
    try:
        yield
    except passing:
        raise
    except Exception as error:
        message = f"{failure} ({describe(error):.300})"
        if issubclass(kind, QuantcheckError):
            raise kind(f"{message}.") from None
        raise kind(message) from error


def describe(error: BaseException) -> str:
    """An exception as one line, with its type unless it is one of ours."""
    text = " ".join(str(error).split())
    if isinstance(error, QuantcheckError | UnmeasurableError):
        return text
    return f"{type(error).__name__}: {text}" if text else type(error).__name__


def is_own_bug(error: BaseException) -> bool:
    """Whether quantcheck's code failed, and not an engine's or the machine.

    A library such as torch raises on behalf of its caller, so the last frame that is quantcheck's
    or an engine's decides.
    """
    expected = (QuantcheckError, UnmeasurableError, EngineError, NotImplementedError)
    if isinstance(error, (*expected, MemoryError, OSError, ImportError, SystemExit)):
        return False
    return _own_place(error) is not None and not _FROM_A_DEVICE.search(describe(error))


def why_unmeasured(error: BaseException) -> str:
    """The reason to give for a check whose hook or worker call raised this."""
    if is_own_bug(error):
        return f"{_BUG} ({describe(error):.300} in {_own_place(error)})"
    return describe(error)


def _own_place(error: BaseException) -> str | None:
    """The last frame of quantcheck's, unless an engine's code ran after it."""
    # Imported here, since every pytest run imports this module through the plugin.
    from quantcheck._engines.registry import is_engine_package

    place = None
    for frame, line in traceback.walk_tb(error.__traceback__):
        # A child process runs its module as `__main__`, so the name can't be used.
        package = str(frame.f_globals.get("__package__")).partition(".")[0]
        if package == "quantcheck":
            place = f"{Path(frame.f_code.co_filename).name}:{line}"
        elif is_engine_package(package):
            place = None
    return place
