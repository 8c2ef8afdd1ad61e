"""Make the quantization config's ignore list match what is stored in 16 bits."""

import json
from collections.abc import Collection
from typing import Any

from quantcheck._lint.module_map import CheckpointProjection, ModuleMap
from quantcheck._repair.patch import CheckpointPatch

_GPTQ_INCLUDE_LIST = "modules_in_block_to_quantize"


def update_ignore_list(
    patch: CheckpointPatch, module_map: ModuleMap, code: str, kept_in_16_bits: Collection[str]
) -> None:
    """Add the modules that are stored in 16 bits, and remove entries that match a quantized one.

    `kept_in_16_bits` has the projections that an earlier patch put in 16 bits.
    """
    key = module_map.format.exclusion_key
    projections = [
        projection for fused in module_map.fused_modules for projection in fused.projections
    ]
    quantized = [projection for projection in projections if projection.is_quantized]
    wrong = {projection.choice.entry for projection in quantized if projection.choice.entry}

    def needs_entry(projection: CheckpointProjection) -> bool:
        choice = projection.choice
        return (
            not choice.layout.is_plain
            or choice.entry in wrong
            or (projection.name in kept_in_16_bits and not choice.entry)
        )

    names = [
        name
        for fused in module_map.fused_modules
        if not any(map(_has_quantized_tensors, fused.projections))
        and any(map(needs_entry, fused.projections))
        for name in fused.listed_names
    ]
    entries = module_map.format.entries_for(names, None)
    has_undeclared = any(projection.choice.layout.is_plain for projection in quantized)
    for config in patch.quantization_configs() if key else ():
        old = config.get(key) or type(entries)()
        kept = [entry for entry in old if entry not in wrong]
        new: Any
        if isinstance(entries, dict):
            # The first that matches wins.
            new = entries | {entry: old[entry] for entry in kept if entry not in entries}
        else:
            new = list(dict.fromkeys([*kept, *entries]))
        if new != old:
            config[key] = new
            removed = f" Removed {json.dumps(sorted(wrong))}." if wrong else ""
            _log_once(patch, code, f'Made "{key}" list what is stored in 16 bits.{removed}', names)
        elif has_undeclared and config.pop(_GPTQ_INCLUDE_LIST, None):
            description = f'Deleted "{_GPTQ_INCLUDE_LIST}", which vLLM then works out itself.'
            _log_once(patch, code, description, [])


def _has_quantized_tensors(projection: CheckpointProjection) -> bool:
    """Whether a projection is quantized, or was saved uncompressed beside its scale."""
    return projection.is_quantized or "weight_scale" in projection.tensors


def _log_once(patch: CheckpointPatch, code: str, description: str, modules: list[str]) -> None:
    if not patch.has_new_ignore_list:
        patch.has_new_ignore_list = True
        patch.log(code, description, modules)
