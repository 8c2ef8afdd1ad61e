"""A running server, of which only the replies can be seen."""

import math
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial

from quantcheck._api_keys import without_key
from quantcheck._checks.assessment import Assessment
from quantcheck._checks.case import Case
from quantcheck._checks.evidence import Evidence
from quantcheck._checks.generation import symptoms
from quantcheck._checks.generation.metrics import common_start
from quantcheck._checks.generation.records import GenerationRecord
from quantcheck._checks.generation.rules import (
    agent_problems,
    behaviours,
    one_of_each,
    prompt_drift,
)
from quantcheck._checks.generation.traffic import untested_calls
from quantcheck._checks.logits import tables
from quantcheck._checks.logits.budget import LOSS_FIX
from quantcheck._checks.logits.records import LogitsRecord
from quantcheck._checks.serving import SERVING_CHECKS
from quantcheck._checks.serving.rules import conditions, own_answers, tools
from quantcheck._checks.serving.rules.early_stops import early_stops
from quantcheck._lint.records import NO_FILES
from quantcheck._metrics.statistics import mean
from quantcheck._prompts.markers import unmarked
from quantcheck._schema.measurements import (
    RAN,
    Checks,
    EngineInfo,
    Measurements,
    not_applicable,
    skipped,
)
from quantcheck._schema.problems import Problem
from quantcheck._schema.report import Generation, Logits
from quantcheck._schema.served import Served

_NEXT_STEP = "Run `quantcheck {}` on its checkpoint, with the server's flags, to find the cause."
_NAN_FIX = "Token 0 over and over is what NaN logits give: try --dtype bfloat16. "
_DRIFT_FIX = "Serve the reference's tokenizer files and template, with no other --chat-template."


def assess_server(evidence: Evidence) -> Assessment:
    served = evidence.served
    assert served is not None
    case, prompts = _case(evidence, served), evidence.prompts
    next_step = _NEXT_STEP.format(evidence.command)
    generations = symptoms.generations(served.answers, prompts, case.reference_answers)
    logits = tables.pooled_logits(case)
    if logits:
        estimated = {"is_exact": False, "kl_lower_bound": served.kl_lower_bound}
        decoding = {"kl_decode": own_answers.decode_kl(served, logits.kl_mean)}
        # Validation turns NaN into null, and a copy is not validated.
        logits = Logits.model_validate(logits.model_dump() | estimated | decoding)
    mask_key = partial(without_key, key=served.api_key.get_secret_value())
    diverging = list(
        conditions.condition_problems(served.contrasts, mask_key, served.long_prompt_onset)
    )
    # A fault under load or in decoding is in every answer, and is already named.
    if not any(problem.spoils_answers and problem.severity == "fail" for problem in diverging):
        diverging += own_answers.divergence_problems(served, logits)
    in_answers = [
        *tools.tool_problems(served, prompts, has_reference=case.manifest is not None),
        *_symptoms(case, served, generations, next_step),
        *agent_problems(case, generations, mask_key),
    ]
    problems = [
        *_errors(served, next_step),
        *diverging,
        *(replace(drift, fix=_DRIFT_FIX) for drift in prompt_drift(case, "The server's")),
        *one_of_each(in_answers),
        *early_stops(case, served, logits, generations),
        *tools.unsent_notes(served),
        *untested_calls(generations, prompts),
    ]
    pooled = [generation for generation in generations if not prompts[generation.prompt].traffic]
    rows = conditions.condition_rows(served.contrasts) + own_answers.answers_row(served, logits)
    facts = {"conditions": rows}
    report_tables = {
        "logits": logits,
        "generations": [_masked(generation, mask_key) for generation in generations],
        "behaviours": behaviours(case, generations),
        "prompts": tables.prompts(case),
        "tokens": tables.tokens(case),
        "server": served.server.model_copy(update=facts | _greedy_agreement(pooled)),
    }
    return Assessment(
        problems, _checks(evidence, served), report_tables, {"version": served.server.version}
    )


def _case(evidence: Evidence, served: Served) -> Case:
    """Wrap a server's replies as a `Case`. Nothing is known of its engine or its files."""
    engine = EngineInfo(
        name=evidence.run.engine, version="", device="", dtype="", implementation=""
    )
    measured = Measurements(engine=engine).having(
        GenerationRecord(answers=served.answers, reencoded_prompts=served.reencoded_prompts),
        LogitsRecord(
            scores=served.scores, traffic_scores=served.traffic_scores, spellings=served.spellings
        ),
    )
    return Case(measured, NO_FILES, evidence.flags, evidence.prompts, evidence.manifest)


