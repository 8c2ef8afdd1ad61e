"""A server whose own answers are not those of the model that its prompt logprobs show."""

import math
import statistics
from bisect import bisect
from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple

from quantcheck import _thresholds as thresholds
from quantcheck._metrics.statistics import mean
from quantcheck._schema.problems import Problem
from quantcheck._schema.report import Condition, Logits
from quantcheck._schema.served import ScoredAnswer, ScoredToken, Served

# A fault may set in late, so the answers are also judged from each of these tokens on.
_STARTS = (0, 8, 16, 32, 64, 96, 128, 192, 256, 512, 1024)
_SCORERS = {"reference": "the reference", "server": "its own prompt logprobs"}
_DIVERGES_FIX = (
    "Check that every route and replica serves the same weights, with no LoRA adapter or logits "
    "processor. Then serve with --enforce-eager, without --speculative-config, and with "
    "--kv-cache-dtype bfloat16."
)


class _Figure(NamedTuple):
    """What one token costs, in nats, and what it may cost."""

    value: float
    limit: float


class _Span(NamedTuple):
    """The mean figure of some tokens, and how far past its limit it surely is."""

    excess: float
    value: float
    limit: float
    measure: str
    start: int


class _Limits:
    """What a server's answers may cost, from what its prompt logprobs and its rounding do."""

    def __init__(self, served: Served, logits: Logits | None) -> None:
        self._floor = (logits and logits.kl_floor) or 0.0
        self._loss = measured_loss(logits)
        self._has_prompt_logprobs = served.server.scoring in ("prompt_logprobs", "echo")
        # The serving checks show how far this server is from itself on rounding alone.
        rounding = {
            name: mean([kl for contrast in contrasts for kl in contrast.kl])
            for name, contrasts in served.contrasts.items()
            if name != "long-prompt"
        }
        self._from_itself = math.inf
        if math.isfinite(rounding.get("decode", math.nan)):
            noise = max(filter(math.isfinite, rounding.values()))
            self._from_itself = thresholds.CONDITION_KL + thresholds.CONDITION_FACTOR * noise

    def figures(self, token: ScoredToken, scorer: str) -> dict[str, _Figure]:
        """Return a token's KL and regret, each with its limit.

        Without logprobs, regret is used in place of KL: rounding makes the two about equal.
        """
        if scorer == "server":
            limit = min(self._above(thresholds.ANSWER_KL, self._loss), self._from_itself)
        elif token.prompt_kl is not None:
            limit = self._above(thresholds.ANSWER_KL, token.prompt_kl)
        elif self._has_prompt_logprobs:
            limit = self._above(thresholds.ANSWER_KL, self._loss)
        else:
            # Its KL here is all that is known of it, and the budget judges that.
            loss = self._loss if token.kl is None else token.kl
            return {"regret": _Figure(token.regret, self._above(thresholds.ANSWER_REGRET, loss))}
        if token.kl is None:
            return {"regret": _Figure(token.regret, limit)}
        regret = _Figure(token.regret, limit + thresholds.ANSWER_REGRET)
        return {"KL": _Figure(token.kl, limit), "regret": regret}

    def _above(self, allowance: float, loss: float) -> float:
        return allowance + thresholds.ANSWER_FACTOR * (loss + self._floor)


def measured_loss(logits: Logits | None) -> float:
    """Return a server's mean KL on answers, or without logprobs half the default failing KL."""
    known = (logits.kl_answers, logits.kl_mean) if logits else ()
    unknown = thresholds.KL_BUDGET_NARROWER[1] / thresholds.ANSWER_FACTOR
    return next((kl for kl in known if kl is not None), unknown)


