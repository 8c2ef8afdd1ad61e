"""The exceptions that cross module boundaries."""

import errno
from collections.abc import Iterator
from contextlib import contextmanager

_EXHAUSTED = (errno.ENOSPC, errno.EDQUOT, errno.ENOMEM, errno.EMFILE, errno.ENFILE)


class QuantcheckError(Exception):
    """There is no report to give: the message names the cause. The command exits with 2."""


class DamagedFileError(QuantcheckError):
    """A checkpoint's file is missing, cut short or unreadable."""


class NoReferenceError(QuantcheckError):
    """This machine can't run the reference. Where there is a report, it is inconclusive."""


class UnmeasurableError(Exception):
    """One instrument can't be trusted on this model, so its check is skipped with this reason."""


@contextmanager
def blaming_the_reference() -> Iterator[None]:
    """Damage in QUANT is a verdict. In the reference it leaves nothing to judge by."""
    try:
        yield
    except DamagedFileError as error:
        raise QuantcheckError(f"The reference is damaged. {error}") from None


@contextmanager
def blaming_the_machine() -> Iterator[None]:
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
    try:
        yield
    except OSError as error:
        raise kind(f"Can't {verb} {path}: {error.strerror}.") from None


@contextmanager
def explained(failure: str, kind: type[Exception] = QuantcheckError) -> Iterator[None]:
    """Around a library that raises what it likes. A skipped check's reason has no full stop."""
    try:
        yield
    except Exception as error:
        said = f"{failure} ({describe(error):.300})"
        if issubclass(kind, QuantcheckError):
            raise kind(f"{said}.") from None
        raise kind(said) from error


def describe(error: BaseException) -> str:
    """An exception as one line, with its type unless it is one of ours."""
    text = " ".join(str(error).split())
    if isinstance(error, QuantcheckError | UnmeasurableError):
        return text
    return f"{type(error).__name__}: {text}" if text else type(error).__name__
