"""The registry of checks. Importing it loads only their declarations."""

from collections.abc import Callable
from functools import cache
from importlib import import_module
from importlib.util import find_spec
from typing import Any, Literal

from quantcheck._checks.spec import CheckSpec
from quantcheck._schema.codes import FLAG_CHECKS, GENERAL_CODES, LINT_CHECKS, Code

# The folders of `_checks`, in the order that a report lists their rows and findings.
_FOLDERS = (
    "config",
    "self_check",
    "logits",
    "range",
    "layers",
    "probes",
    "moe",
    "decode",
    "compiled",
    "generation",
    "vision",
    "noise",
    "weights",
    "profiles",
    "scales",
    "speculation",
    "rtn",
    "coverage",
    "serving",
    "context",
    "streaming",
    "tasks",
    # Last, since Ctrl-C ends it with a report.
    "soak",
)

SPECS: dict[str, CheckSpec] = {
    folder: import_module(f"{__package__}.{folder}").CHECK for folder in _FOLDERS
}
CODES: dict[str, Code] = GENERAL_CODES | {
    name: code for spec in SPECS.values() for name, code in spec.codes.items()
}
# The checks that every report has a row for.
LISTED = {spec.name: spec for spec in SPECS.values() if spec.name and not spec.applies}
ENGINE_CHECKS = tuple(name for name, spec in LISTED.items() if spec.needs_engine)
CHECKS = (*ENGINE_CHECKS, *LINT_CHECKS, *(name for name in LISTED if name not in ENGINE_CHECKS))
OCCASIONAL_CHECKS = (
    *(spec.name for spec in SPECS.values() if spec.name and spec.applies),
    *FLAG_CHECKS,
    *(name for spec in SPECS.values() for name in spec.other_names),
)

Part = Literal["measure", "workflow", "rules"]


def function_of(folder: str, part: Part, name: str) -> Callable[..., Any] | None:
    """Return the function of this name in one check's `part`, if it defines one."""
    module = f"{__package__}.{folder}.{part}"
    return getattr(import_module(module), name, None) if find_spec(module) else None


def in_report_order(part: Part, name: str) -> list[Callable[..., Any]]:
    """Return every check's function of this name, in the order of registration."""
    return [found for folder in SPECS if (found := function_of(folder, part, name))]


def in_dependency_order(part: Part, name: str) -> list[Callable[..., Any]]:
    """Return every check's function of this name, each after those that it depends on."""
    return [found for folder in _by_dependency() if (found := function_of(folder, part, name))]


@cache
def _by_dependency() -> list[str]:
    """Order the folders as registered, but with each one's dependencies moved before it."""

    def after_dependencies(folder: str) -> list[str]:
        earlier = (name for other in SPECS[folder].depends_on for name in after_dependencies(other))
        return [*earlier, folder]

    return list(dict.fromkeys(name for folder in SPECS for name in after_dependencies(folder)))
