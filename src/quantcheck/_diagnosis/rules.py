"""Every rule, in the order that lets a later one lean on an earlier."""

from dataclasses import dataclass

from quantcheck._diagnosis import drift, figures, loss, modules, overflow, structures, symptoms
from quantcheck._diagnosis.attribution import Attribution, attribute
from quantcheck._diagnosis.case import Case, Draft
from quantcheck._diagnosis.decoding import decode_findings
from quantcheck._diagnosis.layers import layer_defects
from quantcheck._schema import sites
from quantcheck._schema.report import Behaviour, Generation, Logits

# These come from scoring the reference's token ids, which no tokenizer touches.
_FROM_SCORES = (
    "entropy-collapse",
    "kl-over-budget",
    "kl-p99-over-budget",
    "top1-under-budget",
    "perplexity-over-budget",
    "kl-regression",
)
SYMPTOMS = (
    "repetition",
    "word-salad",
    "empty-output",
    "never-stops",
    "unclosed-thinking",
    "broken-tool-calls",
    *_FROM_SCORES,
)
_NOT_FINITE = ("non-finite", "fp16-overflow")


@dataclass(slots=True)
class Diagnosis:
    case: Case
    drafts: list[Draft]
    # check name: why it was skipped
    skipped: dict[str, str]
    attribution: Attribution
    logits: Logits | None
    generations: list[Generation]
    behaviours: list[Behaviour]

    def add_symptoms(self, drafts: list[Draft]) -> None:
        """Findings from the user's budgets or baseline, each under its cause if there is one."""
        _tie_symptoms(drafts, self.drafts)
        self.drafts += drafts


def diagnose(case: Case, max_kl: float | None) -> Diagnosis:
    skipped, attribution, logits = (
        dict(case.measured.skipped),
        attribute(case),
        figures.logits(case),
    )
    kl = logits.kl_mean if logits else None
    kl_is_sane = kl is not None and kl <= loss.default_budget(case)[1]
    if reason := modules.unexplained_basis(case, attribution, kl_is_sane):
        skipped |= dict.fromkeys(("probes", "layers"), reason)
        defects = []
    else:
        defects = modules.module_defects(case, attribution)
        defects += layer_defects(case, defects)
    defects.sort(key=lambda draft: case.order(draft.sites[0]))

    drifted = drift.config_drift(case)
    for draft in defects:
        if drifted and "own_error" in draft.evidence:
            draft.cause, draft.blame, draft.fix = drifted[0], "config", drifted[0].fix
    drafts = [*drifted, *defects, *overflow.range_findings(case, defects)]
    if overflow.first_non_finite(case) is None:
        drafts += decode_findings(case)
    drafts += [*drift.prompt_drift(case), *symptoms.ignored_stop(case)]

    answers = symptoms.generations(case.measured.answers, case.prompts, case.reference_answers)
    signs = [*symptoms.entropy_findings(case), *symptoms.text_findings(answers)]
    drafts += [it for it in signs if not any(_repeats(it, other) for other in [*drafts, *signs])]
    drafts += structures.structure_findings(answers, case.prompts)
    if logits is not None:
        drafts += loss.budget_findings(case, logits, max_kl)
    _tie_symptoms(drafts, drafts)
    if not reason and not any(draft.blame for draft in drafts):
        drafts += loss.loss_sources(case)
    drafts += modules.basis_notice(case, attribution) if not reason else []
    behaviours = structures.behaviours(answers, case.prompts)
    return Diagnosis(case, drafts, skipped, attribution, logits, answers, behaviours)


def _repeats(draft: Draft, other: Draft) -> bool:
    """Two rules can see one symptom. The one that knows its cause, or fails, speaks."""

    def weight(it: Draft) -> tuple[bool, bool, bool]:
        return bool(it.blame), it.severity == "fail", "answers" in it.evidence

    return other.code == draft.code and weight(other) > weight(draft)


def _tie_symptoms(drafts: list[Draft], causes: list[Draft]) -> None:
    defects = [draft for draft in causes if draft.blame and draft.cause is None]
    for draft in drafts:
        if draft.code not in SYMPTOMS or draft.blame or not defects:
            continue
        suspects = defects
        if draft.code in _FROM_SCORES:
            suspects = [it for it in defects if it.code not in ("prompt-drift", "never-stops")]
        if draft.code == "entropy-collapse":
            ends = (sites.FINAL_NORM, sites.HEAD)
            suspects = [it for it in suspects if set(it.sites) & set(ends)] or suspects
        if suspects:
            # Once there is a NaN, it decides what comes out.
            cause = next((it for it in suspects if it.code in _NOT_FINITE), suspects[0])
            draft.cause, draft.fix, draft.sites = cause, cause.fix, cause.sites[:1]
