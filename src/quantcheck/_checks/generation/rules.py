"""Findings about free generation: degenerate output, broken structure, and prompt drift."""

from collections.abc import Callable

from quantcheck._checks.assessment import Assessment
from quantcheck._checks.case import Case, once_per_case
from quantcheck._checks.evidence import Evidence
from quantcheck._checks.generation import reasoning, structures, symptoms, tool_calls, traffic
from quantcheck._checks.generation.records import GenerationRecord
from quantcheck._lint.flags import blamed_on_flags
from quantcheck._options import roles
from quantcheck._schema.problems import Problem
from quantcheck._schema.report import Behaviour, Generation


def was_measured(case: Case) -> bool:
    return bool(case.of(GenerationRecord).answers)


def assess(case: Case, defects: list[Problem]) -> Assessment:
    answers, is_base_model = generations(case), case.of(GenerationRecord).is_base_model
    problems = [
        *symptoms.ignored_stop(case),
        *symptoms.answer_problems(answers, case.prompts, is_base_model=is_base_model),
        *symptoms.entropy_problems(case),
        *agent_problems(case, answers),
    ]
    return Assessment([*prompt_drift(case), *one_of_each(problems)])


def conclude(evidence: Evidence, case: Case, so_far: Assessment) -> Assessment:
    answers = generations(case)
    tables = {"generations": answers, "behaviours": behaviours(case, answers)}
    return Assessment(traffic.untested_calls(answers, case.prompts), tables=tables)


def agent_problems(
    case: Case, answers: list[Generation], mask_key: Callable[[str], str] = str
) -> list[Problem]:
    """Report what goes wrong in tool calls, in reasoning and on the other traffic prompts.

    `mask_key` makes a text safe to quote.
    """
    return [
        *tool_calls.parser_problems(answers, case.prompts, case.flags, mask_key),
        *reasoning.reasoning_problems(answers, case.prompts, case.flags),
        *traffic.traffic_problems(answers, case.prompts, mask_key),
        *structures.structure_problems(answers, case.prompts),
    ]


def one_of_each(problems: list[Problem]) -> list[Problem]:
    """Keep one problem for each symptom that several rules see: the first that fails, if any."""
    problems = sorted(problems, key=lambda problem: problem.severity != "fail")
    kept = {problem.code: problem for problem in reversed(problems)}
    return [problem for problem in problems if kept[problem.code] is problem]


def behaviours(case: Case, answers: list[Generation]) -> list[Behaviour]:
    return [
        *structures.behaviours(answers, case.prompts),
        *traffic.goal_rows(answers, case.prompts),
    ]


@once_per_case
def generations(case: Case) -> list[Generation]:
    """Return each of QUANT's answers beside the reference's, with the symptoms of both."""
    answers = case.of(GenerationRecord).answers
    return symptoms.generations(answers, case.prompts, case.reference_answers)


def prompt_drift(case: Case, whose: str = "QUANT's") -> list[Problem]:
    """Report the prompts that QUANT's tokenizer or chat template encodes differently."""
    changed = case.of(GenerationRecord).reencoded_prompts
    if not changed:
        return []
    drift = Problem(
        "prompt-drift",
        f"{whose} tokenizer or chat template encodes {len(changed)} of {len(case.prompts)} "
        "prompts differently from the reference's.",
        "Copy the tokenizer files and the chat template from the reference.",
        spoils_answers=True,
        evidence={"prompts": changed},
    )
    elsewhere = case.flags.only(roles.TOKENIZER)
    return [blamed_on_flags(drift, elsewhere) if elsewhere.names else drift]
