"""Which tool quantized a checkpoint, and what it left in 16 bits."""

import json
from itertools import filterfalse

from quantcheck._checkpoint import ignore_lists
from quantcheck._checkpoint.auxiliary import canonical
from quantcheck._checkpoint.experts import expert_part
from quantcheck._checkpoint.headers import WIDE_FLOATS
from quantcheck._checkpoint.ignore_lists import Recipe
from quantcheck._lint.module_map import CheckpointProjection, ModuleMap

# Tools that export in others' formats sign the config.
_SIGNATURES = {
    "autoround": ignore_lists.AUTO_ROUND,
    "auto-round": ignore_lists.AUTO_ROUND,
    "gptqmodel": ignore_lists.GPTQ_MODEL,
    "modelopt": ignore_lists.MODEL_OPT,
}
_SIGNED_KEYS = ("provider", "producer", "meta", "autoround_version")
_BY_METHOD = {
    "compressed-tensors": ignore_lists.LLM_COMPRESSOR,
    "auto-round": ignore_lists.AUTO_ROUND,
    "gptq": ignore_lists.GPTQ_MODEL,
    "modelopt": ignore_lists.MODEL_OPT,
    "quark": ignore_lists.QUARK,
}


def read_recipe(module_map: ModuleMap) -> Recipe:
    """Read the recipe from the tensors. The config's list has stored names and vLLM's syntax."""
    is_quantized = _tied_head(module_map) | _never_loaded(module_map)
    for fused in module_map.fused_modules:
        if fused.kind == "experts":
            is_quantized[fused.name] = any(map(_has_scales, fused.projections))
        else:
            own = {projection.name: _has_scales(projection) for projection in fused.projections}
            # No quantizer touches an embedding unless it is asked to.
            if fused.kind != "embedding" or any(own.values()):
                is_quantized |= own
    renamed = module_map.expected_tensors.module_names if module_map.expected_tensors else {}
    return Recipe(
        _quantizer(module_map),
        tuple(filter(is_quantized.get, is_quantized)),
        tuple(filterfalse(is_quantized.get, is_quantized)),
        {name: renamed[name] for name in is_quantized if name in renamed},
        module_map.format.has_fp8_cache,
    )


def _quantizer(module_map: ModuleMap) -> str | None:
    for config in (module_map.checkpoint.config, module_map.checkpoint.text_config):
        if isinstance(own := config.get("quantization_config"), dict):
            signed = json.dumps({key: own[key] for key in _SIGNED_KEYS if key in own}).lower()
            if named := [tool for word, tool in _SIGNATURES.items() if word in signed]:
                return named[0]
    return _BY_METHOD.get(module_map.format.methods[0])


def _has_scales(projection: CheckpointProjection) -> bool:
    return projection.is_quantized or "weight_scale" in projection.tensors


def _tied_head(module_map: ModuleMap) -> dict[str, bool]:
    """An entry for a tied lm_head, which is not stored and is a module all the same."""
    if any(fused.kind == "head" for fused in module_map.fused_modules):
        return {}
    known = (
        module_map.expected_tensors.tensors.get(canonical("lm_head.weight"))
        if module_map.expected_tensors
        else None
    )
    return {known[0].removesuffix(".weight") if known else "lm_head": False}


def _never_loaded(module_map: ModuleMap) -> dict[str, bool]:
    """Whether each projection that the module map leaves out, as in an MTP head, is quantized."""
    found: dict[str, bool] = {}
    for name in filterfalse(module_map.is_loaded, module_map.checkpoint.tensors):
        tensor, part = module_map.checkpoint.tensors[name], expert_part(name)
        if len(tensor.shape) >= 2:
            module = part.fused_name if part else name.rpartition(".")[0]
            found[module] = found.get(module, False) or tensor.dtype not in WIDE_FLOATS
    return found
