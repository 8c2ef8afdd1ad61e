"""KL by kind of prompt and by range of positions, each against its own RTN baseline."""

from collections import defaultdict
from collections.abc import Callable

import numpy as np

from quantcheck import _thresholds as thresholds
from quantcheck._checks.case import Case
from quantcheck._checks.logits.budget import rtn_limit
from quantcheck._checks.logits.records import LogitsRecord
from quantcheck._metrics.statistics import mean, t_test
from quantcheck._schema import report
from quantcheck._schema.measurements import TokenScores

_POSITION_EDGES = (16, 64, 256, 1024, 4096, 16_384)


def slices(
    case: Case,
    baselines: list[list[float]] | None,
    label: Callable[[TokenScores, int], tuple[int, str]],
) -> list[report.Slice]:
    """Return mean KL for each group of tokens. `label` gives a token's sort key and group name."""
    kl, rtn = defaultdict(list), defaultdict(list)
    for index, score in enumerate(case.of(LogitsRecord).scores):
        for step, value in enumerate(score.kl):
            group = label(score, score.first_position + step)
            kl[group].append(value)
            if baselines:
                rtn[group].append(baselines[index][step])
    floor = case.manifest.kl_floor if case.manifest else None
    return [
        report.Slice(
            name=group[1],
            tokens=len(kl[group]),
            kl_mean=mean(kl[group]),
            kl_rtn=mean(rtn[group]),
            p_above_rtn=_p_above(kl[group], rtn[group], floor),
        )
        for group in sorted(kl)
    ]


def position_band(position: int) -> tuple[int, str]:
    low = max((edge for edge in _POSITION_EDGES if edge <= position), default=0)
    high = min((edge for edge in _POSITION_EDGES if edge > position), default=None)
    return low, f"{low}-{high - 1}" if high else f"{low}+"


def _p_above(kl: list[float], rtn: list[float], floor: float | None) -> float | None:
    """Test that blocks of tokens are above the KL that warns. Logs tame its long tail."""
    count = len(rtn) // thresholds.RTN_BLOCK_TOKENS
    if count < thresholds.LEAST_RTN_BLOCKS:
        return None
    own, usual = ([block.mean() for block in np.array_split(one, count)] for one in (kl, rtn))
    limits = [rtn_limit(block, floor, thresholds.KL_OVER_RTN[0]) for block in usual]
    return t_test(np.log(np.maximum(own, 1e-12) / limits).tolist())
