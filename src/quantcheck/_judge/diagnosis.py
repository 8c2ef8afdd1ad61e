"""Every rule for one run of an engine."""

from dataclasses import dataclass

from quantcheck._checks.case import Case
from quantcheck._checks.config import rules as drift
from quantcheck._checks.config.unquantized import nothing_quantized
from quantcheck._checks.decode.rules import decode_problems, engines_fault
from quantcheck._checks.generation import rules as symptoms
from quantcheck._checks.generation import structures
from quantcheck._checks.layers.rules import layer_defects
from quantcheck._checks.probes import rules as modules
from quantcheck._checks.probes.attribution import Attribution, attribute
from quantcheck._checks.range import rules as overflow
from quantcheck._checks.weights.auxiliary import side_file_defects
from quantcheck._checks.weights.rules import unreached_defects
from quantcheck._judge import budgets, figures
from quantcheck._judge.check_results import borne_out
from quantcheck._judge.loss_shares import with_loss_shares
from quantcheck._schema.measurements import Checks, skipped
from quantcheck._schema.problems import Problem
from quantcheck._schema.report import Generation, Logits


@dataclass(frozen=True, slots=True)
class Diagnosis:
    case: Case
    # With the default budget's, since a rerun may explain that too.
    problems: list[Problem]
    checks: Checks
    # If not, the probes and the replays say nothing.
    is_aligned: bool
    attribution: Attribution
    logits: Logits | None
    generations: list[Generation]


def diagnose(case: Case) -> Diagnosis:
    checks, attribution, logits = borne_out(case.measured), attribute(case), figures.logits(case)
    bits = budgets.width(str(case.narrowest), case.measured.engine.kv_cache_dtype)
    kl = logits.kl_mean if logits else None
    kl_is_sane = (
        logits is not None and kl is not None and kl <= budgets.default_budget(bits, logits)[1]
    )
    if fault := engines_fault(case):
        checks["decode"] = skipped(fault)
    drifted, placed, notices = drift.config_drift(case), [], []
    if reason := modules.unexplained_basis(case, attribution, kl_is_sane):
        checks |= dict.fromkeys(("probes", "layers"), skipped(reason))
    else:
        placed = drift.with_epsilon_blamed(modules.module_defects(case, attribution), drifted)
        placed += side_file_defects(case)
        placed += unreached_defects(case, attribution)
        placed += layer_defects(case, placed, drifted)
        placed = with_loss_shares(case, attribution, placed)
        notices = modules.basis_notice(case, attribution)
    answers = symptoms.generations(case.measured.answers, case.prompts, case.reference_answers)
    # Two rules can see one symptom. The one that knows its cause, or fails, speaks.
    signs = [
        *symptoms.ignored_stop(case),
        *symptoms.answer_problems(answers, case.prompts, is_base_model=case.measured.is_base_model),
        *symptoms.entropy_problems(case),
    ]
    signs.sort(key=lambda it: it.severity != "fail")
    loudest = {it.code: it for it in reversed(signs)}
    problems = [
        *nothing_quantized(case),
        *drifted,
        *sorted(placed, key=lambda it: case.order(it.sites[0])),
        *overflow.range_problems(case, placed),
        *(decode_problems(case) if overflow.first_non_finite(case) is None else ()),
        *drift.prompt_drift(case),
        *(it for it in signs if loudest[it.code] is it),
        *structures.structure_problems(answers, case.prompts),
        *(budgets.default_problems(logits, bits) if logits else ()),
        *notices,
    ]
    return Diagnosis(case, problems, checks, not reason, attribution, logits, answers)
