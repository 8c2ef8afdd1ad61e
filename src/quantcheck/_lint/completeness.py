"""Every tensor that the architecture and the scheme need is there once, and nothing else is."""

import re
from collections.abc import Iterator

from quantcheck._checkpoint.auxiliary import INDEXED, auxiliary_part, canonical
from quantcheck._checkpoint.files import INDEX
from quantcheck._checkpoint.formats.layouts import (
    CODE_LEAVES,
    Need,
    has_input_scale,
    needs,
    same_shape,
    stored_codes,
)
from quantcheck._checkpoint.headers import WIDE_FLOATS, TensorInfo
from quantcheck._checkpoint.inert import is_inert
from quantcheck._checkpoint.naming import CACHE_SCALE
from quantcheck._lint.agreement import is_mixed
from quantcheck._lint.expected_tensors import ExpectedTensors
from quantcheck._lint.module_map import CheckpointProjection, FusedModule, ModuleMap
from quantcheck._schema import sites
from quantcheck._schema.problems import Effect, Problem
from quantcheck._schema.report import Severity
from quantcheck._wording import some

_EXPORT_AGAIN = "Export the checkpoint again."
# vLLM ignores these wherever it has no place for them.
_IGNORED_BY_VLLM = re.compile(
    r"(^|\.)(bias|masked_bias|g_idx)$|rotary(_pos)?_emb\.(inv_freq|cos_cached|sin_cached)$|"
    + CACHE_SCALE.pattern
)


def completeness_problems(module_map: ModuleMap) -> Iterator[Problem]:
    yield from _index_problems(module_map)
    for fused in module_map.fused_modules:
        if not is_mixed(fused):
            yield from _fused_module_problems(module_map, fused)
    if module_map.expected_tensors is not None:
        yield from _unexpected_problems(module_map, module_map.expected_tensors)
        yield from _missing_problems(module_map, module_map.expected_tensors)
    if module_map.format.has_cache_scales and not any(
        map(CACHE_SCALE.search, module_map.checkpoint.tensors)
    ):
        message = "The config asks for an FP8 KV cache and stores no scales for it, so 1.0 is used."
        fix = "Export k_scale and v_scale, or remove the cache scheme from the config."
        yield Problem("cache-scales", message, fix, severity="warn")


def _index_problems(module_map: ModuleMap) -> Iterator[Problem]:
    checkpoint = module_map.checkpoint
    fix = f"Write the shards and {INDEX} again, into an empty folder."
    if twice := checkpoint.duplicates:
        message = f"More than one shard holds {some(twice)}, and the last one read wins."
        yield Problem("index-mismatch", message, fix, tuple(map(_module, twice)))
    if checkpoint.index is not None:
        files = {file: checkpoint.folder / file for file in set(checkpoint.index.values())}
        tensors = checkpoint.tensors
        wrong = [name for name in tensors if name not in checkpoint.index]
        for name, file in checkpoint.index.items():
            if name not in tensors or tensors[name].file != files[file]:
                wrong.append(name)
        if wrong := [name for name in wrong if name not in twice]:
            message = f"{INDEX} and the shards disagree on where to find {some(wrong)}."
            yield Problem("index-mismatch", message, fix, tuple(map(_module, wrong)), "warn")


def _fused_module_problems(module_map: ModuleMap, fused: FusedModule) -> Iterator[Problem]:
    for projection in fused.projections:
        layout = projection.choice.layout
        if stored_codes(projection.tensors) is None and not module_map.format.unknown:
            yield _missing(module_map, projection.name, layout.codes)
        elif projection.sizes is None or (projection.is_quantized and layout.is_plain):
            # Either another rule's business, or an unknown format's.
            continue
        elif fused.is_stacked:
            if projection.is_quantized or layout.is_plain:
                yield from _stacked_problems(module_map, fused, projection, projection.sizes)
        elif projection.is_quantized:
            yield from _projection_problems(
                module_map, projection, needs(layout, *projection.sizes)
            )
        elif layout.is_plain:
            yield from _projection_problems(
                module_map, projection, {"weight": Need(WIDE_FLOATS, projection.sizes)}
            )
        elif (weight := projection.tensors.get("weight")) and weight.shape != projection.sizes:
            yield _wrong_shape(projection.name, "weight", weight, projection.sizes)


