"""Findings about a running server, of which only the text can be seen."""

import math

from quantcheck._diagnosis import structures, symptoms
from quantcheck._diagnosis.case import Draft
from quantcheck._prompts.markers import unmarked
from quantcheck._prompts.rows import Prompt
from quantcheck._schema.measurements import Answer
from quantcheck._schema.report import Generation

_NEXT_STEP = "Run `quantcheck smoke` on its checkpoint, with the server's flags, to find the cause."
_NAN_FIX = f"Token 0 over and over is what NaN logits give: try --dtype bfloat16. {_NEXT_STEP}"


def findings(answers: list[Answer], prompts: list[Prompt]) -> tuple[list[Draft], list[Generation]]:
    generations = symptoms.generations(answers, prompts, [])
    drafts = symptoms.text_findings(generations)
    drafts += structures.structure_findings(generations, prompts)
    # Token 0 is "!" in many vocabularies, and a special token that prints nothing in others.
    stuck = sum(not it.stopped and set(unmarked(it.text)) <= {"!"} for it in answers)
    if broken := sum(math.isnan(answer.surprisal) for answer in answers):
        message = f"{broken} of {len(answers)} answers have logprobs that are not finite."
        drafts.insert(0, Draft("non-finite", "fail", message, "", blame="unknown"))
    for draft in drafts:
        draft.fix = _NAN_FIX if broken or 2 * stuck > len(answers) else _NEXT_STEP
        draft.cause = drafts[0] if broken and draft is not drafts[0] else None
    return drafts, generations


def failure(error: str) -> Draft:
    message = f"The server failed on a request: {error}"
    return Draft(
        "engine-crash", "fail", message, f"Read the server's log. {_NEXT_STEP}", blame="unknown"
    )
