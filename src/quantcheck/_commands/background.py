"""Read files in a background thread, while an engine runs."""

from collections.abc import Callable, Iterator
from concurrent.futures import CancelledError, ThreadPoolExecutor, wait
from contextlib import contextmanager
from typing import TypeVar

from quantcheck._progress import showing_progress

_Result = TypeVar("_Result")
_REDRAW_SECONDS = 0.2


@contextmanager
def in_background(
    work: Callable[[Callable[[float], None]], _Result], title: str, *, shows_progress: bool
) -> Iterator[Callable[[], _Result]]:
    """Start `work` in a thread, and yield a function that waits for its result.

    `work` reports its share done. If nobody has waited for it, it is stopped at its next report.
    """
    share, is_wanted = 0.0, True

    def note(done: float) -> None:
        nonlocal share
        if not is_wanted:
            raise CancelledError
        share = done

    def result() -> _Result:
        with showing_progress(title, enabled=shows_progress) as update:
            while not wait([future], _REDRAW_SECONDS).done:
                update("hashing files", share)
        return future.result()

    with ThreadPoolExecutor(1) as pool:
        future = pool.submit(work, note)
        try:
            yield result
        finally:
            is_wanted = False
