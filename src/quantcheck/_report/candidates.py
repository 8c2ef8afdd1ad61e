"""Several reports side by side: their names, and the table that compares them."""

import math
from dataclasses import dataclass

from quantcheck._judge.paired import PairedKl, paired_kl
from quantcheck._report import markdown, summary
from quantcheck._report.tables import Table
from quantcheck._report.text import counted, number, percent, size
from quantcheck._schema.report import Results


@dataclass(frozen=True, slots=True)
class Candidate:
    name: str
    results: Results
    # Against the first candidate.
    paired: PairedKl


def line_up(reports: list[Results]) -> list[Candidate]:
    """Named by source, and by flags or position too where that leaves two alike."""
    models = [it.run.quantized for it in reports]
    names = [it.source for it in models]
    for extras in (
        [" ".join(it.flags) for it in models],
        [f"({i + 1})" for i in range(len(names))],
    ):
        names = [
            f"{name} {extra}".strip() if names.count(name) > 1 else name
            for name, extra in zip(names, extras, strict=True)
        ]
    return [
        Candidate(name, results, paired_kl(reports[0], results))
        for name, results in zip(names, reports, strict=True)
    ]


def overview(candidates: list[Candidate]) -> Table:
    def row(it: Candidate) -> list[str]:
        run, logits = it.results.run, it.results.logits
        return [
            it.name,
            it.results.verdict,
            run.format or "",
            size(run.quantized.weight_bytes),
            number(logits.kl_mean) if logits else "n/a",
            "" if it is candidates[0] else _difference(it.paired),
            percent(logits.top1_agreement) if logits else "n/a",
        ]

    headers = ("Candidate", "Verdict", "Format", "Weights", "Mean KL", "Paired KL", "Same top-1")
    note = (
        "Lower KL is closer to the reference. Paired KL is the change from the first candidate on "
        "the prompts that both scored, with its 95% interval: one that spans 0 shows no difference."
    )
    if len({summary.gate(it.results) for it in candidates}) > 1:
        gates = (f"{it.name} has {summary.gate(it.results) or 'the default'}" for it in candidates)
        note = f"Their gates differ, so the verdicts can't be compared: {'; '.join(gates)}. {note}"
    elif shared := summary.gate(candidates[0].results):
        note = f"Each was judged with {shared}. {note}"
    return Table("Size and loss", headers, [row(it) for it in candidates], note)


def coverage(candidates: list[Candidate]) -> Table:
    rows = [(it.name, said) for it in candidates if (said := summary.coverage(it.results))]
    return Table("Coverage", ("Candidate", "Tensors"), rows)


def own_errors(candidates: list[Candidate]) -> Table:
    """Error by layer, where there is no figure to show it."""

    def row(it: Candidate) -> list[str]:
        errors = {layer.layer: layer.own_error for layer in it.results.layers}
        ranked = sorted(errors, key=lambda n: math.inf if (e := errors[n]) is None else e)
        worst = ", ".join(f"{layer} ({percent(errors[layer])})" for layer in ranked[:-4:-1])
        place = it.results.first_divergent
        return [
            it.name,
            percent(errors[ranked[len(ranked) // 2]]),
            worst,
            place.module if place else "",
        ]

    rows = [row(it) for it in candidates if summary.has_layer_errors(it.results)]
    return Table("Own error by layer", ("Candidate", "Median", "Highest", "First divergent"), rows)


def candidates_markdown(candidates: list[Candidate]) -> str:
    blocks = ["## quantcheck: candidates side by side"]
    blocks += [markdown.table(overview(candidates)), markdown.table(own_errors(candidates))]
    for it in candidates:
        blocks += [*markdown.opening(it.results), *markdown.provenance(it.results)]
    return markdown.document(blocks)


def _difference(paired: PairedKl) -> str:
    if paired.obstacle:
        return f"not paired: {paired.obstacle}"
    if not math.isfinite(paired.difference):
        return "not finite"
    low, high = paired.interval
    interval = f" ({low:+.3g} to {high:+.3g})" if math.isfinite(low) else ""
    return f"{paired.difference:+.3g}{interval}, {counted(paired.prompts, 'prompt')}"