def _projection_problems(
    module_map: ModuleMap, projection: CheckpointProjection, wanted: dict[str, Need]
) -> Iterator[Problem]:
    tensors, layout = projection.tensors, projection.choice.layout
    if layout.codes not in tensors:
        stored = next(leaf for leaf in CODE_LEAVES if leaf in tensors)
        message = (
            f"It is stored as {stored}, and the declared format, {layout}, loads {layout.codes}."
        )
        fix = f"Make {module_map.format.file} declare the format that the quantizer wrote."
        yield Problem("scheme-mismatch", message, fix, (projection.name,), effect="crash")
        return
    seen = 0
    for leaf, need in wanted.items():
        if (tensor := tensors.get(leaf)) is None:
            if not need.optional:
                yield _missing(module_map, projection.name, leaf)
            continue
        seen += 1
        if need.shape is not None and not same_shape(tensor.shape, need.shape):
            yield _wrong_shape(projection.name, leaf, tensor, need.shape)
            return
        if tensor.dtype not in need.dtypes:
            message = f"Its {leaf} is {tensor.dtype}, which {layout} does not use: vLLM casts it."
            yield Problem("wrong-tensor", message, _EXPORT_AGAIN, (projection.name,))
    # In an unknown architecture, a 16-bit module may hold more, as a router holds its bias.
    is_known = module_map.expected_tensors is not None or projection.is_quantized
    if seen < len(tensors) and is_known and not module_map.format.unknown:
        for name in (f"{projection.name}.{leaf}" for leaf in tensors if leaf not in wanted):
            if not (
                module_map.expected_tensors
                and canonical(name) in module_map.expected_tensors.tensors
            ):
                yield from _unexpected(module_map, name)


def _stacked_problems(
    module_map: ModuleMap,
    fused: FusedModule,
    projection: CheckpointProjection,
    sizes: tuple[int, int],
) -> Iterator[Problem]:
    """Check stacked experts by their size alone, since exporters stack in either orientation."""
    layout, codes = projection.choice.layout, stored_codes(projection.tensors)
    if codes is None or module_map.expected_tensors is None:
        return
    count = module_map.expected_tensors.experts[canonical(fused.name)].count
    shape = (count, sizes[0] * (2 if projection.role == "gate_up_proj" else 1), sizes[1])
    leaf, tensor = codes
    bits = tensor.bits if layout.is_plain or layout.packing == "int8" else layout.bits
    if tensor.shape[:1] != (count,) or tensor.bytes * 8 != count * shape[1] * shape[2] * bits:
        yield _wrong_shape(projection.name, leaf, tensor, shape)
    if not layout.is_plain and not any(
        "scale" in name and "input" not in name for name in projection.tensors
    ):
        yield _missing(module_map, projection.name, layout.scale)


def _unexpected_problems(
    module_map: ModuleMap, expected_tensors: ExpectedTensors
) -> Iterator[Problem]:
    biases = {
        f"{projection.name}.bias": projection.tensors["bias"]
        for fused in module_map.fused_modules
        for projection in (fused.projections if fused.kind != "experts" else ())
        if "bias" in projection.tensors
    }
    for name, tensor in (module_map.others | biases).items():
        known = expected_tensors.tensors.get(canonical(name))
        if known is None:
            if not (module_map.format.unknown and _is_under_a_weight(name, expected_tensors)):
                yield from _unexpected(module_map, name)
        elif tensor.dtype in WIDE_FLOATS and not same_shape(tensor.shape, known[1]):
            yield _wrong_shape(_module(name), name.rpartition(".")[2], tensor, known[1])
    for fused in (fused for fused in module_map.fused_modules if fused.kind == "experts"):
        experts = expected_tensors.experts.get(canonical(fused.name))
        for projection in fused.projections:
            if experts is None or (projection.expert or 0) >= experts.count:
                yield from _unexpected(
                    module_map, f"{projection.name}.{next(iter(projection.tensors))}"
                )


def _is_under_a_weight(name: str, expected_tensors: ExpectedTensors) -> bool:
    """Whether a name extends a weight's, as an unknown format's `q_proj.weight.absmax` does."""
    owners = (name.rsplit(".", depth)[0] for depth in (1, 2, 3))
    return any(canonical(f"{owner}.weight") in expected_tensors.tensors for owner in owners)


def _unexpected(module_map: ModuleMap, name: str) -> Iterator[Problem]:
    expected_tensors = module_map.expected_tensors or ExpectedTensors()
    if _IGNORED_BY_VLLM.search(name) or any(
        re.search(pattern, name) for pattern in expected_tensors.tolerated
    ):
        return
    if any(f".{transform}_" in name for transform in module_map.format.transforms):
        return
    is_buffer = canonical(name) in expected_tensors.unsaved
    is_ours = is_buffer or expected_tensors.is_exact or name.startswith(module_map.layers)
    # An expert's tensor that fits no mapping is dropped, and other models' loaders vary.
    is_sure = is_buffer or (expected_tensors.is_exact and ".experts." not in name)
    does_nothing = is_buffer or is_inert(name)
    fix = "Delete it from the shard and the index: no model computes with it."
    if not does_nothing:
        fix = (
            "Restore the config that it belongs to, or export again in a format that vLLM loads. "
            "The weights may depend on it, so the model would change without it."
        )
    yield Problem(
        "unexpected-tensor",
        f"The files hold {_describe_unexpected(module_map, expected_tensors, name)}. "
        "vLLM has no place for that, and refuses to load.",
        fix,
        (_module(name),),
        severity="fail" if is_ours else "warn",
        effect="crash" if is_sure else "likely-crash",
        evidence={"tensor": name, "inert": does_nothing},
    )


