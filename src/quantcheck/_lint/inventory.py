"""The Inventory of a checkpoint: each module's scheme, as its format's reader sees it."""

from collections import defaultdict
from contextlib import suppress
from itertools import filterfalse

from quantcheck._checkpoint.experts import expert_part
from quantcheck._checkpoint.formats.base import Query, RejectedError
from quantcheck._checkpoint.formats.layouts import CODE_LEAVES, is_stored_quantized
from quantcheck._checkpoint.headers import WIDE_FLOATS, TensorInfo
from quantcheck._checkpoint.schemes import UNKNOWN, Scheme, narrowest
from quantcheck._lint.module_map import ModuleMap
from quantcheck._lint.online import online_schemes
from quantcheck._lint.recipe import read_recipe
from quantcheck._lint.records import Inventory
from quantcheck._options.flags import EngineFlags


def take_inventory(module_map: ModuleMap, flags: EngineFlags | None = None) -> Inventory:
    checkpoint, format = module_map.checkpoint, module_map.format
    schemes: dict[str, Scheme] = {}
    for fused in module_map.fused_modules:
        layouts = {
            fused.name if fused.kind == "experts" else projection.name: projection.choice.layout
            for projection in fused.projections
            # With a scale beside them, 16-bit weights are rounded ones that were saved unpacked.
            if projection.is_quantized or "weight_scale" in projection.tensors
        }
        schemes |= {
            name: UNKNOWN if layout.is_plain else layout.scheme for name, layout in layouts.items()
        }
    for name, tensor in module_map.others.items():
        module, _, leaf = name.rpartition(".")
        if tensor.dtype not in WIDE_FLOATS and (format.unknown or leaf in CODE_LEAVES):
            schemes[module] = UNKNOWN
    schemes |= _never_loaded(module_map)
    of_language_model = [scheme for name, scheme in schemes.items() if not module_map.part_of(name)]
    known = [scheme for scheme in of_language_model if scheme != UNKNOWN]
    return Inventory(
        checkpoint.tensors,
        {key: checkpoint.size(key) for key in ("num_hidden_layers", "vocab_size")},
        schemes,
        narrowest(known or of_language_model)
        if schemes or format.exclusion_key or format.unknown
        else None,
        format.has_fp8_cache,
        recipe=read_recipe(module_map),
        online=online_schemes(module_map, flags or EngineFlags()),
    )


def _never_loaded(module_map: ModuleMap) -> dict[str, Scheme]:
    """The schemes of the quantized modules that the module map leaves out, as in an MTP head."""
    modules: dict[str, dict[str, TensorInfo]] = defaultdict(dict)
    for name in filterfalse(module_map.is_loaded, module_map.checkpoint.tensors):
        part = expert_part(name)
        module, _, leaf = name.rpartition(".")
        modules[part.fused_name if part else module][part.leaf if part else leaf] = (
            module_map.checkpoint.tensors[name]
        )
    found = {}
    for module in (name for name, tensors in modules.items() if is_stored_quantized(tensors)):
        is_experts = module.endswith(".experts")
        name = f"{module}.0.down_proj" if is_experts else module
        query = Query(name, module, "experts" if is_experts else "linear", stored_quantized=True)
        with suppress(RejectedError):
            layout = module_map.format.choose(query).layout
            found[module] = UNKNOWN if layout.is_plain else layout.scheme
        found.setdefault(module, UNKNOWN)
    return found
