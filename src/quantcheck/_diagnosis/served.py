"""A running server, of which only the replies can be seen."""

import math
from collections.abc import Iterator
from dataclasses import replace
from itertools import takewhile

from quantcheck._diagnosis import conditions, drift, figures, structures, symptoms, token_tables
from quantcheck._diagnosis.assessment import Assessment
from quantcheck._diagnosis.budgets import LOSS_FIX
from quantcheck._diagnosis.case import Case
from quantcheck._diagnosis.evidence import Evidence
from quantcheck._lint.inventory import NO_FILES
from quantcheck._metrics.statistics import mean
from quantcheck._prompts.markers import unmarked
from quantcheck._schema.codes import SERVING_CHECKS
from quantcheck._schema.measurements import (
    RAN,
    Checks,
    EngineInfo,
    Measurements,
    not_applicable,
    skipped,
)
from quantcheck._schema.problems import Problem
from quantcheck._schema.report import Generation
from quantcheck._schema.served import Served

_NEXT_STEP = "Run `quantcheck {}` on its checkpoint, with the server's flags, to find the cause."
_NAN_FIX = "Token 0 over and over is what NaN logits give: try --dtype bfloat16. "
_DRIFT_FIX = "Serve the reference's tokenizer files and template, with no other --chat-template."


def read(evidence: Evidence, served: Served) -> Assessment:
    case, prompts = _case(evidence, served), evidence.prompts
    next_step = _NEXT_STEP.format(evidence.command)
    generations = symptoms.generations(served.answers, prompts, case.reference_answers)
    logits = figures.logits(case)
    if logits:
        estimated = {"is_exact": False, "kl_lower_bound": served.kl_lower_bound}
        logits = logits.model_copy(update=estimated)
    problems = [
        *_errors(served, next_step),
        *conditions.condition_problems(served.contrasts),
        *(replace(it, fix=_DRIFT_FIX) for it in drift.prompt_drift(case, "The server's")),
        *_symptoms(case, generations, next_step),
    ]
    facts = {"conditions": conditions.condition_rows(served.contrasts)}
    tables = {
        "logits": logits,
        "generations": generations,
        "behaviours": structures.behaviours(generations, prompts),
        "prompts": figures.prompts(case),
        "tokens": token_tables.tokens(case),
        "server": served.server.model_copy(update=facts | _greedy_agreement(generations)),
    }
    return Assessment(
        problems, _checks(evidence, served), tables, {"version": served.server.version}
    )


def _case(evidence: Evidence, served: Served) -> Case:
    """Nothing is known of its engine or its files."""
    engine = EngineInfo(name="server", version="", device="", dtype="", implementation="")
    shared = ("answers", "reencoded_prompts", "scores", "spellings")
    measured = Measurements(engine=engine, **{name: getattr(served, name) for name in shared})
    return Case(measured, NO_FILES, evidence.flags, evidence.prompts, evidence.manifest)


def _checks(evidence: Evidence, served: Served) -> Checks:
    failure = skipped(served.silence or "the server failed")
    answered = RAN if len(served.answers) == served.asked > 0 else failure
    names = [*SERVING_CHECKS, *["prompt", "logits"] * (evidence.command == "compare")]
    checks = dict.fromkeys(names, failure) | {"generation": answered}
    if any(it.pictures for it in evidence.prompts):
        checks["images"] = answered if evidence.manifest is None else failure
        if answered == RAN and not any(
            evidence.prompts[it.prompt].pictures for it in served.answers
        ):
            checks["images"] = not_applicable("the server takes no pictures")
    return checks | served.checks


def _symptoms(case: Case, generations: list[Generation], next_step: str) -> list[Problem]:
    answers = case.measured.answers
    problems = [
        *symptoms.answer_problems(generations, case.prompts),
        *symptoms.entropy_problems(case),
        *structures.structure_problems(generations, case.prompts),
    ]
    # Token 0 is "!" in many vocabularies, and a special token that prints nothing in others.
    stuck = any(set(unmarked(it.text)) <= {"!"} and (it.text or not it.stopped) for it in answers)
    if broken := sum(math.isnan(answer.surprisal) for answer in answers):
        message = f"{broken} of {len(answers)} answers have logprobs that are not finite."
        problems.insert(0, Problem("non-finite", message, "", spoils_answers=True))

    def fix(problem: Problem) -> str:
        if broken or stuck:
            return _NAN_FIX + next_step
        return f"{next_step} {LOSS_FIX}" if problem.fix == LOSS_FIX else next_step

    if ignored := symptoms.ignored_stop(case):
        problems = [it for it in problems if it.code != ignored[0].code]
    return [*ignored, *(replace(it, fix=fix(it)) for it in problems)]


def _greedy_agreement(generations: list[Generation]) -> dict[str, float]:
    pairs = [
        (unmarked(it.reference.text).strip(), unmarked(it.quantized.text).strip())
        for it in generations
        if it.reference and not it.sampled
    ]
    shares = [_shared_start(*it) for it in pairs]
    found = {"same_answers": mean([a == b for a, b in pairs]), "shared_start": mean(shares)}
    return found if pairs else {}


def _shared_start(first: str, second: str) -> float:
    same = sum(takewhile(bool, map(str.__eq__, first, second)))
    return same / max(len(first), len(second)) if first != second else 1.0


def _errors(served: Served, next_step: str) -> Iterator[Problem]:
    def count(errors: list[str]) -> str:
        return f"{len(errors)} of {max(served.server.requests, len(errors))} requests"

    fix = f"Read the server's log. {next_step}"
    if errors := served.errors:
        yield Problem("engine-crash", f"The server failed on {count(errors)}: {errors[0]}", fix)
    elif errors := served.passing_errors:
        message = f"{count(errors)} failed, and worked when sent without logprobs: {errors[0]}"
        yield Problem("engine-crash", message, fix, severity="warn")
    if served.refused_logprobs:
        message = "The server gives no logprobs, so NaN would show only in its text."
        yield Problem("not-checked", message, "", severity="info")
