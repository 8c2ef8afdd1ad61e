"""Tell a replicated tensor from one rank's share of a sum, by comparing the ranks."""

import torch
from torch import Tensor

from quantcheck import _thresholds as thresholds
from quantcheck._hooks.adapter import ModelAdapter


def whole(adapter: ModelAdapter, values: Tensor) -> Tensor:
    """Return the values if every rank has the same, and otherwise their sum."""
    if adapter.ranks == 1:
        return values
    total = adapter.all_reduce(values.clone())
    return torch.where(differ(adapter, values), total, values)


def own_share(adapter: ModelAdapter, values: Tensor, wanted: Tensor) -> Tensor:
    """Return what this rank must hold in place of `values`, for `whole` to give `wanted`."""
    if adapter.ranks == 1:
        return wanted
    # Every rank takes part in the comparison.
    return wanted * (~differ(adapter, values) | adapter.is_tp_rank0)


def differ(adapter: ModelAdapter, values: Tensor) -> Tensor:
    """Whether the ranks hold different values. The result stays on the device, to avoid a sync."""
    own = values.float().nan_to_num(0, 0, 0)
    mean = adapter.all_reduce(own.clone()) / adapter.ranks
    spread, size = adapter.all_reduce(torch.stack([(own - mean).norm(), mean.norm()]))
    return spread > thresholds.RANKS_AGREE * size
