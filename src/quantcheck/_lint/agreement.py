"""Whether the config and the stored tensors agree on what is quantized."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterator

from quantcheck._checkpoint.auxiliary import AUDIO, MTP_HEAD, VISION, auxiliary_part
from quantcheck._checkpoint.formats.compressed import CompressedTensors
from quantcheck._checkpoint.formats.layouts import stored_codes
from quantcheck._checkpoint.fusion import ALWAYS_CONFIGURED
from quantcheck._lint.module_map import CheckpointProjection, FusedModule, ModuleMap
from quantcheck._schema.problems import Effect, Problem
from quantcheck._schema.report import Severity
from quantcheck._wording import some

# The model classes that build their router under the quantization config.
_QUANTIZED_ROUTERS = ("qwen3_moe", "qwen3_vl_moe_text", "qwen3_omni_moe_text")
# The model types whose class in vLLM builds the vision tower under the quantization config.
_CONFIGURED_TOWERS = (
    *("aria", "blip-2", "cohere2_vision", "dots_ocr", "ernie4_5_moe_vl", "exaone4_5", "gemma3"),
    *("glm4v", "glm4v_moe", "glm_ocr", "idefics3", "interns1", "internvl", "internvl_chat"),
    *("lfm2_vl", "llava", "llava_next", "llava_next_video", "llava_onevision", "minicpmv"),
    *("mistral3", "paligemma", "qwen2_5_omni", "qwen2_5_vl", "qwen2_vl", "qwen3_5", "qwen3_5_moe"),
    *("qwen3_omni_moe", "qwen3_vl", "qwen3_vl_moe", "smolvlm"),
)
# ...and those that do so with the audio tower.
_CONFIGURED_AUDIO = ("glmasr", "granite_speech")
# The attention and MLP of a tower's layer.
_TOWER_BLOCK = re.compile(r"\.(layers|blocks)\.\d+\.(\w*(attn|attention)|mlp|feed_forward)\.")


def is_mixed(fused: FusedModule) -> bool:
    """Whether a fused module's projections are stored, or declared, in different ways."""
    stored = {_storage(projection) for projection in fused.projections} - {None}
    return (
        len(stored) > 1 or len({projection.choice.layout for projection in fused.projections}) > 1
    )


def agreement_problems(module_map: ModuleMap, *, builds_towers: bool = True) -> Iterator[Problem]:
    """Modules that are stored otherwise than vLLM will build them from the config."""
    unlisted: dict[tuple[str, bool], list[FusedModule]] = defaultdict(list)
    mixed: list[FusedModule] = []
    for fused in module_map.fused_modules:
        first = fused.projections[0]
        is_declared = not first.choice.layout.is_plain
        if is_mixed(fused):
            if fused.kind == "experts":
                yield _mixed_experts(fused)
            else:
                mixed.append(fused)
        elif module_map.format.unknown or not any(map(_storage, fused.projections)):
            continue
        elif fused.kind == "router" and first.is_quantized:
            yield _quantized_router(module_map, fused)
        elif first.is_quantized and not is_declared:
            yield _undeclared(module_map, fused)
        elif is_declared and not first.is_quantized and first.choice.layout.scale in first.tensors:
            yield _uncompressed(fused)
        elif (
            is_declared
            and not first.is_quantized
            and (doubt := _may_stay_unquantized(module_map, fused)) is not None
        ):
            is_left_out = fused.kind == "tower" and not builds_towers
            unlisted[first.choice.layout.codes, doubt or is_left_out].append(fused)
    for (_, is_doubtful), fused_modules in unlisted.items():
        yield _unlisted(module_map, fused_modules, is_doubtful)
    if mixed:
        yield _mixed_shards(module_map, mixed)


def _storage(projection: CheckpointProjection) -> str | None:
    """A projection's storage type, such as "int4", or None if its weights are missing."""
    codes = stored_codes(projection.tensors)
    if codes is None:
        return None
    if not projection.is_quantized:
        return "16-bit"
    dtype = codes[1].dtype
    if dtype != "I32":
        return {"U8": "fp4", "I8": "int8"}.get(dtype, "fp8")
    if projection.sizes is None or len(codes[1].shape) != 2:
        return "packed integers"
    return f"int{round(codes[1].bytes * 8 / max(1, projection.sizes[0] * projection.sizes[1]))}"


