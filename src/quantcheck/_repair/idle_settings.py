"""Settings that vLLM refuses. One is unset only if the tensors show that it does nothing."""

from typing import Any

import torch

from quantcheck._checkpoint.stored import read_tensor
from quantcheck._lint.module_map import ModuleMap
from quantcheck._repair import UnrepairableError
from quantcheck._repair.patch import CheckpointPatch

# What compressed-tensors' sparse formats store in place of a weight.
_SPARSE_LEAVES = (".bitmask", ".compressed", ".row_offsets", ".meta")


def unset_idle_settings(draft: CheckpointPatch, module_map: ModuleMap, code: str) -> bool:
    """Whether there were any. Raises if one of them is in use."""
    configs = draft.quantization()
    ordered = [rule for config in configs for rule in _rules(config) if rule.get("desc_act")]
    sparse = [config for config in configs if (config.get("sparsity_config") or {}).get("targets")]
    if ordered:
        _require_inputs_in_order(module_map, is_static=all(c.get("static_groups") for c in configs))
        for rule in ordered:
            rule["desc_act"] = False
        draft.note(code, 'Set "desc_act": false, as no input is reordered.')
    if sparse:
        declared = {str(config["sparsity_config"].get("format")) for config in sparse}
        if declared != {"dense"} or any(
            name.endswith(_SPARSE_LEAVES) for name in module_map.checkpoint.tensors
        ):
            raise UnrepairableError('its weights may be stored sparse, as "sparsity_config" says')
        for config in sparse:
            del config["sparsity_config"]
        draft.note(code, 'Deleted "sparsity_config", as no weight is stored sparse.')
    return bool(ordered or sparse)


def _rules(config: dict[str, Any]) -> list[dict[str, Any]]:
    """A GPTQ config, and its overrides for some modules."""
    overrides = config["dynamic"].values() if isinstance(config.get("dynamic"), dict) else ()
    return [config, *(rule for rule in overrides if isinstance(rule, dict))]


def _require_inputs_in_order(module_map: ModuleMap, *, is_static: bool) -> None:
    """Without `desc_act`, input n is in group n // group_size."""
    members = (
        member for unit in module_map.units for member in unit.members if member.is_quantized
    )
    for member in members:
        size = member.choice.layout.group
        if "g_idx" in member.tensors:
            groups = read_tensor(module_map.checkpoint, f"{member.name}.g_idx").flatten().long()
            if not groups.equal(torch.arange(len(groups)) // (size or max(1, len(groups)))):
                raise UnrepairableError(
                    f'{member.name} has its inputs reordered, as "desc_act" says'
                )
        elif size and not is_static:
            raise UnrepairableError(f'{member.name} has no g_idx to show that "desc_act" is idle')
