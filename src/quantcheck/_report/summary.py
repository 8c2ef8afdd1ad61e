"""What a report says first, as plain text for the terminal, HTML and Markdown to escape."""

from dataclasses import dataclass
from typing import NamedTuple

from quantcheck._checkpoint.schemes import display_scheme
from quantcheck._judge.findings import modules_named
from quantcheck._report.text import counted
from quantcheck._schema.report import Finding, Generation, Results, Run

# The two models, as the report's keys name them.
SIDES = ("reference", "quantized")


class _Caveat(NamedTuple):
    """What a kind of run does not measure."""

    short: str = ""
    sentence: str = ""


_VERDICT_MEANINGS = {
    "pass": "No check that ran found a problem.",
    "warn": "No check that ran failed, but read the warnings before you release it.",
    "inconclusive": "A check that applies could not be run, so this is not a pass.",
    "fail": "Do not release it as it is.",
}
_COMMAND_CAVEATS = {
    "lint": _Caveat("model not run", "Only the files were read: the model was not run."),
    "smoke": _Caveat(
        "loss not measured", "There was no reference, so the loss in quality was not measured."
    ),
    "record": _Caveat(
        "no QUANT yet", "Only the reference was run: no quantized model has been checked."
    ),
}
_SERVER_WITHOUT_KL = _Caveat(
    "replies only", "Only its replies were seen: neither its weights nor its loss were measured."
)
_SERVER_WITH_KL = _Caveat(
    "weights not seen",
    "Only its replies were seen: KL is estimated, and no layer or tensor was measured.",
)


@dataclass(frozen=True, slots=True)
class FindingGroup:
    """A finding, and the findings that are its symptoms."""

    finding: Finding
    symptoms: list[Finding]

    @property
    def label(self) -> str:
        """The finding's severity, or "waived" if it and all its symptoms are."""
        is_waived = all(finding.allowed for finding in (self.finding, *self.symptoms))
        return "waived" if is_waived else self.finding.severity


def verdict_meaning(results: Results) -> str:
    """Explain the verdict in a sentence or two, with whatever narrows it."""
    sentences = [_VERDICT_MEANINGS[results.verdict], _caveat(results).sentence]
    if covered := coverage(results):
        sentences.append(f"Tensors: {covered}.")
    waived = sum(finding.allowed for finding in results.findings)
    waived += sum(check.allowed for check in results.checks)
    if waived:
        sentences.append(f"The verdict leaves out {counted(waived, 'waived item')}.")
    return " ".join(filter(None, sentences))


def short_caveat(results: Results) -> str:
    """Say in a few words what this kind of run does not measure. A full `compare` has none."""
    return _caveat(results).short


def _caveat(results: Results) -> _Caveat:
    if results.run.is_of_server:
        return _SERVER_WITH_KL if results.logits else _SERVER_WITHOUT_KL
    return _COMMAND_CAVEATS.get(results.command, _Caveat())


def coverage(results: Results) -> str:
    """Count the tensors that were measured, unchanged and uncovered, if the report has coverage."""
    if (counts := results.coverage) is None:
        return ""
    uncovered = sum(part.tensors for part in counts.uncovered)
    return (
        f"{counts.measured:,} of {counts.tensors:,} measured, "
        f"{counts.unchanged:,} unchanged, {uncovered:,} uncovered"
    )


def engine_and_version(run: Run) -> str:
    return " ".join(filter(None, (run.engine, run.version)))


def format_name(run: Run) -> str:
    """Return the display name of QUANT's scheme, such as "W4A16 (INT4, group 32)", or ""."""
    return display_scheme(run.format or "")


def checks_that_ran(results: Results) -> str:
    return ", ".join(check.name for check in results.checks if check.status == "ran")


def relation(results: Results) -> str:
    """Return the words between the two models' names in a report's title."""
    if results.command == "record":
        return "records"
    quantized, reference = results.run.quantized, results.run.reference
    is_same_model = reference is not None and quantized.source == reference.source
    return "under other flags, against" if is_same_model and quantized.flags else "against"


def finding_groups(results: Results) -> list[FindingGroup]:
    """Group the findings by root cause.

    Every finding is in exactly one group, even if its `caused_by` leads nowhere or in a circle.
    """
    findings = results.findings

    def root(index: int) -> int:
        chain = [index]
        while (cause := findings[chain[-1]].caused_by) is not None and 0 <= cause < len(findings):
            if cause in chain:
                return index
            chain.append(cause)
        return chain[-1]

    roots = [root(index) for index in range(len(findings))]
    groups = {
        index: FindingGroup(finding, [])
        for index, finding in enumerate(findings)
        if roots[index] == index
    }
    for index, finding in enumerate(findings):
        if roots[index] != index:
            groups[roots[index]].symptoms.append(finding)
    return list(groups.values())


def defective_modules(results: Results) -> set[str]:
    return {name for defect in _defects(results) for name in modules_named(defect)}


def defective_layers(results: Results) -> set[int]:
    named = defective_modules(results)
    layers = {defect.location.layer for defect in _defects(results) if defect.location}
    layers |= {module.layer for module in results.modules if module.module in named}
    return {layer for layer in layers if layer is not None}


def _defects(results: Results) -> list[Finding]:
    return [finding for finding in results.findings if "blame" in finding.evidence]


def has_layer_errors(results: Results) -> bool:
    """Whether errors by layer were measured.

    A null error is either not finite or not measured, but a limit comes only with a measurement.
    """
    return any(
        value is not None
        for layer in results.layers
        for value in (layer.own_error, layer.own_error_limit, layer.drift)
    )


def is_scored_on_own_answers(results: Results) -> bool:
    """Whether a server was scored on the tokens that it generated, and not by teacher forcing."""
    return results.server is not None and results.server.scoring == "generated"


def has_new_symptom(results: Results, generation: Generation) -> bool:
    """Whether QUANT's answer has a symptom that the reference's lacks.

    On a traffic prompt, which may be beyond both models, that counts only if a finding names it.
    """
    index = generation.prompt
    if 0 <= index < len(results.prompts) and results.prompts[index].traffic:
        named = (finding.evidence.get("prompts") for finding in results.findings)
        return any(isinstance(prompts, list) and index in prompts for prompts in named)
    shared = generation.reference.symptoms if generation.reference else ()
    return bool(set(generation.quantized.symptoms) - set(shared))


def notable_answers(results: Results) -> list[Generation]:
    """Return every generation: first those with a new symptom, then those of image prompts."""
    return sorted(
        results.generations,
        key=lambda generation: (
            not has_new_symptom(results, generation),
            not prompt_images(results, generation.prompt),
        ),
    )


def prompt_text(results: Results, index: int) -> str:
    return results.prompts[index].text if 0 <= index < len(results.prompts) else ""


def prompt_images(results: Results, index: int) -> list[str]:
    return results.prompts[index].images if 0 <= index < len(results.prompts) else []
