"""Quantization that a config or `--quantization` asks for, and that applies to no module."""

from collections.abc import Iterator

from quantcheck._lint.module_map import ModuleMap
from quantcheck._lint.online import is_moe_only, is_quantizable, lacks_its_config
from quantcheck._lint.records import Inventory
from quantcheck._options.flags import EngineFlags
from quantcheck._schema.problems import Problem


def nothing_quantized(
    module_map: ModuleMap, inventory: Inventory, flags: EngineFlags
) -> Iterator[Problem]:
    format, method = module_map.format, flags.quantization
    if format.unknown:
        return
    if format.is_declared and _is_config_idle(module_map, inventory):
        request = f"{format.file} declares {format.methods[0]} quantization, and it"
        fix = "Correct the recipe's targets and ignore list, and quantize again."
    elif not format.is_declared and method and _is_flag_idle(module_map, inventory, flags):
        request = f"--quantization {method}"
        if is_moe_only(method):
            request += " is for the experts of MoE layers only, and"
        fix = "Use a method that covers this model's linear layers, such as --quantization fp8."
    else:
        return
    message = f"{request} applies to no module. Every weight stays in 16 bits."
    yield Problem("nothing-quantized", message, fix, effect="misload")


def _is_config_idle(module_map: ModuleMap, inventory: Inventory) -> bool:
    """Whether the config's targets and ignore list leave it no module, and no KV cache either."""
    format = module_map.format
    if (
        not format.has_targets
        or format.has_fp8_cache
        or inventory.schemes
        or not module_map.fused_modules
    ):
        return False
    return all(
        projection.choice.layout.is_plain
        for fused in module_map.fused_modules
        for projection in fused.projections
    )


def _is_flag_idle(module_map: ModuleMap, inventory: Inventory, flags: EngineFlags) -> bool:
    """Whether vLLM takes the online method, and finds no module to apply it to."""
    if lacks_its_config(flags):
        return False
    return inventory.online == {} and any(map(is_quantizable, module_map.fused_modules))
