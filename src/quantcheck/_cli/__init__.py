"""The command line: parse options, call the API, show the report."""

import atexit
import gc
import os
import signal
import sys
import traceback
from contextlib import redirect_stderr, redirect_stdout
from typing import Any, NoReturn, TextIO, cast

from rich.console import Console
from rich.text import Text

from quantcheck._cli.commands import app
from quantcheck._cli.streams import ErrorDeferringStream
from quantcheck._errors import QuantcheckError, blaming_the_machine, describe
from quantcheck._report.text import printable

_EXIT_NO_REPORT = 2
# Imports make millions of objects that never die, and each collection walks them again.
_OBJECTS_BETWEEN_COLLECTIONS = 200_000


def main() -> None:
    gc.set_threshold(_OBJECTS_BETWEEN_COLLECTIONS)
    # The collection at exit would walk every object of torch and transformers.
    atexit.register(gc.freeze)
    for name in ("SIGTERM", "SIGHUP"):
        # Unless it is ignored, as under nohup.
        if hasattr(signal, name) and signal.getsignal(getattr(signal, name)) is signal.SIG_DFL:
            signal.signal(getattr(signal, name), _exit_on_signal)
    if hasattr(sys.stdout, "reconfigure"):
        sys.stdout.reconfigure(errors="replace")
    with open(os.devnull, "w") as devnull:
        output, errors = (
            ErrorDeferringStream(sys.stdout or devnull),
            ErrorDeferringStream(sys.stderr or devnull),
        )
        with redirect_stdout(cast(TextIO, output)), redirect_stderr(cast(TextIO, errors)):
            try:
                _run(sys.argv[1:])
            except SystemExit as exit_:
                output.flush()
                if output.error and not exit_.code:
                    _exit_with_error(f"Can't write to standard output: {output.error.strerror}.")
                raise


def _run(argv: list[str]) -> None:
    """Run a command. What follows `--` is for the engine, and reaches it as `context.obj`."""
    split = argv.index("--") if "--" in argv else len(argv)
    try:
        with blaming_the_machine():
            app(argv[:split], prog_name="quantcheck", obj=argv[split + 1 :])
    except QuantcheckError as error:
        _exit_with_error(str(error))
    except Exception as error:
        # Python's own exit code for this is 1, which would read as a verdict on the model.
        if os.environ.get("QUANTCHECK_DEBUG"):
            traceback.print_exc()
        _exit_with_error(
            f"{describe(error)}. This is a bug in quantcheck; QUANTCHECK_DEBUG=1 shows where."
        )


def _exit_with_error(message: str) -> NoReturn:
    text = Text.assemble(("Error: ", "bold red"), printable(message))
    Console(stderr=True).print(text, soft_wrap=True)
    sys.exit(_EXIT_NO_REPORT)


def _exit_on_signal(number: int, _: Any) -> None:
    """Raise SystemExit, whose unwinding ends the engine's processes and removes partial files."""
    sys.exit(128 + number)
