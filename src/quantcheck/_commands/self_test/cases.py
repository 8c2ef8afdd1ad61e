"""The self-test's checkpoints, and what a report on each must say."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field

from quantcheck._checkpoint.experts import expert_part
from quantcheck._report.report import Report
from quantcheck._schema.report import Finding

_GAIN_TOLERANCE = 0.1
# It takes activations of the order of 1 past float16's 65,504.
_OVERFLOW = 2.0**17


@dataclass(frozen=True, slots=True)
class Case:
    name: str
    has_experts: bool
    # compressed-tensors' name for it, or None for 16 bits.
    scheme: str | None
    # By module: the factor on its output.
    gains: Mapping[str, float] = field(default_factory=dict)
    # The modules that must be named, and no others.
    faulty: tuple[str, ...] = ()
    dtype: str | None = None
    # If not, it goes through `smoke`.
    has_reference: bool = True


def _scaled(name: str, has_experts: bool, scheme: str, gains: Mapping[str, float]) -> Case:
    return Case(name, has_experts, scheme, gains, tuple(gains))


_MLP = "model.layers.2.mlp"
CASES = (
    Case("Dense W4A16, healthy", False, "W4A16"),
    _scaled(
        "Dense W4A16, two wrong scales",
        False,
        "W4A16",
        {"model.layers.1.mlp.down_proj": 3, "model.layers.3.self_attn.v_proj": 4},
    ),
    Case(
        "Dense, float16 overflow, no reference",
        False,
        None,
        # In bfloat16, the one undoes the other.
        {f"{_MLP}.up_proj": _OVERFLOW, f"{_MLP}.down_proj": 1 / _OVERFLOW},
        (f"{_MLP}.up_proj",),
        "float16",
        has_reference=False,
    ),
    Case("MoE FP8, healthy", True, "FP8_DYNAMIC"),
    _scaled(
        "MoE FP8, one expert's wrong scale", True, "FP8_DYNAMIC", {f"{_MLP}.experts.3.down_proj": 8}
    ),
)


def defects(report: Report) -> list[Finding]:
    failing = (finding for finding in report.findings if finding.severity == "fail")
    return [finding for finding in failing if "blame" in finding.evidence]


def misses(case: Case, report: Report) -> list[str]:
    """List how a report falls short. Nothing in the list comes from this machine."""
    found = []
    if unchecked := [check.name for check in report.checks if check.status == "skipped"]:
        found.append(f"skipped {', '.join(unchecked)}")
    named = {finding.location and finding.location.module for finding in defects(report)}
    found += [f"did not name {module}" for module in case.faulty if module not in named]
    found += [f"blamed {module or 'the model'}" for module in named - {*case.faulty}]
    if not found and (report.verdict == "fail") != bool(case.faulty):
        found.append(f"ended in {report.verdict}")
    return found or (_unseen_in_engine(case, report) if case.has_reference else [])


def _unseen_in_engine(case: Case, report: Report) -> list[str]:
    """The files alone would name a wrong scale, so require that the hooks measured it too."""
    rows = report.to_dict()
    gains = {row["module"]: row["gain"] or 0.0 for row in rows["modules"]}
    found = [
        f"measured a gain of {gains.get(module, 0):.2f} in {module}"
        for module, gain in case.gains.items()
        if not expert_part(f"{module}.weight")
        and abs(gains.get(module, 0) / gain - 1) > _GAIN_TOLERANCE
    ]
    layers = {int(module.split(".")[2]) for module in case.faulty}
    # Summed, since most tokens pass a faulty expert by.
    errors: Counter[int] = Counter()
    for replay in rows["replays"]:
        errors.update({n: sum(filter(None, own)) for n, own in enumerate(replay["own_error"])})
    if {layer for layer, _ in errors.most_common(len(layers))} != layers:
        found.append("measured the most own error in a healthy layer")
    return found
