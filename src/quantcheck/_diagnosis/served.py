"""A running server, of which only the text can be seen."""

import math
from dataclasses import replace

from quantcheck._diagnosis import structures, symptoms
from quantcheck._diagnosis.evidence import Evidence
from quantcheck._diagnosis.reading import Reading
from quantcheck._prompts.markers import unmarked
from quantcheck._schema.measurements import RAN
from quantcheck._schema.problems import Problem
from quantcheck._schema.report import PromptSummary

_NEXT_STEP = "Run `quantcheck smoke` on its checkpoint, with the server's flags, to find the cause."
_NAN_FIX = f"Token 0 over and over is what NaN logits give: try --dtype bfloat16. {_NEXT_STEP}"


def read(evidence: Evidence) -> Reading:
    answers, prompts = evidence.answers, evidence.prompts
    generations = symptoms.generations(answers, prompts, [])
    problems = symptoms.text_problems(generations)
    problems += structures.structure_problems(generations, prompts)
    # Token 0 is "!" in many vocabularies, and a special token that prints nothing in others.
    stuck = sum(not it.stopped and set(unmarked(it.text)) <= {"!"} for it in answers)
    if broken := sum(math.isnan(answer.surprisal) for answer in answers):
        message = f"{broken} of {len(answers)} answers have logprobs that are not finite."
        problems.insert(0, Problem("non-finite", message, "", spoils_answers=True))
    fix = _NAN_FIX if broken or 2 * stuck > len(answers) else _NEXT_STEP
    tables = {
        "generations": generations,
        "behaviours": structures.behaviours(generations, prompts),
        "prompts": [PromptSummary(kind=prompt.kind, text=prompt.preview) for prompt in prompts],
    }
    return Reading([replace(it, fix=fix) for it in problems], {"generation": RAN}, tables)


def failure(error: str) -> Problem:
    message = f"The server failed on a request: {error}"
    return Problem("engine-crash", message, f"Read the server's log. {_NEXT_STEP}")
