"""Settings that vLLM rejects. One is unset only if the tensors show that it does nothing."""

from typing import Any

import torch

from quantcheck._checkpoint.stored import read_tensor
from quantcheck._lint.module_map import ModuleMap
from quantcheck._repair import UnrepairableError
from quantcheck._repair.patch import CheckpointPatch

# What compressed-tensors' sparse formats store in place of a weight.
_SPARSE_SUFFIXES = (".bitmask", ".compressed", ".row_offsets", ".meta")


def unset_unused_settings(patch: CheckpointPatch, module_map: ModuleMap, code: str) -> bool:
    """Unset `desc_act` and `sparsity_config`, and return whether either was set.

    Raise UnrepairableError if the weights depend on one.
    """
    configs = patch.quantization_configs()
    act_order = [
        settings
        for config in configs
        for settings in _with_overrides(config)
        if settings.get("desc_act")
    ]
    sparse = [config for config in configs if (config.get("sparsity_config") or {}).get("targets")]
    if act_order:
        is_static = all(config.get("static_groups") for config in configs)
        _require_inputs_in_order(module_map, is_static=is_static)
        for settings in act_order:
            settings["desc_act"] = False
        patch.log(code, 'Set "desc_act": false, as no input is reordered.')
    if sparse:
        declared = {str(config["sparsity_config"].get("format")) for config in sparse}
        if declared != {"dense"} or any(
            name.endswith(_SPARSE_SUFFIXES) for name in module_map.checkpoint.tensors
        ):
            raise UnrepairableError('its weights may be stored sparse, as "sparsity_config" says')
        for config in sparse:
            del config["sparsity_config"]
        patch.log(code, 'Deleted "sparsity_config", as no weight is stored sparse.')
    return bool(act_order or sparse)


def _with_overrides(config: dict[str, Any]) -> list[dict[str, Any]]:
    """Return a GPTQ config, and its `dynamic` overrides for some modules."""
    overrides = config["dynamic"].values() if isinstance(config.get("dynamic"), dict) else ()
    return [config, *(settings for settings in overrides if isinstance(settings, dict))]


def _require_inputs_in_order(module_map: ModuleMap, *, is_static: bool) -> None:
    """Raise unless input n is in group n // group_size, as it is without `desc_act`."""
    quantized = (
        projection
        for fused in module_map.fused_modules
        for projection in fused.projections
        if projection.is_quantized
    )
    for projection in quantized:
        size = projection.choice.layout.group
        if "g_idx" in projection.tensors:
            groups = read_tensor(module_map.checkpoint, f"{projection.name}.g_idx").flatten().long()
            if not groups.equal(torch.arange(len(groups)) // (size or max(1, len(groups)))):
                raise UnrepairableError(
                    f'{projection.name} has its inputs reordered, as "desc_act" says'
                )
        elif size and not is_static:
            raise UnrepairableError(
                f'{projection.name} has no g_idx to show that "desc_act" is unused'
            )
