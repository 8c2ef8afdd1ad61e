"""Tensors that several shards hold. A copy is deleted only if it is equal, or proven stale."""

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

_TENSORS_NAMED = 2
# By tensor: the shards that hold it.
_Copies = dict[str, list[Path]]


def drop_duplicates(
    patch: CheckpointPatch,
    module_map: ModuleMap,
    aligned: Callable[[], AlignedReference],
    code: str,
) -> None:
    """Keep one copy of each tensor: the first if they are equal, else the nearest to REF."""
    duplicated = set(module_map.checkpoint.duplicates) - patch.dropped
    copies: _Copies = defaultdict(list)
    for shard, names in patch.shards().items():
        for name in duplicated.intersection(names):
            copies[name].append(shard)
    differing: dict[str, _Copies] = defaultdict(dict)
    same = []
    for name, shards in sorted(copies.items()):
        if all(_is_same(_read(shards[0], name), _read(other, name)) for other in shards[1:]):
            _keep_copy(patch, name, shards[0])
            same.append(name)
        else:
            differing[name.rpartition(".")[0]][name] = shards
    if same:
        patch.log(code, "Deleted a second copy, equal to the first.", same)
    try:
        nearest = {
            module: _nearest_shard(aligned(), module, own) for module, own in differing.items()
        }
    except UnrepairableError as error:
        undecided = (name for own in differing.values() for name in own)
        raise UnrepairableError(
            f"the copies of {some(undecided, _TENSORS_NAMED)} differ, and to tell which is stale "
            f"{error}"
        ) from None
    chosen = {name: nearest[module] for module, own in differing.items() for name in own}
    for name, shard in chosen.items():
        _keep_copy(
            patch,
            name,
            shard if shard in copies[name] else module_map.checkpoint.tensors[name].file,
        )
    if chosen:
        description = "Of copies that differ, kept the one that is nearest to the reference."
        patch.log(code, description, chosen)


def _nearest_shard(aligned: AlignedReference, module: str, copies: _Copies) -> Path:
    """Return the shard whose copies bring a module nearest to the reference's."""
    checkpoint, projection = aligned.module_map.checkpoint, aligned.projections.get(module)

    def error(shard: Path) -> float:
        own = {name: _read(shard, name) for name in copies if shard in copies[name]}
        if projection is None or projection.sizes is None:
            pairs = [(tensor, aligned.plain(name)) for name, tensor in own.items()]
        else:
            tensors = {
                parameter: read_tensor(checkpoint, f"{module}.{parameter}")
                for parameter in projection.tensors
            }
            tensors |= {name.rpartition(".")[2]: tensor for name, tensor in own.items()}
            offset = aligned.module_map.format.zero_point_offset
            if (weight := dequantized(tensors, projection.sizes, offset)) is None:
                return float("inf")
            ours = tensors | {"weight": weight}
            original = aligned.tensors(module)
            pairs = [
                (ours[parameter], original[parameter])
                for parameter in original.keys() & ours.keys()
            ]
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
    (lowest, best), (second, _), *_ = sorted((error(shard), shard) for shard in shards)
    if lowest == second:
        raise UnrepairableError("the reference is of no help")
    return best


def _keep_copy(patch: CheckpointPatch, name: str, shard: Path) -> None:
    patch.replace_tensors(name, [name], lambda: {name: _read(shard, name)}, shard)


def _read(shard: Path, name: str) -> Tensor:
    with safe_open(shard, framework="pt") as file:
        return file.get_tensor(name)


def _is_same(first: Tensor, second: Tensor) -> bool:
    """Compare two tensors bit for bit, so that NaN equals itself."""
    if (first.dtype, first.shape) != (second.dtype, second.shape):
        return False
    return first.flatten().view(torch.uint8).equal(second.flatten().view(torch.uint8))
