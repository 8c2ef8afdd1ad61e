"""The symptoms in one answer."""

import math
import re

from quantcheck import _thresholds as thresholds
from quantcheck._checks.generation import metrics
from quantcheck._prompts.markers import unmarked
from quantcheck._schema.measurements import Answer

# A word, or a few marks.
_ONE_TOKEN = re.compile(r"[^\W\d]{1,12}|[^\w\s]{1,3}")


def symptoms(answer: Answer, prompt: str, reference: Answer | None = None) -> list[str]:
    """Return the finding codes that an answer shows.

    Whether it should have stopped is known only from the reference's answer.
    """
    found = []
    if not metrics.visible(unmarked(answer.text)):
        found.append("empty-output")
    elif _loops(answer.text):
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


def is_garbage(answer: Answer, prompt: str) -> bool:
    """Whether an answer is what no healthy model writes, however small: one such is a fault."""
    text, count = answer.text, len(answer.token_ids)
    is_long = count >= thresholds.LEAST_GARBAGE_LENGTH
    return (
        math.isnan(answer.surprisal)
        or is_stuck(text)
        or len(_foreign_scripts(text, prompt)) >= thresholds.GARBAGE_FOREIGN_SCRIPTS
        or (len(text) >= thresholds.LEAST_GARBAGE_LENGTH and _has_debris(answer))
        or (is_long and answer.surprisal > thresholds.SALAD_SURPRISAL_SAMPLED)
        or (is_long and not metrics.visible(unmarked(text)))
    )


def is_stuck(text: str) -> bool:
    """Whether a text is one token over and over.

    Small models loop on phrases, and count in digits, but don't do this.
    """
    text = unmarked(text).strip()
    piece, length = metrics.longest_loop(text)
    # The piece may start in the middle of its word.
    if piece.count(" ") > 1 or not _ONE_TOKEN.fullmatch(piece.replace(" ", "")):
        return False
    # However short the answer was allowed to be, if there is nothing else in it.
    least = (
        thresholds.LEAST_WHOLE_REPEATS if length == len(text) else thresholds.LEAST_STUCK_REPEATS
    )
    return length + (" " in piece) >= least * len(piece) and _fills(length, text)


def _loops(text: str) -> bool:
    length = metrics.longest_loop(text).length
    return (
        (length >= thresholds.LEAST_LOOP_CHARACTERS and _fills(length, text))
        or length >= thresholds.LOOP_WINDOW
        or is_stuck(text)
        or metrics.compression_ratio(text[-thresholds.LOOP_WINDOW :]) > thresholds.LOOP_COMPRESSION
    )


def _fills(length: int, text: str) -> bool:
    return length >= thresholds.LOOP_SHARE * len(text)


def _is_salad(answer: Answer, context: str) -> bool:
    limit = (
        thresholds.SALAD_SURPRISAL_SAMPLED if answer.sampled else thresholds.SALAD_SURPRISAL_GREEDY
    )
    return (
        (answer.surprisal > limit and len(answer.token_ids) >= thresholds.LEAST_SALAD_TOKENS)
        or len(_foreign_scripts(answer.text, context)) >= thresholds.SALAD_FOREIGN_SCRIPTS
        or _has_debris(answer)
    )


def _foreign_scripts(text: str, context: str) -> set[str]:
    return metrics.scripts(text) - metrics.scripts(context) - {"LATIN"}


def _has_debris(answer: Answer) -> bool:
    # The token limit may cut the last character in two.
    text = answer.text if answer.stopped else answer.text.removesuffix("\ufffd")
    return metrics.debris_share(text) > thresholds.SALAD_DEBRIS
