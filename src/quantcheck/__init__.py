"""Check a quantized language model before you release it.

The names in `__all__` are the public API. Every module with a leading underscore is private.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from quantcheck._errors import QuantcheckError

if TYPE_CHECKING:
    from quantcheck._commands.compare import compare
    from quantcheck._commands.explore import explore
    from quantcheck._commands.lint import lint
    from quantcheck._commands.record import record
    from quantcheck._commands.repair import repair
    from quantcheck._commands.smoke import smoke
    from quantcheck._report.report import Report, load_report, side_by_side

__all__ = [
    "QuantcheckError",
    "Report",
    "compare",
    "explore",
    "lint",
    "load_report",
    "record",
    "repair",
    "side_by_side",
    "smoke",
]
__version__ = "0.2.0"

# Imported on first use, so that `import quantcheck` costs nothing.
_HOMES = {
    "Report": "_report.report",
    "load_report": "_report.report",
    "side_by_side": "_report.report",
    "lint": "_commands.lint",
    "compare": "_commands.compare",
    "record": "_commands.record",
    "explore": "_commands.explore",
    "repair": "_commands.repair",
    "smoke": "_commands.smoke",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
