"""In the workers: read the reference's `lm_head`, and compare logits where they are computed."""

from collections.abc import Callable
from dataclasses import dataclass, field

import torch
from safetensors.torch import load_file
from torch import Tensor

from quantcheck._checks.logits.metrics import compare_logits
from quantcheck._checks.logits.same_file import SameFile
from quantcheck._checks.logits.stored_lm_head import TOKENS_AT_ONCE, SoftCapAndScale, StoredLMHead
from quantcheck._checks.range.capture import RangeHooks
from quantcheck._hooks.rpc import Tensors, hook, per_rank_call, worker_call
from quantcheck._hooks.worker import Worker
from quantcheck._schema import sites

# The reference's last hidden states [T, H], and what follows its `lm_head`.
ReferenceStates = tuple[Tensor, SoftCapAndScale]
# Any soft cap leaves the first as it is, and saturates at the second.
_SMALL_LOGIT, _HUGE_LOGIT = 2.0**-10, 2.0**20


@dataclass(slots=True)
class _State:
    # The reference's `lm_head`: the tensors that `StoredLMHead.of` takes.
    lm_head: Tensors = field(default_factory=dict)


@per_rank_call
def map_lm_head(worker: Worker, file: SameFile) -> bool:
    """Map the reference's `lm_head`. Returns False on a machine that lacks the file."""
    if is_here := file.is_here():
        worker.state(_State).lm_head = load_file(file.path)
    return is_here


@worker_call
def hold_lm_head(worker: Worker, name: str, block: Tensor) -> None:
    """Keep one block of the reference's `lm_head`, where its file can't be mapped."""
    worker.state(_State).lm_head[name] = block


@worker_call
def lm_head_columns(worker: Worker, start: int, stop: int) -> Tensor | None:
    """Read columns of `lm_head` by passing one-hot inputs through it."""
    adapter = worker.adapter
    if not adapter.is_last:
        return None
    one_hot = torch.nn.functional.one_hot(torch.arange(start, stop), worker.hidden().shape[1])
    return adapter.lm_head(one_hot.to(adapter.device, adapter.dtype), with_bias=False).cpu()


@worker_call
def after_lm_head(worker: Worker) -> tuple[Tensors, SoftCapAndScale] | None:
    """Measure the rest of the way to the logits: `StoredLMHead`'s vectors, soft cap and scale."""
    adapter = worker.adapter
    if not adapter.is_last:
        return None
    bias = adapter.lm_head(torch.zeros_like(worker.hidden()[:1]).to(adapter.device))
    bias = bias.nan_to_num(0)
    offset = adapter.after_lm_head(torch.zeros_like(bias))
    raw = torch.tensor([[_SMALL_LOGIT], [_HUGE_LOGIT]], device=adapter.device).expand(
        2, bias.shape[1]
    )
    small, huge = (adapter.after_lm_head(raw.float()) - offset).nanmedian(1).values.tolist()
    scale = float(f"{small / _SMALL_LOGIT:.6g}") or 1.0
    soft_cap = float(f"{huge / scale:.6g}") if abs(huge / scale) < _HUGE_LOGIT / 2 else None
    vectors = {"bias": bias[0].cpu()} if bias.any() else {}
    if offset.any() or offset.dtype != bias.dtype:
        vectors["offset"] = offset[0].cpu()
    return vectors, (soft_cap, scale)


@worker_call
def logprobs(
    worker: Worker, rows: list[int], token_ids: list[list[int]]
) -> list[tuple[list[float], float]] | None:
    """Return these tokens' logprobs, and the peak logit, at each of `rows` of the last pass."""
    if not worker.adapter.is_last:
        return None
    return [
        (logits.log_softmax(0)[ids].tolist(), float(logits.nan_to_num(0, 0, 0).abs().max()))
        for logits, ids in zip(worker.logits(rows).float().cpu(), token_ids, strict=True)
    ]


@worker_call
def score(
    worker: Worker,
    rows: list[int],
    targets: list[int],
    reference: ReferenceStates | None,
    watch_range: bool,
) -> Tensors | None:
    """Score `rows` of the last pass against the reference, or with none against themselves."""

    def own_logits(block: slice) -> Tensor:
        logits = worker.logits(rows[block])
        if watch_range:
            worker.state(RangeHooks).add(sites.LM_HEAD, logits, may_be_masked=True)
        return logits

    return score_blocks(worker, own_logits, targets, reference)


def score_blocks(
    worker: Worker,
    own_logits: Callable[[slice], Tensor],
    targets: list[int],
    reference: ReferenceStates | None,
) -> Tensors | None:
    """Return the columns of `compare_logits`, with one block of tokens on the device at a time."""
    if not worker.adapter.is_last:
        return None
    device = worker.adapter.device
    expected, scored = None, []
    for start in range(0, len(targets), TOKENS_AT_ONCE):
        block = slice(start, start + TOKENS_AT_ONCE)
        own = own_logits(block)
        if reference is None:
            expected = own
        else:
            hidden, soft_cap_and_scale = reference
            lm_head = StoredLMHead.of(worker.state(_State).lm_head, soft_cap_and_scale)
            expected = lm_head.logits(hidden[block].to(device), expected)
        scored.append(compare_logits(expected, own, torch.tensor(targets[block], device=device)))
    return {name: torch.cat([columns[name] for columns in scored]).cpu() for name in scored[0]}


@hook
def native_kernels(worker: Worker) -> None:
    """Run the engine's own kernels for this pass, where exact sums were put in their place."""
    worker.hooked.keep(worker.adapter.native_kernels())
