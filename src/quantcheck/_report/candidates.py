"""Several reports side by side: their names, and the tables that compare them."""

import math
from dataclasses import dataclass

from quantcheck._judge.paired import PairedKl, paired_kl
from quantcheck._report import markdown, summary
from quantcheck._report.gate import gate_flags
from quantcheck._report.tables import Table, none_as_inf
from quantcheck._report.text import counted, number, percent, size
from quantcheck._schema.report import Results


@dataclass(frozen=True, slots=True)
class Candidate:
    name: str
    results: Results
    # Its KL against the first candidate's.
    paired: PairedKl


def as_candidates(reports: list[Results]) -> list[Candidate]:
    """Name each report by its source, and by flags or position too where two would be alike."""
    models = [results.run.quantized for results in reports]
    names = [model.source for model in models]
    for suffixes in (
        [" ".join(model.flags) for model in models],
        [f"({index + 1})" for index in range(len(names))],
    ):
        names = [
            f"{name} {suffix}".strip() if names.count(name) > 1 else name
            for name, suffix in zip(names, suffixes, strict=True)
        ]
    return [
        Candidate(name, results, paired_kl(reports[0], results))
        for name, results in zip(names, reports, strict=True)
    ]


def overview(candidates: list[Candidate]) -> Table:
    """List each candidate's verdict, size and KL."""

    def row(candidate: Candidate) -> list[str]:
        run, logits = candidate.results.run, candidate.results.logits
        return [
            candidate.name,
            candidate.results.verdict,
            summary.format_name(run),
            size(run.quantized.weight_bytes),
            number(logits.kl_mean) if logits else "n/a",
            "" if candidate is candidates[0] else _difference(candidate.paired),
            percent(logits.top1_agreement) if logits else "n/a",
        ]

    headers = ("Candidate", "Verdict", "Format", "Weights", "Mean KL", "Paired KL", "Top-1")
    note = (
        "Lower KL is closer to the reference. Paired KL is the change from the first candidate on "
        "the prompts that both scored, with its 95% interval: one that spans 0 shows no difference."
    )
    gates = [gate_flags(candidate.results.run) for candidate in candidates]
    if len(set(gates)) > 1:
        each = "; ".join(
            f"{candidate.name} has {gate or 'the default'}"
            for candidate, gate in zip(candidates, gates, strict=True)
        )
        note = f"Their gates differ, so the verdicts can't be compared: {each}. {note}"
    elif gates[0]:
        note = f"Each was judged with {gates[0]}. {note}"
    return Table("Size and loss", headers, list(map(row, candidates)), note)


def coverage(candidates: list[Candidate]) -> Table:
    rows = [
        (candidate.name, counts)
        for candidate in candidates
        if (counts := summary.coverage(candidate.results))
    ]
    return Table("Coverage", ("Candidate", "Tensors"), rows)


def own_errors(candidates: list[Candidate]) -> Table:
    """List each candidate's median and highest own errors, for views that have no plot of them."""

    def row(candidate: Candidate) -> list[str]:
        errors = {layer.layer: layer.own_error for layer in candidate.results.layers}
        ranked = sorted(errors, key=lambda layer: none_as_inf(errors[layer]))
        highest = ", ".join(f"{layer} ({percent(errors[layer])})" for layer in ranked[:-4:-1])
        location = candidate.results.first_divergent
        return [
            candidate.name,
            percent(errors[ranked[len(ranked) // 2]]),
            highest,
            location.module if location else "",
        ]

    rows = [
        row(candidate) for candidate in candidates if summary.has_layer_errors(candidate.results)
    ]
    return Table("Own error by layer", ("Candidate", "Median", "Highest", "First divergent"), rows)


def candidates_markdown(candidates: list[Candidate]) -> str:
    blocks = ["## quantcheck: candidates side by side"]
    blocks += [markdown.table(overview(candidates)), markdown.table(own_errors(candidates))]
    for candidate in candidates:
        blocks += markdown.verdict_and_findings(candidate.results)
        blocks += markdown.provenance(candidate.results)
    return markdown.document(blocks)


def _difference(paired: PairedKl) -> str:
    if paired.obstacle:
        return f"not paired: {paired.obstacle}"
    if not math.isfinite(paired.difference):
        return "not finite"
    low, high = paired.interval
    interval = f" ({low:+.3g} to {high:+.3g})" if math.isfinite(low) else ""
    return f"{paired.difference:+.3g}{interval}, {counted(paired.prompts, 'prompt')}"
