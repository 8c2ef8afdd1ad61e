"""KL by kind of prompt and by range of positions, each against its own RTN baseline."""

from collections import defaultdict
from collections.abc import Callable

import numpy as np

from quantcheck import _thresholds as thresholds
from quantcheck._checks.case import Case
from quantcheck._checks.logits.budget import rtn_limit
from quantcheck._checks.rtn.baseline import token_baselines
from quantcheck._metrics.statistics import mean, t_test
from quantcheck._schema import report
from quantcheck._schema.measurements import TokenScores

_POSITION_EDGES = (16, 64, 256, 1024, 4096, 16_384)


def slices(
    case: Case, scores: list[TokenScores], label: Callable[[TokenScores, int], tuple[int, str]]
) -> list[report.Slice]:
    """Return mean KL for each group of tokens. `label` gives a token's sort key and group name."""
    kl, rtn = defaultdict(list), defaultdict(list)
    baselines = token_baselines(case, scores)
    for index, score in enumerate(scores):
        for step, value in enumerate(score.kl):
            group = label(score, score.first_position + step)
            kl[group].append(value)
            if baselines and baselines[index]:
                rtn[group].append(baselines[index][step])
    floor = case.manifest.kl_floor if case.manifest else None
    return [
        report.Slice(
            name=group[1],
            tokens=len(kl[group]),
            kl_mean=mean(kl[group]),
            kl_rtn=mean(rtn[group]),
            p_above_rtn=_p_above_limit(kl[group], rtn[group], floor),
        )
        for group in sorted(kl)
    ]


def position_band(position: int) -> tuple[int, str]:
    low = max((edge for edge in _POSITION_EDGES if edge <= position), default=0)
    high = min((edge for edge in _POSITION_EDGES if edge > position), default=None)
    return low, f"{low}-{high - 1}" if high else f"{low}+"


def p_above_baseline(kl: list[float], rtn: list[float]) -> float | None:
    """Test that mean KL is above the baseline's on the same tokens."""
    blocks = _blocks(kl, rtn)
    return t_test(np.subtract(*blocks).tolist()) if blocks else None


def _p_above_limit(kl: list[float], rtn: list[float], floor: float | None) -> float | None:
    """Test that the typical block is above the KL that warns. Logs tame KL's long tail."""
    if (blocks := _blocks(kl, rtn)) is None:
        return None
    limits = [rtn_limit(block, floor, thresholds.KL_OVER_RTN[0]) for block in blocks[1]]
    return t_test(np.log(np.maximum(blocks[0], 1e-12) / limits).tolist())


def _blocks(kl: list[float], rtn: list[float]) -> tuple[list[float], list[float]] | None:
    """Both series' means over blocks of neighbouring tokens, or None if there are too few."""
    count = len(rtn) // thresholds.RTN_BLOCK_TOKENS
    if count < thresholds.LEAST_RTN_BLOCKS:
        return None
    own, usual = ([mean(part.tolist()) for part in np.array_split(one, count)] for one in (kl, rtn))
    return own, usual
