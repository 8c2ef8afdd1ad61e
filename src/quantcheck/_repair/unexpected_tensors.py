"""Tensors that vLLM has no parameter for. One is deleted only if it is known to do nothing."""

import torch

from quantcheck._checkpoint.auxiliary import INDEXED, canonical
from quantcheck._checkpoint.files import Checkpoint
from quantcheck._checkpoint.headers import WIDE_FLOATS
from quantcheck._checkpoint.stored import read_tensor
from quantcheck._lint.completeness import completeness_problems
from quantcheck._lint.module_map import ModuleMap
from quantcheck._repair import UnrepairableError
from quantcheck._repair.patch import CheckpointPatch
from quantcheck._schema import sites
from quantcheck._wording import some

_ADDED_SUFFIXES = ("bias", "zero_point")
_MULTIPLIED_SUFFIXES = ("scale", "scales", "scale_inv")
_TENSORS_NAMED = 2
_LEFTOVER_LAYER = "neither the config nor the reference has its layer"


def drop_unexpected_tensors(
    patch: CheckpointPatch,
    module_map: ModuleMap,
    reference: Checkpoint | None,
    code: str,
    modules: list[str],
) -> None:
    """Delete the harmless unexpected tensors of these modules, and raise if any other is left."""
    checkpoint, wanted = module_map.checkpoint, set(modules)
    inert = {
        problem.evidence["tensor"]: problem.evidence["inert"]
        for problem in completeness_problems(module_map)
        if problem.code == code and problem.modules[0] in wanted
    }
    leftovers = _leftover_layers(module_map, reference)
    proofs: dict[str, list[str]] = {}
    unproven = []
    for name in (name for name in inert if name not in patch.dropped):
        if inert[name]:
            proofs.setdefault("no model computes with it", []).append(name)
        elif name in leftovers:
            proofs.setdefault(_LEFTOVER_LAYER, []).extend(leftovers[name])
        elif proof := _why_neutral(checkpoint, name):
            proofs.setdefault(proof, []).append(name)
        else:
            unproven.append(name)
    for proof, names in proofs.items():
        patch.drop_tensors(names)
        patch.log(code, f"Deleted, as {proof}.", dict.fromkeys(names))
    if unproven:
        raise UnrepairableError(
            f"the model may compute with {some(unproven, _TENSORS_NAMED)}, and a tensor is "
            "deleted only if it is known to do nothing"
        )


def _why_neutral(checkpoint: Checkpoint, name: str) -> str | None:
    """Return the proof, from its values, that applying a tensor would change nothing, or None."""
    header = checkpoint.tensors[name]
    if not header.elements:
        return "it is empty"
    # Packed zero points are offset, and 8-bit scales may be exponents.
    if name.endswith(_ADDED_SUFFIXES) and header.dtype in (*WIDE_FLOATS, "I8"):
        return None if read_tensor(checkpoint, name).any() else "it adds 0"
    if name.endswith(_MULTIPLIED_SUFFIXES) and header.dtype in WIDE_FLOATS:
        return "it multiplies by 1" if torch.all(read_tensor(checkpoint, name) == 1) else None
    return None


def _leftover_layers(module_map: ModuleMap, reference: Checkpoint | None) -> dict[str, list[str]]:
    """Map each tensor of a layer past the last one to all the tensors of its module.

    A layer counts only if the reference has as many layers, and no tensor of that one.
    """
    depth = module_map.checkpoint.size("num_hidden_layers")
    if reference is None or depth is None or reference.size("num_hidden_layers") != depth:
        return {}
    reference_layers = {
        canonical(match[0]) for match in map(INDEXED.match, reference.tensors) if match
    }
    by_module: dict[str, list[str]] = {}
    for name in filter(module_map.is_loaded, module_map.checkpoint.tensors):
        layer = (
            sites.layer_of(module_map.site_of(name)) if name.startswith(module_map.layers) else None
        )
        if (
            layer is not None
            and layer >= depth
            and canonical(f"{module_map.layers}{layer}.") not in reference_layers
        ):
            by_module.setdefault(name.rpartition(".")[0], []).append(name)
    return {name: names for names in by_module.values() for name in names}
