"""The symptoms in one answer."""

from quantcheck import _thresholds as thresholds
from quantcheck._metrics import text as measures
from quantcheck._prompts.markers import unmarked
from quantcheck._schema.measurements import Answer


def symptoms(answer: Answer, prompt: str, reference: Answer | None = None) -> list[str]:
    """Finding codes. Whether an answer should have stopped is known only from the reference's."""
    found = []
    if not unmarked(answer.text).strip():
        found.append("empty-output")
    elif _loops(answer):
        found.append("repetition")
    elif _is_salad(answer, prompt + (reference.text if reference else "")):
        found.append("word-salad")
    stopped_early = (
        reference
        and reference.stopped
        and len(reference.token_ids) <= thresholds.EARLY_STOP * len(answer.token_ids)
    )
    if stopped_early and not answer.stopped:
        found.append("never-stops")
    return found


def _loops(answer: Answer) -> bool:
    text = answer.text
    if not answer.stopped:
        share = measures.loop_share(text)
        if share >= thresholds.LOOP_SHARE and share * len(text) >= thresholds.LEAST_LOOP_CHARACTERS:
            return True
    return measures.compression_ratio(text) > thresholds.LOOP_COMPRESSION and not answer.stopped


def _is_salad(answer: Answer, context: str) -> bool:
    if len(answer.token_ids) < thresholds.LEAST_SALAD_TOKENS:
        return False
    limit = (
        thresholds.SALAD_SURPRISAL_SAMPLED if answer.sampled else thresholds.SALAD_SURPRISAL_GREEDY
    )
    foreign = measures.scripts(answer.text) - measures.scripts(context) - {"LATIN"}
    return (
        answer.surprisal > limit
        or len(foreign) >= thresholds.SALAD_FOREIGN_SCRIPTS
        or measures.debris_share(answer.text) > thresholds.SALAD_DEBRIS
    )
