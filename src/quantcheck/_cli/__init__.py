"""The command line: parse options, call the API, show the report."""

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
from quantcheck._cli.streams import Forgiving
from quantcheck._errors import QuantcheckError, blaming_the_machine, describe
from quantcheck._report.text import printable

_NO_REPORT = 2
# Imports make millions of objects that never die, and each collection walks them again.
_OBJECTS_BETWEEN_COLLECTIONS = 200_000


def main() -> None:
    gc.set_threshold(_OBJECTS_BETWEEN_COLLECTIONS)
    for name in ("SIGTERM", "SIGHUP"):
        # Unless it is ignored, as under nohup.
        if hasattr(signal, name) and signal.getsignal(getattr(signal, name)) is signal.SIG_DFL:
            signal.signal(getattr(signal, name), _exit_tidily)
    if hasattr(sys.stdout, "reconfigure"):
        sys.stdout.reconfigure(errors="replace")
    with open(os.devnull, "w") as nowhere:
        output, errors = Forgiving(sys.stdout or nowhere), Forgiving(sys.stderr or nowhere)
        with redirect_stdout(cast(TextIO, output)), redirect_stderr(cast(TextIO, errors)):
            try:
                _run(sys.argv[1:])
            except SystemExit as ending:
                output.flush()
                if output.error and not ending.code:
                    _refuse(f"Can't write to standard output: {output.error.strerror}.")
                raise


def _run(words: list[str]) -> None:
    split = words.index("--") if "--" in words else len(words)
    try:
        with blaming_the_machine():
            app(words[:split], prog_name="quantcheck", obj=words[split + 1 :])
    except QuantcheckError as error:
        _refuse(str(error))
    except Exception as error:
        # Python's own exit code for this is 1, which would read as a verdict on the model.
        if os.environ.get("QUANTCHECK_DEBUG"):
            traceback.print_exc()
        _refuse(f"{describe(error)}. This is a bug in quantcheck; QUANTCHECK_DEBUG=1 shows where.")


def _refuse(message: str) -> NoReturn:
    text = Text.assemble(("Error: ", "bold red"), printable(message))
    Console(stderr=True).print(text, soft_wrap=True)
    sys.exit(_NO_REPORT)


def _exit_tidily(number: int, _: Any) -> None:
    """Unwinding ends the engine's processes and removes partial files."""
    sys.exit(128 + number)
