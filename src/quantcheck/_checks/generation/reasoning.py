"""Reasoning that loops, or whose thinking block never closes."""

from quantcheck import _thresholds as thresholds
from quantcheck._checks.logits.budget import LOSS_FIX
from quantcheck._lint.flags import blamed_on_flags
from quantcheck._options.flags import EngineFlags
from quantcheck._prompts.replies import thinking_state
from quantcheck._prompts.rows import Prompt
from quantcheck._schema.problems import Problem
from quantcheck._schema.report import Generation, Text

_UNCLOSED_FIX = "Check that --reasoning-parser and the chat template are the model's own."
_LOOP_FIX = f"Try --kv-cache-dtype bfloat16, and no --speculative-config. {LOSS_FIX}"


def is_run_to_its_end(generation: Generation, prompts: list[Prompt]) -> bool:
    """Whether an answer had the longer limit. No other answer to a traffic prompt is sampled."""
    return generation.sampled and prompts[generation.prompt].traffic is not None


def reasoning_problems(
    generations: list[Generation], prompts: list[Prompt], flags: EngineFlags
) -> list[Problem]:
    long_runs = [answer for answer in generations if is_run_to_its_end(answer, prompts)]
    texts = (answer.quantized for answer in generations)
    thinks = any(thinking_state(text.text, text.stopped) != "absent" for text in texts)
    # A small model that does not think may well loop in one long answer.
    if not (thinks or all(_loops(run.quantized) for run in long_runs)):
        return []
    return [*_never_closed(generations, flags), *_unfinished(long_runs)]


def _never_closed(generations: list[Generation], flags: EngineFlags) -> list[Problem]:
    """Report a model that ends most of its answers inside the thinking block."""
    ended = [answer for answer in generations if answer.quantized.stopped]
    parser = flags.only(("--reasoning-parser",))
    if not parser.names:
        ended = [answer for answer in ended if not _is_unclosed(answer.reference)]
    broken = [answer for answer in ended if _is_unclosed(answer.quantized)]
    if len(broken) < max(thresholds.LEAST_FAIR_ANSWERS, thresholds.DEGENERATE_SHARE * len(ended)):
        return []
    message = f"{len(broken)} of {len(ended)} answers end inside thinking, and have no content."
    evidence = {"answers": len(ended), "quantized": len(broken)}
    problem = Problem("unclosed-thinking", message, _UNCLOSED_FIX, evidence=evidence)
    # The reference's answers went through the same parser.
    is_parsers = any(_is_unclosed(answer.reference) for answer in broken)
    return [blamed_on_flags(problem, parser) if is_parsers else problem]


def _unfinished(long_runs: list[Generation]) -> list[Problem]:
    """Judge the answers that had the longer limit, where the reference's ended well."""
    fair = [run for run in long_runs if run.reference is None or _ends_well(run.reference)]
    loops = [run for run in fair if _loops(run.quantized)]
    rest = [run for run in fair if run not in loops]
    cut = [
        run for run in rest if thinking_state(run.quantized.text, run.quantized.stopped) == "cut"
    ]
    unclosed = [run for run in rest if _is_unclosed(run.quantized)]
    unclosed += [run for run in cut if _reference_had_room(run)]
    most = max(2, thresholds.NOTABLE_SHARE * len(fair))
    fails = len(loops) + len(unclosed) >= most
    # With no reference, a model may just think for long.
    if len(unknown := [run for run in cut if run.reference is None]) >= most:
        unclosed += unknown

    def problem(code: str, runs: list[Generation], phrase: str, fix: str) -> Problem:
        longest = max(run.quantized.tokens for run in runs)
        against = ", where the reference's finish" if runs[0].reference else ""
        return Problem(
            code,
            f"Left to reason, {len(runs)} of {len(fair)} answers {phrase}{against}. The longest "
            f"ran for {longest:,} tokens.",
            fix,
            severity="fail" if fails else "warn",
            evidence={"answers": len(fair), "prompts": [run.prompt for run in runs]},
        )

    kinds = (
        ("repetition", loops, "loop", _LOOP_FIX),
        ("unclosed-thinking", unclosed, "never close their thinking", _UNCLOSED_FIX),
    )
    return [problem(*kind) for kind in kinds if kind[1]]


def _loops(answer: Text) -> bool:
    """Whether an answer repeats itself, and does not come out of that to finish."""
    is_closed = thinking_state(answer.text, answer.stopped) == "valid"
    return "repetition" in answer.symptoms and not (answer.stopped and is_closed)


def _is_unclosed(answer: Text | None) -> bool:
    return answer is not None and thinking_state(answer.text, answer.stopped) == "broken"


def _ends_well(answer: Text) -> bool:
    return answer.stopped and not answer.symptoms and not _is_unclosed(answer)


def _reference_had_room(run: Generation) -> bool:
    """Whether the reference finished far inside the limit that QUANT ran into."""
    return run.reference is not None and (
        run.reference.tokens <= thresholds.EARLY_STOP * run.quantized.tokens
    )
