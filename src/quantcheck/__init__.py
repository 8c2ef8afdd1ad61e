"""Check a quantized language model before you release it.

The names in `__all__` are the public API. Every module with a leading underscore is private.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from quantcheck._errors import QuantcheckError

if TYPE_CHECKING:
    from quantcheck._report import Report, load_report, side_by_side
    from quantcheck._workflows.comparing import compare
    from quantcheck._workflows.exploring import explore
    from quantcheck._workflows.linting import lint
    from quantcheck._workflows.recording import record
    from quantcheck._workflows.repairing import repair
    from quantcheck._workflows.smoking import smoke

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
    "Report": "_report",
    "load_report": "_report",
    "side_by_side": "_report",
    "lint": "_workflows.linting",
    "compare": "_workflows.comparing",
    "record": "_workflows.recording",
    "explore": "_workflows.exploring",
    "repair": "_workflows.repairing",
    "smoke": "_workflows.smoking",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
