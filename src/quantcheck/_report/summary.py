"""What a report says first, as plain text for the HTML and the Markdown to escape."""

from dataclasses import dataclass

from quantcheck._judge.findings import modules_named
from quantcheck._judge.gate import stored_gate
from quantcheck._options.option import spelled
from quantcheck._report.text import counted, number, percent, size
from quantcheck._schema.report import Finding, Generation, Results

_MEANINGS = {
    "pass": "No check that ran found a problem.",
    "warn": "No check that ran failed, but read the warnings before you release it.",
    "inconclusive": "A check that applies could not be run, so this is not a pass.",
    "fail": "Do not release it as it is.",
}
_SCOPES = {
    "lint": ("model not run", "Only the files were read: the model was not run."),
    "smoke": (
        "loss not measured",
        "There was no reference, so the loss in quality was not measured.",
    ),
    "server": (
        "replies only",
        "Only its replies were seen: neither its weights nor its loss were measured.",
    ),
    "served": (
        "weights not seen",
        "Only its replies were seen: KL is estimated, and no layer or tensor was measured.",
    ),
    "record": ("no QUANT yet", "Only the reference was run: no quantized model has been checked."),
}


@dataclass(frozen=True, slots=True)
class Thread:
    """A finding, and the findings that are its symptoms."""

    finding: Finding
    symptoms: list[Finding]

    @property
    def label(self) -> str:
        waived = all(it.allowed for it in (self.finding, *self.symptoms))
        return "waived" if waived else self.finding.severity


@dataclass(frozen=True, slots=True)
class Statistic:
    name: str
    value: str
    meaning: str


def meaning(results: Results) -> str:
    """The verdict in a sentence or two, with whatever narrows it."""
    waived = sum(it.allowed for it in results.findings) + sum(it.allowed for it in results.checks)
    said = [_MEANINGS[results.verdict], _SCOPES.get(_kind(results), ("", ""))[1]]
    if covered := coverage(results):
        said.append(f"Tensors: {covered}.")
    if waived:
        said.append(f"The verdict leaves out {counted(waived, 'waived item')}.")
    return " ".join(filter(None, said))


def unseen(results: Results) -> str:
    """What a command that makes no claim to coverage can't see, in a few words."""
    return _SCOPES.get(_kind(results), ("", ""))[0]


def coverage(results: Results) -> str:
    if (it := results.coverage) is None:
        return ""
    left = sum(part.tensors for part in it.uncovered)
    rest = f"{it.unchanged:,} unchanged, {left:,} uncovered"
    return f"{it.measured:,} of {it.tensors:,} measured, {rest}"


def gate(results: Results) -> str:
    """As a command line."""
    return " ".join(spelled(stored_gate(results.run)))


def _kind(results: Results) -> str:
    if results.run.engine != "server":
        return results.command
    return "served" if results.logits else "server"


def relation(results: Results) -> str:
    """The words between the two names in a report's title."""
    if results.command == "record":
        return "records"
    ours, theirs = results.run.quantized, results.run.reference
    is_itself = theirs is not None and ours.source == theirs.source
    return "under other flags, against" if is_itself and ours.flags else "against"


def threads(results: Results) -> list[Thread]:
    """Every finding is in exactly one, even if its `caused_by` leads nowhere or in a circle."""
    findings = results.findings

    def root(index: int) -> int:
        seen = [index]
        while (cause := findings[seen[-1]].caused_by) is not None and 0 <= cause < len(findings):
            if cause in seen:
                return index
            seen.append(cause)
        return seen[-1]

    roots = [root(index) for index in range(len(findings))]
    found = {i: Thread(it, []) for i, it in enumerate(findings) if roots[i] == i}
    for index, finding in enumerate(findings):
        if roots[index] != index:
            found[roots[index]].symptoms.append(finding)
    return list(found.values())


def defective_modules(results: Results) -> set[str]:
    return {name for it in results.findings if "blame" in it.evidence for name in modules_named(it)}


def defective_layers(results: Results) -> set[int]:
    named = defective_modules(results)
    places = (it.location for it in results.findings if it.location and "blame" in it.evidence)
    layers = {place.layer for place in places}
    layers |= {it.layer for it in results.modules if it.module in named}
    return {layer for layer in layers if layer is not None}


def has_layer_errors(results: Results) -> bool:
    """A null is either not finite or not measured, and a limit comes only with a measurement."""
    figures = ((it.own_error, it.own_error_limit, it.drift) for it in results.layers)
    return any(figure is not None for row in figures for figure in row)


def statistics(results: Results) -> list[Statistic]:
    found = []
    if logits := results.logits:
        low, high = logits.kl_interval
        interval = "" if low is None or high is None else f"; 95% interval {low:.3g} to {high:.3g}"
        if logits.kl_floor is not None:
            interval += f"; rounding alone gives {logits.kl_floor:.2g}"
        if not logits.is_exact:
            interval += f"; it is at least {number(logits.kl_lower_bound)}"
        marked = "" if logits.is_exact else ", estimated"
        perplexities = (logits.perplexity_reference, logits.perplexity_quantized)
        found += [
            Statistic(
                f"Mean KL{marked}",
                number(logits.kl_mean),
                f"How far its predictions are from the reference's, in nats. 0 is equal{interval}",
            ),
            Statistic(
                f"p99 KL{marked}",
                number(logits.kl_p99),
                f"One token in a hundred is worse than this, of {logits.tokens:,} scored",
            ),
            Statistic(
                "Same top choice",
                percent(logits.top1_agreement),
                "How often both models rank the same token first",
            ),
            Statistic(
                "Perplexity" + marked * is_on_its_own_text(results),
                " → ".join(map(number, perplexities)),
                "The reference's, then its own. Lower is better",
            ),
        ]
    if (server := results.server) and server.same_answers is not None:
        start = f"; on average, the first {percent(server.shared_start)} of one does"
        meant = f"How many greedy answers equal the reference's{start}"
        found.append(Statistic("Same answers", percent(server.same_answers), meant))
    if drafts := results.speculation:
        rates = [it for it in (drafts.reference, drafts.quantized) if it is not None]
        whose = "The reference's share, then its own" if rates[1:] else "Its share"
        meant = f"{whose}, of {counted(drafts.draft_tokens, 'token')} drafted at each step"
        found.append(Statistic("Drafts accepted", " → ".join(map(percent, rates)), meant))
    ours, theirs = results.run.quantized, results.run.reference
    if ours.weight_bytes:
        share = "On disk"
        if theirs and theirs.weight_bytes:
            share = f"{ours.weight_bytes / theirs.weight_bytes:.0%} of the reference's, on disk"
        found.append(Statistic("Weights", size(ours.weight_bytes), share))
    return found


def is_on_its_own_text(results: Results) -> bool:
    return results.server is not None and results.server.scoring == "generated"


def is_unremarkable(it: Generation) -> bool:
    return not set(it.quantized.symptoms) - set(it.reference.symptoms if it.reference else ())


def notable_answers(results: Results) -> list[Generation]:
    """Answers with a symptom that the reference's lacks come first, and next those to pictures."""

    return sorted(
        results.generations,
        key=lambda it: (is_unremarkable(it), not prompt_images(results, it.prompt)),
    )


def prompt_text(results: Results, index: int) -> str:
    return results.prompts[index].text if 0 <= index < len(results.prompts) else ""


def prompt_images(results: Results, index: int) -> list[str]:
    return results.prompts[index].images if 0 <= index < len(results.prompts) else []
