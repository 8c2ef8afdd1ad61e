"""A server whose answers change under some condition of serving."""

import math
import statistics
from collections.abc import Callable, Iterator
from typing import NamedTuple

from quantcheck import _thresholds as thresholds
from quantcheck._checks.generation.answers import symptoms
from quantcheck._metrics.statistics import mean
from quantcheck._schema.measurements import Answer
from quantcheck._schema.problems import Problem
from quantcheck._schema.report import Condition
from quantcheck._schema.served import Contrast

_Contrasts = dict[str, list[Contrast]]
_LONG = "long-prompt"
# A later turn is a cache hit too.
_CACHED = ("prefix-cache", "later-turn")
# Where the second has failed, the first says nothing more.
_RELIES_ON = {"later-turn": "prefix-cache", _LONG: "decode"}


class _Fault(NamedTuple):
    code: str
    # Completes "The server answers otherwise...".
    when: str
    fix: str


_FAULTS = {
    "prefix-cache": _Fault(
        "prefix-cache-diverges",
        "on a prefix-cache hit than it did cold",
        "Serve with --no-enable-prefix-caching. If that cures it, try --kv-cache-dtype bfloat16 "
        "in its place.",
    ),
    "later-turn": _Fault(
        "later-turn-diverges",
        "on a later turn of a conversation",
        "Serve with --no-enable-prefix-caching, and then without --speculative-config. If neither "
        "cures it, check how --chat-template writes earlier turns.",
    ),
    "load": _Fault(
        "load-diverges",
        "under concurrent load than to the same request alone",
        "Serve with --max-num-seqs 1 to confirm it. Then try --enforce-eager, and another "
        "--attention-backend or kernel.",
    ),
    "decode": _Fault(
        "decode-diverges",
        "in cached decoding than in prefill",
        "Serve with --enforce-eager, then without --speculative-config, then with "
        "--kv-cache-dtype bfloat16.",
    ),
    _LONG: _Fault(
        "long-prompt-diverges",
        "after a long prompt",
        "Serve with --no-enable-chunked-prefill, then with --kv-cache-dtype bfloat16. Check the "
        "rotary settings and the sliding window against the reference's.",
    ),
}


def condition_problems(
    contrasts: _Contrasts,
    mask_key: Callable[[str], str] = str,
    onset: tuple[int, int] | None = None,
) -> Iterator[Problem]:
    """Report each condition that changes the answers. `mask_key` makes a text safe to quote.

    `onset` are the lengths between which a long prompt goes wrong.
    """
    # What it shows without any condition is the model's, and is judged with its answers.
    usual = {
        code
        for requests in contrasts.values()
        for contrast in requests
        for code in _symptoms_of(contrast.plain)
    }
    failed: set[str] = set()
    for name, requests in contrasts.items():
        if _RELIES_ON.get(name) in failed:
            continue
        limit, fault = _limit(name, contrasts), _FAULTS[name]
        new_symptoms = [_symptoms_of(contrast.tested) - usual for contrast in requests]
        is_off = [
            _is_off(contrast, limit, new)
            for contrast, new in zip(requests, new_symptoms, strict=True)
        ]
        is_systematic = sum(is_off) >= thresholds.CONDITION_SHARE * len(requests) > 0
        if not (
            is_systematic or any(off and new for off, new in zip(is_off, new_symptoms, strict=True))
        ):
            continue
        kl, sample = _median_kl(requests), mask_key(requests[is_off.index(True)].tested.text)
        size = "" if math.isnan(kl) else f" The typical KL between the two is {kl:.3g}."
        if name == _LONG and onset:
            size += f" It sets in between {onset[0]:,} and {onset[1]:,} tokens."
        if is_systematic:
            failed.add(name)
        yield Problem(
            fault.code,
            f"In {sum(is_off)} of {len(requests)} requests, the server answers otherwise "
            f"{fault.when}.{size} One such answer: {sample[:60]!r}.",
            fault.fix,
            severity="fail" if is_systematic else "warn",
            evidence={"condition": name, "kl": kl, "limit": limit, "requests": sum(is_off)},
            # The answers and scores were taken under load.
            loss_share=1.0 if name == "load" else None,
            spoils_answers=name in ("load", "decode"),
        )


def goes_wrong(long_prompt: Contrast) -> bool:
    """Whether one long prompt's answer is off, by its own control alone."""
    new_symptoms = _symptoms_of(long_prompt.tested) - _symptoms_of(long_prompt.plain)
    return _is_off(long_prompt, thresholds.GROSS_KL, new_symptoms)


def condition_rows(contrasts: _Contrasts) -> list[Condition]:
    return [
        Condition(
            name=name,
            requests=len(requests),
            kl=_median_kl(requests),
            limit=_limit(name, contrasts),
        )
        for name, requests in contrasts.items()
    ]


def _is_off(contrast: Contrast, limit: float, new_symptoms: set[str]) -> bool:
    if not contrast.kl:
        return bool(new_symptoms)
    return mean(contrast.kl) > limit or _is_new_nan(contrast)


def _limit(name: str, contrasts: _Contrasts) -> float:
    """Return the KL that a condition may cost.

    Rounding differs with the kernel, and the quietest other condition shows by how much. One
    that is exact, or further off than any rounding, shows nothing.
    """
    if name == _LONG:
        return thresholds.GROSS_KL
    alike = {name, _LONG, *(_CACHED if name in _CACHED else ())}
    others = (_median_kl(requests) for other, requests in contrasts.items() if other not in alike)
    rounding = (kl for kl in others if thresholds.SAME_ANSWER_KL < kl <= thresholds.GROSS_KL)
    noise = min(rounding, default=0.0)
    return min(thresholds.CONDITION_KL + thresholds.CONDITION_FACTOR * noise, thresholds.GROSS_KL)


def _median_kl(contrasts: list[Contrast]) -> float:
    means = [kl for kl in (mean(contrast.kl) for contrast in contrasts) if not math.isnan(kl)]
    return statistics.median(means or [math.nan])


def _is_new_nan(contrast: Contrast) -> bool:
    is_broken = math.isnan(mean(contrast.kl) + contrast.tested.surprisal)
    return is_broken and not math.isnan(contrast.plain.surprisal)


def _symptoms_of(answer: Answer) -> set[str]:
    codes = set(symptoms(answer, ""))
    if math.isnan(answer.surprisal):
        codes.add("non-finite")
    return codes