def _checks(evidence: Evidence, served: Served) -> Checks:
    failure = skipped(served.silence or "the server failed")
    answered = RAN if len(served.answers) == served.asked > 0 else failure
    if served.withheld:
        answered = failure = skipped(
            served.silence
            or f"the server kept back {len(served.withheld)} of {served.asked} answers, with the "
            f"finish reason {served.withheld[0]!r:.60}"
        )
    names = list(SERVING_CHECKS)
    if evidence.command == "compare":
        names += ["prompt", "logits", "answers"]
    checks = dict.fromkeys(names, failure) | {"generation": answered}
    if any(prompt.images for prompt in evidence.prompts):
        checks["images"] = answered if evidence.manifest is None else failure
        took_images = any(evidence.prompts[answer.prompt].images for answer in served.answers)
        if answered == RAN and not took_images:
            checks["images"] = not_applicable("the server takes no images")
    return checks | served.checks


def _symptoms(
    case: Case, served: Served, generations: list[Generation], next_step: str
) -> list[Problem]:
    answers = case.of(GenerationRecord).answers
    problems = [
        *symptoms.answer_problems(generations, case.prompts, is_base_model=served.is_base_model),
        *symptoms.entropy_problems(case),
    ]
    # Token 0 is "!" in many vocabularies, and a special token that prints nothing in others.
    stuck = any(
        set(unmarked(answer.text)) <= {"!"} and (answer.text or not answer.stopped)
        for answer in answers
    )
    if broken := _not_finite(served):
        message = f"{broken} have logprobs that are not finite."
        problems.insert(0, Problem("non-finite", message, "", spoils_answers=True, loss_share=1.0))

    def fix(problem: Problem) -> str:
        if broken or stuck:
            return _NAN_FIX + next_step
        return f"{next_step} {LOSS_FIX}" if problem.fix == LOSS_FIX else next_step

    if ignored := symptoms.ignored_stop(case):
        problems = [problem for problem in problems if problem.code != ignored[0].code]
    return [*ignored, *(replace(problem, fix=fix(problem)) for problem in problems)]


def _not_finite(served: Served) -> str | None:
    """Return a phrase that counts the replies with NaN logprobs, if there are any."""
    rescored = [answer for answer in served.scored_answers if answer.scorer == "server"]
    series = {
        "answers": [answer.surprisal for answer in served.answers],
        "scored prompts": [sum(score.kl) for score in (*served.scores, *served.traffic_scores)],
        "answers that it scored": [sum(token.regret for token in a.tokens) for a in rescored],
    }
    for name, values in series.items():
        if broken := sum(map(math.isnan, values)):
            return f"{broken} of {len(values)} {name}"
    return None


def _masked(generation: Generation, mask_key: Callable[[str], str]) -> Generation:
    text = generation.quantized.model_copy(update={"text": mask_key(generation.quantized.text)})
    return generation.model_copy(update={"quantized": text})


def _greedy_agreement(generations: list[Generation]) -> dict[str, float]:
    """Return how many greedy answers equal the reference's, and their mean common prefix."""
    pairs = [
        (unmarked(generation.reference.text).strip(), unmarked(generation.quantized.text).strip())
        for generation in generations
        if generation.reference and not generation.sampled
    ]
    shares = [_shared_start(*pair) for pair in pairs]
    found = {"same_answers": mean([a == b for a, b in pairs]), "shared_start": mean(shares)}
    return found if pairs else {}


def _shared_start(first: str, second: str) -> float:
    """Return the length of two texts' common prefix, as a share of the longer one."""
    same = len(common_start(first, second))
    return same / max(len(first), len(second)) if first != second else 1.0


def _errors(served: Served, next_step: str) -> Iterator[Problem]:
    def count(errors: list[str]) -> str:
        return f"{len(errors)} of {max(served.server.requests, len(errors))} requests"

    fix = f"Read the server's log. {next_step}"
    if errors := served.errors:
        yield Problem("engine-crash", f"The server failed on {count(errors)}: {errors[0]}", fix)
    elif errors := served.passing_errors:
        message = f"{count(errors)} failed, and worked when sent again: {errors[0]}"
        yield Problem("engine-crash", message, fix, severity="warn")
    if served.refused_logprobs:
        message = "The server gives no logprobs, so NaN would show only in its text."
        yield Problem("not-checked", message, "", severity="info")