def _mixed_shards(module_map: ModuleMap, fused_modules: list[FusedModule]) -> Problem:
    fused = fused_modules[0]
    ways = [_storage(projection) or "missing" for projection in fused.projections]
    verb = "stored"
    if len(set(ways) - {"missing"}) == 1:
        ways, verb = [str(projection.choice.layout) for projection in fused.projections], "declared"
    parts = ", ".join(
        f"{projection.role} as {way}"
        for projection, way in zip(fused.projections, ways, strict=True)
    )
    message = (
        f"vLLM fuses these into {fused.role}, so they must share one scheme. They are {verb} "
        f"differently: {parts}."
    )
    fix = "Quantize every shard of a fused module with the same scheme"
    if module_map.format.exclusion_key:
        advice = module_map.exclusion_advice(fused_modules)
        fix += f", or leave them all in 16 bits and add them {advice}"
    modules = tuple(projection.name for fused in fused_modules for projection in _minority(fused))
    evidence = {"fused": [fused.name for fused in fused_modules]}
    return Problem("fused-mismatch", message, fix, modules, effect="crash", evidence=evidence)


def _minority(fused: FusedModule) -> list[CheckpointProjection]:
    """The projections that differ from the majority, or all of them if there is none."""
    ways = [(_storage(projection), projection.choice.layout) for projection in fused.projections]
    usual, count = Counter(ways).most_common(1)[0]
    odd = [
        projection for projection, way in zip(fused.projections, ways, strict=True) if way != usual
    ]
    return odd if count > len(odd) > 0 else fused.projections


def _mixed_experts(fused: FusedModule) -> Problem:
    plain = [projection for projection in fused.projections if not projection.is_quantized]
    if 0 < len(plain) < len(fused.projections):
        odd, how = plain, "stayed in 16 bits among quantized ones"
    else:
        odd, how = _minority(fused), "have another scheme than the rest"
    experts = sorted({projection.expert for projection in odd if projection.expert is not None})
    if len(odd) > len(experts) > 0:
        which = f"Experts {some(experts)}"
    else:
        roles = dict.fromkeys(projection.role for projection in odd)
        which = f"The experts' {some(roles)} ({some(experts)})"
    return Problem(
        "mixed-experts",
        f"{which} {how}, and vLLM loads all of a layer's experts with one scheme.",
        "Calibrate again so that every expert is reached (more and more varied samples, or the "
        "quantizer's option to calibrate all experts), and give them all one scheme.",
        tuple(dict.fromkeys(projection.name.rpartition(".")[0] for projection in odd)),
        effect="crash",
    )


def _quantized_router(module_map: ModuleMap, fused: FusedModule) -> Problem:
    takes_it = module_map.checkpoint.text_config.get("model_type") in _QUANTIZED_ROUTERS
    if takes_it and fused.projections[0].choice.layout.is_plain:
        return _undeclared(module_map, fused)
    return Problem(
        "quantized-router",
        "The router is quantized. Small errors there send tokens to other experts, and most of "
        "vLLM's model classes can't load a quantized one.",
        f"Quantize again with {fused.role} left out.",
        (fused.name,),
        severity="warn" if takes_it else "fail",
        effect="likely-crash",
    )


def _undeclared(module_map: ModuleMap, fused: FusedModule) -> Problem:
    """The problem of a module that is stored quantized, and that the config leaves in 16 bits."""
    format, entry = module_map.format, fused.projections[0].choice.entry
    if advice := fused.projections[0].choice.advice:
        why, fix = advice
    elif entry is not None:
        why = f'the entry "{entry}" in "{format.exclusion_key}" matches {fused.role}'
        fix = f'Remove or narrow "{entry}" in {format.file}.'
        if entry in fused.listed_names:
            why = f'"{format.exclusion_key}" lists it'
            fix = f'Remove it from "{format.exclusion_key}" in {format.file}.'
    elif format.exclusion_key:
        why = f"{format.file} does not list it among what is quantized"
        fix = f"Name it in the quantization config's targets or module list, in {format.file}."
        if fused.kind in ("head", "embedding"):
            fix = f"Quantize again with {fused.name} left out."
    else:
        why = "config.json has no quantization_config"
        fix = 'Restore "quantization_config" in config.json.'
    message = f"It is stored quantized, and vLLM will build it unquantized, because {why}."
    # Without a scale to stumble on, an FP8 weight is cast in silence.
    has_extras = any(
        set(projection.tensors) - {"weight", "bias"} for projection in fused.projections
    )
    effect: Effect = "crash" if has_extras and _is_always_configured(fused) else "likely-crash"
    modules = tuple(fused.listed_names)
    return Problem(
        "scheme-mismatch", message, fix, modules, effect=effect if has_extras else "misload"
    )


