"""A report's gate in words: its policy, budgets and waivers, which every verdict comes with."""

from collections.abc import Callable, Mapping
from typing import Any

from quantcheck._judge.gate import stored_gate
from quantcheck._options.option import spelled
from quantcheck._schema.report import Run

_Shown = Callable[[str], str]


def gate_parts(run: Run, path: _Shown = str) -> dict[str, str]:
    """By label, those that the run has. `path` gives what is shown of a file's path."""
    gate = stored_gate(run)
    parts = {
        "Policy": path(run.policy or ""),
        "Budgets": _spelled({name: gate[name] for name in gate if name != "allow"}, path),
        "Waivers": ", ".join(map(str, gate.get("allow", ()))),
    }
    if run.original_gate is not None:
        parts["Gate changed"] = f"the run had {_spelled(run.original_gate, path) or 'the default'}"
    if run.unapplied_policy:
        parts["Not applied"] = f"{path(run.unapplied_policy)}, which --config did not name"
    return {label: said for label, said in parts.items() if said}


def _spelled(gate: Mapping[str, Any], path: _Shown) -> str:
    baseline = {"baseline": path(str(gate["baseline"]))} if "baseline" in gate else {}
    return " ".join(spelled({**gate, **baseline}))
