"""A running server, of which only the text can be seen."""

import math
from collections.abc import Iterator
from dataclasses import replace

from quantcheck._diagnosis import structures, symptoms
from quantcheck._diagnosis.reading import Reading
from quantcheck._prompts.markers import unmarked
from quantcheck._prompts.pictures import thumbnail
from quantcheck._prompts.rows import Prompt
from quantcheck._schema.measurements import RAN, Served, skipped
from quantcheck._schema.problems import Problem
from quantcheck._schema.report import PromptSummary

_NEXT_STEP = "Run `quantcheck smoke` on its checkpoint, with the server's flags, to find the cause."
_NAN_FIX = f"Token 0 over and over is what NaN logits give: try --dtype bfloat16. {_NEXT_STEP}"


def read(served: Served, prompts: list[Prompt]) -> Reading:
    answers = served.answers
    generations = symptoms.generations(answers, prompts, [])
    problems = symptoms.answer_problems(generations, prompts)
    problems += structures.structure_problems(generations, prompts)
    # Token 0 is "!" in many vocabularies, and a special token that prints nothing in others.
    stuck = any(set(unmarked(it.text)) <= {"!"} and (it.text or not it.stopped) for it in answers)
    if broken := served.not_finite + sum(math.isnan(answer.surprisal) for answer in answers):
        message = f"{broken} of {served.asked} answers have logprobs that are not finite."
        problems.insert(0, Problem("non-finite", message, "", spoils_answers=True))
    problems = [replace(it, fix=_NAN_FIX if broken or stuck else _NEXT_STEP) for it in problems]
    tables = {
        "generations": generations,
        "behaviours": structures.behaviours(generations, prompts),
        "prompts": [
            PromptSummary(kind=it.kind, text=it.preview, images=list(map(thumbnail, it.pictures)))
            for it in prompts
        ],
    }
    is_whole = len(answers) == served.asked > 0
    result = RAN if is_whole else skipped(served.silence or "the server failed")
    names = ["generation", *["images"] * any(it.pictures for it in prompts)]
    return Reading([*_errors(served), *problems], dict.fromkeys(names, result), tables)


def _errors(served: Served) -> Iterator[Problem]:
    def count(errors: list[str]) -> str:
        return f"{len(errors)} of {max(served.asked, 1)} requests"

    fix = f"Read the server's log. {_NEXT_STEP}"
    if errors := served.errors:
        yield Problem("engine-crash", f"The server failed on {count(errors)}: {errors[0]}", fix)
    elif errors := served.passing_errors:
        message = f"{count(errors)} failed, and worked when sent without logprobs: {errors[0]}"
        yield Problem("engine-crash", message, fix, severity="warn")
    if served.refused_logprobs:
        message = "The server gives no logprobs, so NaN would show only in its text."
        yield Problem("not-checked", message, "", severity="info")