def divergence_problems(served: Served, logits: Logits | None) -> Iterator[Problem]:
    """Yield at most one problem. Many answers off together fail, as do two that are off alone."""
    limits, found = _Limits(served, logits), []
    for scorer in _SCORERS:
        answers = [answer for answer in served.scored_answers if answer.scorer == scorer]
        alone = {answer.prompt: _span_past_limit([answer], limits) for answer in answers}
        off = {prompt: span for prompt, span in alone.items() if span}
        together = _span_past_limit(answers, limits)
        if span := together or max(off.values(), default=None):
            found.append((bool(together) or len(off) > 1, scorer, span, together, sorted(off)))
    if not found:
        return
    fails, scorer, span, together, prompts = max(found, key=lambda one: one[0])
    which = "its answers" if together else f"{len(prompts)} of its answers"
    where = f" after their first {span.start} tokens" if span.start else ""
    figure = f"mean KL is {span.value:.3g}"
    if span.measure == "regret":
        figure = f"a token trails the likeliest by {span.value:.3g} nats on average"
    yield Problem(
        "answers-diverge",
        f"The server is not the same model in {which}{where}. Scored by {_SCORERS[scorer]}, "
        f"{figure}, where its loss and rounding explain up to {span.limit:.3g}.",
        _DIVERGES_FIX,
        severity="fail" if fails else "warn",
        evidence={
            "scorer": scorer,
            span.measure.lower(): span.value,
            "limit": span.limit,
            "from_token": span.start,
            "prompts": prompts,
        },
        spoils_answers=True,
    )


def answers_row(served: Served, logits: Logits | None) -> list[Condition]:
    """Return the serving table's row for the answers' KL from the server's prompt logprobs."""
    limits = _Limits(served, logits)
    answers = [answer for answer in served.scored_answers if answer.scorer == "server"]
    found = (limits.figures(token, "server") for answer in answers for token in answer.tokens)
    if not (kl := [figures["KL"] for figures in found if "KL" in figures]):
        return []
    value = mean([figure.value for figure in kl])
    return [Condition(name="answers", requests=len(answers), kl=value, limit=kl[0].limit)]


def decode_kl(served: Served, prefill_kl: float | None) -> float | None:
    """The prefill's mean KL, plus what generating adds on the tokens that went through both."""
    added = [
        token.kl - token.prompt_kl
        for answer in served.scored_answers
        for token in answer.tokens
        if token.kl is not None and token.prompt_kl is not None
    ]
    return max(prefill_kl + mean(added), 0.0) if added and prefill_kl is not None else None


def _span_past_limit(answers: list[ScoredAnswer], limits: _Limits) -> _Span | None:
    """The part of these answers, from some token on, that is surely past its limit."""
    tokens = [
        (position, limits.figures(token, answer.scorer))
        for answer in answers
        for position, token in enumerate(answer.tokens)
    ]
    spans = []
    for measure in ("KL", "regret"):
        for start in _STARTS:
            late = [
                figures[measure]
                for position, figures in tokens
                if position >= start and measure in figures
            ]
            late = [figure for figure in late if math.isfinite(figure.value + figure.limit)]
            if len(late) < thresholds.LEAST_DECODE_TOKENS:
                break
            value, limit = map(statistics.fmean, zip(*late, strict=True))
            spread = statistics.stdev(figure.value - figure.limit for figure in late)
            margin = thresholds.ANSWER_STANDARD_ERRORS * spread / math.sqrt(len(late))
            spans.append(_Span(value - limit - margin, value, limit, measure, start))
    past = [span for span in spans if span.excess > 0]
    if not past:
        return None
    # The fault sets in at the last start before which no stretch of tokens is past its limit.
    measure = past[0].measure

    def is_healthy_before(start: int) -> bool:
        excess: dict[int, float] = defaultdict(float)
        for position, figures in tokens:
            if position < start and measure in figures:
                excess[bisect(_STARTS, position)] += figures[measure].value - figures[measure].limit
        return all(total <= 0 for total in excess.values())

    past = [span for span in past if span.measure == measure]
    return next((span for span in reversed(past) if is_healthy_before(span.start)), past[0])
