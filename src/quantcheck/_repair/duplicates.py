"""Tensors that more than one shard holds. A copy goes only if it is the same, or proven stale."""

from collections import defaultdict
from collections.abc import Callable
from pathlib import Path

import torch
from safetensors import safe_open
from torch import Tensor

from quantcheck._checkpoint.stored import dequantized, read_tensor
from quantcheck._lint.module_map import ModuleMap
from quantcheck._metrics.activations import error_and_gain
from quantcheck._repair import UnrepairableError
from quantcheck._repair.aligned_reference import AlignedReference
from quantcheck._repair.patch import CheckpointPatch
from quantcheck._wording import some

_NAMED = 2
# By tensor: the shards that hold it.
_Copies = dict[str, list[Path]]


def drop_duplicates(
    draft: CheckpointPatch,
    module_map: ModuleMap,
    aligned: Callable[[], AlignedReference],
    code: str,
) -> None:
    """Keep one copy of each tensor: any if they are equal, and else the reference's nearest."""
    twice = set(module_map.checkpoint.duplicates) - draft.dropped
    copies: _Copies = defaultdict(list)
    for shard, names in draft.shards().items():
        for name in twice.intersection(names):
            copies[name].append(shard)
    differing: dict[str, _Copies] = defaultdict(dict)
    same = []
    for name, shards in sorted(copies.items()):
        if all(_is_same(_read(shards[0], name), _read(other, name)) for other in shards[1:]):
            _keep(draft, name, shards[0])
            same.append(name)
        else:
            differing[name.rpartition(".")[0]][name] = shards
    if same:
        draft.note(code, "Deleted a second copy, equal to the first.", same)
    try:
        nearest = {module: _nearest(aligned(), module, own) for module, own in differing.items()}
    except UnrepairableError as error:
        unsettled = some((name for own in differing.values() for name in own), _NAMED)
        raise UnrepairableError(
            f"the copies of {unsettled} differ, and to tell which is stale {error}"
        ) from None
    chosen = {name: nearest[module] for module, own in differing.items() for name in own}
    for name, shard in chosen.items():
        _keep(
            draft,
            name,
            shard if shard in copies[name] else module_map.checkpoint.tensors[name].file,
        )
    if chosen:
        what = "Of copies that differ, kept the one that is nearest to the reference."
        draft.note(code, what, chosen)


def _nearest(aligned: AlignedReference, module: str, copies: _Copies) -> Path:
    """The shard whose copies bring a module nearest to the reference's."""
    checkpoint, member = aligned.module_map.checkpoint, aligned.members.get(module)

    def error(shard: Path) -> float:
        own = {name: _read(shard, name) for name in copies if shard in copies[name]}
        if member is None or member.sizes is None:
            pairs = [(tensor, aligned.plain(name)) for name, tensor in own.items()]
        else:
            tensors = {leaf: read_tensor(checkpoint, f"{module}.{leaf}") for leaf in member.tensors}
            tensors |= {name.rpartition(".")[2]: tensor for name, tensor in own.items()}
            offset = aligned.module_map.format.zero_point_offset
            if (weight := dequantized(tensors, member.sizes, offset)) is None:
                return float("inf")
            ours = tensors | {"weight": weight}
            original = aligned.tensors(module)
            pairs = [(ours[leaf], original[leaf]) for leaf in original.keys() & ours.keys()]
        errors = torch.tensor(
            [
                error_and_gain(stored.float(), theirs.float())[0]
                if stored.shape == theirs.shape
                else float("inf")
                for stored, theirs in pairs
            ]
        )
        return float(errors.nan_to_num(float("inf")).sum())

    shards = sorted({shard for own in copies.values() for shard in own})
    (least, best), (second, _), *_ = sorted((error(shard), shard) for shard in shards)
    if least == second:
        raise UnrepairableError("the reference is of no help")
    return best


def _keep(draft: CheckpointPatch, name: str, shard: Path) -> None:
    draft.replace(name, [name], lambda: {name: _read(shard, name)}, shard)


def _read(shard: Path, name: str) -> Tensor:
    with safe_open(shard, framework="pt") as file:
        return file.get_tensor(name)


def _is_same(first: Tensor, second: Tensor) -> bool:
    """Bit for bit, so that NaN equals itself."""
    if (first.dtype, first.shape) != (second.dtype, second.shape):
        return False
    return first.flatten().view(torch.uint8).equal(second.flatten().view(torch.uint8))
