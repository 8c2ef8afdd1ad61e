"""A report's gate as text: the policy, budgets and waivers that every verdict is shown with."""

from collections.abc import Callable, Mapping
from typing import Any

from quantcheck._judge.gate import stored_gate
from quantcheck._options.option import options_argv
from quantcheck._schema.report import Run


def gate_parts(run: Run, show_path: Callable[[str], str] = str) -> dict[str, str]:
    """Return the parts of the gate that the run has, by label. Paths go through `show_path`."""

    def as_flags(options: Mapping[str, Any]) -> str:
        if "baseline" in options:
            options = {**options, "baseline": show_path(str(options["baseline"]))}
        return " ".join(options_argv(options))

    gate = stored_gate(run)
    parts = {
        "Policy": show_path(run.policy or ""),
        "Budgets": as_flags({name: gate[name] for name in gate if name != "allow"}),
        "Waivers": ", ".join(map(str, gate.get("allow", ()))),
    }
    if run.original_gate is not None:
        parts["Gate changed"] = f"the run had {as_flags(run.original_gate) or 'the default'}"
    if run.unapplied_policy:
        parts["Not applied"] = f"{show_path(run.unapplied_policy)}, which --config did not name"
    return {label: text for label, text in parts.items() if text}


def gate_flags(run: Run) -> str:
    """Return the run's budgets and waivers as command-line flags."""
    return " ".join(options_argv(stored_gate(run)))