def _uncompressed(fused: FusedModule) -> Problem:
    layout = fused.projections[0].choice.layout
    message = f"It has scales for {layout}, but its weights were saved in 16 bits, uncompressed."
    fix = "Save it compressed: model.save_pretrained(folder, save_compressed=True)."
    effect: Effect = "misload" if layout.codes == "weight" else "crash"
    return Problem("scheme-mismatch", message, fix, tuple(fused.listed_names), effect=effect)


def _is_always_configured(fused: FusedModule) -> bool:
    """Whether every model class in vLLM builds this module under the quantization config."""
    return fused.kind == "experts" or (fused.kind == "linear" and fused.role in ALWAYS_CONFIGURED)


def _may_stay_unquantized(module_map: ModuleMap, fused: FusedModule) -> bool | None:
    """Whether vLLM may build a module in 16 bits despite the config. None if it usually does."""
    if _is_always_configured(fused) or fused.kind in ("head", "embedding"):
        return False
    if fused.kind == "linear" and fused.role.startswith(("c_", "query_key_value", "dense")):
        return False
    if _is_in_configured_tower(module_map, fused) or _is_configured_mtp_input(module_map, fused):
        return False
    # This format's exporter lists all that it left alone, so a gap means the list has gone astray.
    is_tower_block = fused.kind == "tower" and any(part.isdigit() for part in fused.name.split("."))
    return True if is_tower_block and isinstance(module_map.format, CompressedTensors) else None


def _is_in_configured_tower(module_map: ModuleMap, fused: FusedModule) -> bool:
    families = {VISION: _CONFIGURED_TOWERS, AUDIO: _CONFIGURED_AUDIO}.get(
        auxiliary_part(fused.name) or ""
    )
    is_configured = module_map.checkpoint.config.get("model_type") in (families or ())
    return is_configured and bool(_TOWER_BLOCK.search(fused.name))


def _is_configured_mtp_input(module_map: ModuleMap, fused: FusedModule) -> bool:
    """`mtp.fc` is built under the config, but for ModelOpt's NVFP4. `eh_proj` never is."""
    is_exempt = (
        "modelopt" in module_map.format.methods
        and fused.projections[0].choice.layout.packing == "fp4"
    )
    return module_map.part_of(fused.name) == MTP_HEAD and fused.role == "fc" and not is_exempt


def _unlisted(
    module_map: ModuleMap, fused_modules: list[FusedModule], is_doubtful: bool
) -> Problem:
    """The problem of modules that are stored in 16 bits, and that the ignore list misses."""
    layout = fused_modules[0].projections[0].choice.layout
    modules = tuple(name for fused in fused_modules for name in fused.listed_names)
    # A weight of the right name and shape is cast to the narrow type, and its scale is never set.
    is_silent = layout.codes == "weight" and layout.packing != "fp4"
    outcome = "casts it without a scale, in silence" if is_silent else "has no place for it"
    message = (
        f"It is stored in 16 bits, but {module_map.format.file} declares {layout}: vLLM {outcome}."
    )
    stored = {name for fused in module_map.fused_modules for name in fused.listed_names}
    roles = {name.rpartition(".")[2] for name in modules}
    unmatched = (
        entry for entry in module_map.format.exclusions if entry not in stored and "*" not in entry
    )
    if near := next((entry for entry in unmatched if entry.rpartition(".")[2] in roles), None):
        message += f' The entry "{near}" matches nothing.'
    is_certain = not is_doubtful and all(fused.kind != "tower" for fused in fused_modules)
    effect: Effect = "misload" if is_silent else "crash" if is_certain else "likely-crash"
    fix = f"Add {module_map.exclusion_advice(fused_modules)}"
    severity: Severity = "warn" if is_doubtful else "fail"
    return Problem("scheme-mismatch", message, fix, modules, severity, effect)
