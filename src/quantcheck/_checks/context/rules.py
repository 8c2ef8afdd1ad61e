"""Where a model goes wrong in a long text, and how far it was checked."""

from collections.abc import Iterator
from typing import NamedTuple

from quantcheck._checks.assessment import Assessment
from quantcheck._checks.case import Case, once_per_case
from quantcheck._checks.context import metrics
from quantcheck._checks.context.records import ContextRecord
from quantcheck._checks.evidence import Evidence
from quantcheck._checks.logits.records import LogitsRecord
from quantcheck._prompts.long_document import LONG
from quantcheck._prompts.passphrases import KIND
from quantcheck._prompts.rows import Prompt
from quantcheck._schema.measurements import TokenScores
from quantcheck._schema.problems import Problem
from quantcheck._schema.report import Context, Recall

_FIX = (
    "Check the sliding window and the rotary settings against the reference's, in config.json and "
    "--hf-overrides. Then try --kv-cache-dtype bfloat16, and --no-enable-chunked-prefill."
)


class _Sign(NamedTuple):
    """One sign that a model goes wrong from some position on."""

    position: int
    sentence: str
    fails: bool


def assess(case: Case, defects: list[Problem]) -> Assessment:
    return Assessment(_of_case(case)[0])


def conclude(evidence: Evidence, case: Case, so_far: Assessment) -> Assessment:
    context = _of_case(case)[1]
    limit = case.measured.engine.settings.get("max_position_embeddings")
    known = {"limit": case.flags.max_model_len or (limit if isinstance(limit, int) else None)}
    return Assessment(
        tables={"context": context.model_copy(update=known) if context.checked else None}
    )


def assess_files(evidence: Evidence, so_far: Assessment) -> Assessment:
    """Judge a server, once its serving checks have been."""
    if (served := evidence.served) is None:
        return Assessment()
    scores = [*served.scores, *served.traffic_scores]
    recalls = _scored_recalls(scores, evidence.prompts, has_reference=True)
    reach = max((recall.position for recall in recalls if recall.reference), default=0)
    # The server's own text is longer. Past the reference's, it is judged as if there were none.
    is_open_ended = all(recall.reference for recall in recalls)
    recalls += [
        recall.model_copy(update={"reference": recall.position <= reach or None})
        for recall in served.of(ContextRecord).generated
    ]
    signs = [*_jumps(served.scores, evidence.prompts), *_lost_recall(recalls, is_open_ended)]
    problems, context = _judged(signs, scores, recalls)
    sent = (contrast.prompt_tokens or 0 for own in served.contrasts.values() for contrast in own)
    known = {"checked": max([context.checked, *sent]), "limit": served.context}
    if any(problem.code == "long-prompt-diverges" for problem in so_far.problems):
        problems, onset = [], served.long_prompt_onset
        known["diverges_from"] = context.diverges_from or (onset[1] if onset else None)
    table = context.model_copy(update=known) if known["checked"] else None
    return Assessment(problems, tables={"context": table})


@once_per_case
def _of_case(case: Case) -> tuple[list[Problem], Context]:
    found, alone = case.of(LogitsRecord), case.of(ContextRecord).own_scores
    recalls = _scored_recalls(found.traffic_scores, case.prompts, has_reference=True)
    recalls += _scored_recalls(alone, case.prompts, has_reference=False)
    jumps = _jumps(found.scores if case.manifest else [], case.prompts)
    signs = [*jumps, *_lost_recall(recalls, is_open_ended=bool(alone))]
    return _judged(signs, [*found.scores, *found.traffic_scores, *alone], recalls)


def _scored_recalls(
    scores: list[TokenScores], prompts: list[Prompt], *, has_reference: bool
) -> list[Recall]:
    return [
        recall
        for score in scores
        if prompts[score.prompt].traffic and prompts[score.prompt].kind == KIND
        for recall in metrics.recalls(score, has_reference=has_reference)
    ]


def _judged(
    signs: list[_Sign], scores: list[TokenScores], recalls: list[Recall]
) -> tuple[list[Problem], Context]:
    recalls = sorted(recalls, key=lambda recall: recall.position)
    ends = [score.first_position + len(score.kl) for score in scores]
    checked = max([*ends, *(recall.position for recall in recalls)], default=0)
    start = min((sign.position for sign in signs), default=None)
    context = Context(checked=checked, diverges_from=start, recalls=recalls)
    if not signs:
        return [], context
    problem = Problem(
        "long-context-diverges",
        " ".join(sign.sentence for sign in signs),
        _FIX,
        severity="fail" if any(sign.fails for sign in signs) else "warn",
        evidence={"positions": [start, checked]},
    )
    return [problem], context


def _jumps(scores: list[TokenScores], prompts: list[Prompt]) -> Iterator[_Sign]:
    """Only the built-in document is alike throughout, so that a rise is no change of subject."""
    for score in scores:
        prompt = prompts[score.prompt]
        if prompt.is_builtin and prompt.kind == LONG and (jump := metrics.jump_in(score.kl)):
            # A token is predicted at the position before it.
            start, end = (score.first_position + step - 1 for step in (jump.start, len(score.kl)))
            sentence = (
                f"At positions {start}-{end} of a long text, KL is typically {jump.after:.3g}, "
                f"against {jump.before:.3g} before."
            )
            yield _Sign(start, sentence, fails=True)


def _lost_recall(recalls: list[Recall], is_open_ended: bool) -> Iterator[_Sign]:
    """Find the passphrases that are lost after the last one that QUANT recalls.

    If `is_open_ended`, those count too for which the reference's recall is not known.
    """
    if (last := max((one.position for one in recalls if one.quantized), default=None)) is None:
        return
    lost = [one for one in recalls if one.position > last and one.quantized is False]
    expected = [one for one in lost if one.reference]
    # With no reference, this may be as far as the model itself can go.
    if expected or (is_open_ended and len(lost) > 1):
        positions = [one.position for one in expected or lost]
        sentence = (
            f"It recalls a passphrase from the start of a text at position {last}, and none of "
            f"{len(positions)} at positions {min(positions)}-{max(positions)}"
            f"{', where the reference does' if expected else ''}."
        )
        yield _Sign(min(positions), sentence, fails=len(expected) > 1)
