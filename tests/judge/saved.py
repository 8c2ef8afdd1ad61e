"""The zoo's saved evidence, to be changed and judged."""

from dataclasses import replace

from quantcheck._checks.logits.records import LogitsRecord
from quantcheck._checks.probes.records import ProbesRecord
from quantcheck._judge.judge import judge
from quantcheck._options.gate import gate_of
from quantcheck._report.report import Report
from quantcheck._schema.problems import Problem
from zoo.frozen import thawed

INT8, INT4, SMOOTHED = "W8A8", "int4, round to nearest", "SmoothQuant W8A8"


def judged(evidence, **gate):
    report = Report(
        judge(thawed(evidence) if isinstance(evidence, str) else evidence, gate_of(gate))
    )
    return report.to_dict() | {"exit_code": report.exit_code, "stdout": str(report)}


def cause(report, finding):
    index = finding["caused_by"]
    return None if index is None else report["findings"][index]["code"]


def probe(evidence, site):
    return next(probe for probe in evidence.measured.of(ProbesRecord).probes if probe.site == site)


def scale(score, gain):
    """As if the module's output were multiplied."""
    score.error = ((gain - 1) ** 2 + (gain * score.error) ** 2) ** 0.5
    score.gain = score.band_gain = score.real_gain = gain


def multiply_kl(measured, factor):
    for scores in measured.of(LogitsRecord).scores:
        scores.kl = [factor * kl for kl in scores.kl]
    return measured


def with_lint(evidence, code, module=None, **fields):
    places = (
        {"modules": (module,), "sites": (module.removeprefix("model.layers."),)} if module else {}
    )
    problem = Problem(
        code, "Lint says so.", "Lint's fix.", **{"effect": "misload"} | places | fields
    )
    return replace(evidence, linted=replace(evidence.linted, problems=[problem]))
