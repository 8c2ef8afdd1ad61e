"""The gate: the budgets, waivers and strictness by which the user decides the verdict."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass
from fnmatch import fnmatchcase
from typing import Any

from quantcheck._checks.registry import CHECKS, CODES, OCCASIONAL_CHECKS
from quantcheck._errors import QuantcheckError
from quantcheck._options.declared import Budgets
from quantcheck._options.option import checked, explicit_options
from quantcheck._wording import did_you_mean

_NAMES = (*CODES, *CHECKS, *OCCASIONAL_CHECKS)


@dataclass(frozen=True, kw_only=True)
class Gate(Budgets):
    strict: bool = False
    allow: tuple[str, ...] = ()

    def waives(self, name: str, modules: Collection[str]) -> bool:
        """Whether `--allow` waives a finding or a check. Its globs must cover all of `modules`."""
        waivers = (waiver.partition(":") for waiver in self.allow)
        globs = [glob for waived, _, glob in waivers if waived == name]
        matched = (any(fnmatchcase(module, glob) for glob in globs) for module in modules)
        return name in self.allow or (bool(modules) and all(matched))

    def values(self) -> dict[str, Any]:
        """The options that were set, as a report stores them."""
        rest = {"strict": self.strict, "allow": list(self.allow)}
        return explicit_options(self, Budgets) | {
            name: value for name, value in rest.items() if value
        }


def gate_of(values: Mapping[str, Any]) -> Gate:
    """The Gate for these options. A bad one is an error that names its flag."""
    allow = tuple(dict.fromkeys(values.get("allow", ())))
    for name in (waiver.partition(":")[0] for waiver in allow):
        if name not in _NAMES:
            hint = did_you_mean(name, _NAMES)
            raise QuantcheckError(f"--allow {name}: no finding or check has that name.{hint}")
    return Gate(strict=bool(values.get("strict")), allow=allow, **checked(values, Budgets))
