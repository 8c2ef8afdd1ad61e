"""Standard output and error, whose readers may have gone and whose disk may be full."""

import os
from contextlib import suppress
from typing import Any, TextIO


class ErrorDeferringStream:
    """A text stream that keeps its first write error in `error`, and never raises it.

    Libraries exit with 1 on a closed pipe, and that would read as a verdict on the model.
    """

    def __init__(self, stream: TextIO) -> None:
        self._stream = stream
        # A broken pipe is not kept: it only means that nobody is reading.
        self.error: OSError | None = None

    def write(self, text: str) -> int:
        self._attempt(self._stream.write, text)
        return len(text)

    def flush(self) -> None:
        self._attempt(self._stream.flush)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)

    def _attempt(self, call: Any, *arguments: str) -> None:
        try:
            call(*arguments)
        except OSError as error:
            self.error = self.error or (None if isinstance(error, BrokenPipeError) else error)
            with suppress(OSError):
                os.dup2(os.open(os.devnull, os.O_WRONLY), self._stream.fileno())
