"""Defects that probes find: in projections, norms, experts and the embedding."""

import math

from quantcheck import _thresholds as thresholds
from quantcheck._checks.case import Case
from quantcheck._checks.expected_error import expected_error, probe_limit
from quantcheck._checks.grouping import extent, group_sites
from quantcheck._checks.moe.faults import expert_blame, expert_faults
from quantcheck._checks.probes.attribution import Attribution, failure_of
from quantcheck._checks.probes.failures import ProbeFailure
from quantcheck._checks.probes.records import ProbesRecord
from quantcheck._schema import sites
from quantcheck._schema.codes import Blame
from quantcheck._schema.problems import Problem

FIXES = {
    "non-finite": "Quantize again: its stored scales or weights are not finite. If it recurs, "
    "check the calibration data, or put the module on the ignore list.",
    "dead": "Export again: its stored scales or weights are zero.",
    "gain": "Export again: its stored scale is off by that factor.",
    "error": "Export again, and check that the packing, zero points and group size match the "
    "config, and that REF is the model it was made from.",
    "row": "Quantize again: some rows have bad scales or zero points.",
    "group": "Quantize again: a group has bad scales or zero points.",
    "erased": "Quantize again: the scales or weights there are zero, and the reference's are not.",
    "bias": "Export again with the reference's bias.",
    "clipped": "Calibrate its input scale again on more varied data, or use dynamic activations.",
    "norm": "Restore this norm's weights from the reference. If it was smoothed, every projection "
    "that reads it must be rescaled to match.",
    "uncompensated": "Add it to that norm's smoothing mapping, and quantize again.",
    "embedding": "Export again with the reference's embedding, and check that REF is the model it "
    "was made from.",
}
_ENGINE_FIX = (
    "The files are valid. Check that the config describes what is stored (ignore list, bits, group "
    "size), then try another kernel or vLLM release."
)


def module_defects(case: Case, attribution: Attribution) -> list[Problem]:
    """Return a problem for each group of faulty projections, norms, experts or embeddings."""
    faults = attribution.faults | expert_faults(case, attribution) | embedding_fault(case)

    if sites.EMBEDDING in faults and not case.naming.tensors(sites.LM_HEAD):
        # `lm_head` is tied to the embedding: one tensor, one fault.
        faults.pop(sites.LM_HEAD, None)

    # Parts that the checkpoint stores as one tensor are one module too.
    first_parts = {case.naming.whole(site): site for site in sorted(faults, reverse=True)}
    faults = {site: faults[site] for site in first_parts.values()}

    def likeness(site: str) -> str:
        """Return a grouping key. Faults of degree share one: they blur from layer to layer."""
        kind = faults[site].kind
        return kind if kind in ("non-finite", "dead", "norm", "uncompensated") else "error"

    return [
        _defect(case, attribution, group, faults[group[0]])
        for group in group_sites(case, list(faults), likeness)
    ]


def _defect(case: Case, attribution: Attribution, group: list[str], fault: ProbeFailure) -> Problem:
    site = group[0]
    blame, missing = _blame(case, group, fault)
    subject, expert = "It", sites.expert_of(site)
    if expert and f".{expert[1]}." not in f"{case.naming.module(site)}.".partition(".experts")[2]:
        # The files stack the experts, so the module's name does not say which.
        subject = f"Expert {expert[1]}" + (f"'s {expert[2]}" if expert[2] else "")
    message, fix = f"{subject} {fault.description}.{extent(group)}", FIXES[fault.kind]
    if missing:
        message += f" The checkpoint has no {' or '.join(missing)} for it."
        fix = "Export again with every tensor: vLLM loads a quantized checkpoint without them."
    elif blame == "engine":
        message += " Its stored tensors give the right output, so the engine misreads them."
        fix = _ENGINE_FIX
    elif blame == "weights" and site in case.facts:
        message += " Its stored tensors give a wrong output too, with no engine involved."
    evidence: dict[str, object] = {"fault": fault.kind}
    if site in attribution.scores:
        evidence["expected_error"] = case.expected_probe_error(site)
        evidence["scheme"] = str(case.scheme(site))
        evidence |= attribution.scores[site].model_dump()
    if expert:
        evidence["expert"] = expert[1]
    code = "non-finite" if fault.kind == "non-finite" else "layer-diverges"
    return Problem(code, message, fix, evidence=evidence, sites=tuple(group), blame=blame)


def _blame(case: Case, group: list[str], fault: ProbeFailure) -> tuple[Blame, list[str]]:
    """Return whose fault a group is, and the tensors that the checkpoint lacks for it."""
    if fault.kind in ("norm", "uncompensated", "embedding"):
        return "weights", []
    if sites.expert_of(group[0]):
        return expert_blame(case, group[0]), []
    if fault.kind == "erased":
        # The files are probed with the reference's bands, which can't show this.
        return "unknown", []
    record = case.of(ProbesRecord)
    for stored in record.stored:
        if stored.site not in group:
            continue
        if stored.missing:
            return "weights", stored.missing
        if stored.score is not None:
            # A median-only fault is under the limit for one projection on both sides.
            engine = next(probe.score for probe in record.probes if probe.site == stored.site)
            agrees = failure_of(case, stored.site, stored.score) or (
                fault.kind == "error"
                and stored.score.error > thresholds.STORED_AGREES * engine.error
            )
            return ("weights" if agrees else "engine"), []
    return "unknown", []


def embedding_fault(case: Case) -> dict[str, ProbeFailure]:
    basis, scheme = case.basis, case.scheme(sites.EMBEDDING)
    limit = probe_limit(scheme, expected_error(scheme))
    if not math.isfinite(basis.embedding_error):
        return {sites.EMBEDDING: ProbeFailure("non-finite", "has rows that are NaN or infinite")}
    if basis.embedding_error > limit:
        text = f"is off by {basis.embedding_error:.0%} (gain {basis.embedding_gain:.2f})"
    elif basis.worst_row_error > max(thresholds.LEAST_PART_LIMIT, thresholds.PART_MARGIN * limit):
        text = f"has bad rows: one is off by {basis.worst_row_error:.0%}"
    else:
        return {}
    return {sites.EMBEDDING: ProbeFailure("embedding", text)}