def _describe_unexpected(
    module_map: ModuleMap, expected_tensors: ExpectedTensors, name: str
) -> str:
    """A phrase for what an unexpected tensor is."""
    if canonical(name) in expected_tensors.unsaved:
        return f"{name}, a buffer that the model computes for itself"
    layer, depth = (
        sites.layer_of(module_map.site_of(name)),
        module_map.checkpoint.size("num_hidden_layers"),
    )
    if layer is not None and depth is not None and layer >= depth:
        return f"more layers than the config's {depth}"
    if canonical(f"{_module(name)}.weight") in expected_tensors.tensors or ".experts." in name:
        return f"a tensor {name.rpartition('.')[2]} here that the config does not call for"
    return "a module that the architecture does not have"


def _missing_problems(
    module_map: ModuleMap, expected_tensors: ExpectedTensors
) -> Iterator[Problem]:
    stored = set(map(canonical, module_map.others))
    by_key = {}
    for fused in module_map.fused_modules:
        by_key[canonical(fused.name)] = fused
        for projection in fused.projections if fused.kind != "experts" else ():
            stored.update(
                canonical(f"{projection.name}.{leaf}") for leaf in (*projection.tensors, "weight")
            )
    if module_map.format.unknown:
        stored |= {f"{_module(name)}.weight" for name in stored if not name.endswith(".bias")}
    lost_parts = set()
    for key, (name, _) in expected_tensors.tensors.items():
        if key in stored or key in expected_tensors.optional or not module_map.is_loaded(name):
            continue
        if (part := auxiliary_part(name)) and part not in module_map.auxiliary_parts:
            lost_parts.add(part)
        else:
            yield _missing(module_map, _module(name), name.rpartition(".")[2])
    for part in sorted(lost_parts):
        message = f"The config describes {part}, and the files hold none of it."
        fix = "Export the whole model, or have users serve it with --language-model-only."
        yield Problem("missing-tensor", message, fix, severity="warn")
    for key, experts in expected_tensors.experts.items():
        fused = by_key.get(key, FusedModule(experts.name, "experts"))
        if not module_map.is_loaded(experts.name):
            continue
        if fused.is_stacked or not fused.projections:
            roles = " ".join(projection.role for projection in fused.projections)
            absent = [role for role in experts.sizes if role.removesuffix("_proj") not in roles]
        else:
            there = {(projection.expert, projection.role) for projection in fused.projections}
            wanted = ((n, role) for n in range(min(experts.count, 2**14)) for role in experts.sizes)
            absent = [f"{n}.{role}" for n, role in wanted if (n, role) not in there]
        for path in absent:
            yield _missing(module_map, f"{fused.name}.{path}", "weight")


def _missing(module_map: ModuleMap, module: str, leaf: str) -> Problem:
    is_quantized = bool(module_map.format.exclusion_key or module_map.format.unknown)
    # vLLM's own check sees a layer's experts as one parameter, and is off for a quantized model.
    is_silent = is_quantized or ".experts." in module
    effect: Effect = "misload" if is_silent else "likely-crash"
    outcome = "loads silently, and leaves it unset" if is_silent else "refuses to load"
    fix = _EXPORT_AGAIN
    if has_input_scale([leaf]):
        fix = "Calibrate again so that every module sees data, or declare dynamic activations."
    # A tower's names are only transformers', and vLLM may have others.
    is_doubtful = auxiliary_part(module) and not _is_gap_in_a_layer(module_map, module, leaf)
    severity: Severity = "warn" if is_doubtful else "fail"
    message = f"Its {leaf} is missing, so vLLM {outcome}."
    return Problem("missing-tensor", message, fix, (module,), severity, effect)


def _is_gap_in_a_layer(module_map: ModuleMap, module: str, leaf: str) -> bool:
    """Whether a tower's layer is stored without a tensor that a layer next to it has."""
    if not (match := INDEXED.match(name := canonical(f"{module}.{leaf}"))):
        return False
    stored, layer, path = module_map.auxiliary_tensors, int(match[2]), name[match.end() :]
    is_beside = any(f"{match[1]}.{other}.{path}" in stored for other in (layer - 1, layer + 1))
    return is_beside and any(other.startswith(match[0]) for other in stored)


def _wrong_shape(module: str, leaf: str, tensor: TensorInfo, shape: tuple[int, ...]) -> Problem:
    return Problem(
        "wrong-tensor",
        f"Its {leaf} has the shape {list(tensor.shape)}, and the config calls for {list(shape)}.",
        "Restore the sizes, bits and group size in the config to what was stored, or export again.",
        (module,),
        severity="warn" if auxiliary_part(module) else "fail",
        # A loader that cuts out its rank's slice takes a tensor that is too large.
        effect="likely-crash",
    )


def _module(tensor: str) -> str:
    return tensor.rpartition(".")[0] or tensor
