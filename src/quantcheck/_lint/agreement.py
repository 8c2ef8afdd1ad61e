"""Whether the config and the stored tensors agree on what is quantized."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterator

from quantcheck._checkpoint.auxiliary import AUDIO, MTP_HEAD, VISION, auxiliary_part
from quantcheck._checkpoint.formats.compressed import CompressedTensors
from quantcheck._checkpoint.formats.layouts import stored_codes
from quantcheck._checkpoint.fusion import ALWAYS_CONFIGURED
from quantcheck._lint.module_map import FusedModule, Member, ModuleMap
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


def is_mixed(unit: FusedModule) -> bool:
    """Its members are not all stored, or not all declared, in one way."""
    stored = {_storage(member) for member in unit.members} - {None}
    return len(stored) > 1 or len({it.choice.layout for it in unit.members}) > 1


def agreement_problems(module_map: ModuleMap, *, builds_towers: bool = True) -> Iterator[Problem]:
    unlisted: dict[tuple[str, bool], list[FusedModule]] = defaultdict(list)
    mixed: list[FusedModule] = []
    for unit in module_map.units:
        first = unit.members[0]
        is_declared = not first.choice.layout.is_plain
        if is_mixed(unit):
            if unit.kind == "experts":
                yield _mixed_experts(unit)
            else:
                mixed.append(unit)
        elif module_map.format.unknown or not any(map(_storage, unit.members)):
            continue
        elif unit.kind == "router" and first.is_quantized:
            yield _quantized_router(module_map, unit)
        elif first.is_quantized and not is_declared:
            yield _undeclared(module_map, unit)
        elif is_declared and not first.is_quantized and first.choice.layout.scale in first.tensors:
            yield _uncompressed(unit)
        elif (
            is_declared
            and not first.is_quantized
            and (doubt := _doubt(module_map, unit)) is not None
        ):
            is_left_out = unit.kind == "tower" and not builds_towers
            unlisted[first.choice.layout.codes, doubt or is_left_out].append(unit)
    for (_, is_doubtful), units in unlisted.items():
        yield _unlisted(module_map, units, is_doubtful)
    if mixed:
        yield _mixed_shards(module_map, mixed)


def _storage(member: Member) -> str | None:
    """Its type and its bits for each weight, or None if its weights are missing."""
    codes = stored_codes(member.tensors)
    if codes is None:
        return None
    if not member.is_quantized:
        return "16-bit"
    dtype = codes[1].dtype
    if dtype != "I32":
        return {"U8": "fp4", "I8": "int8"}.get(dtype, "fp8")
    if member.sizes is None or len(codes[1].shape) != 2:
        return "packed integers"
    return f"int{round(codes[1].bytes * 8 / max(1, member.sizes[0] * member.sizes[1]))}"


def _mixed_shards(module_map: ModuleMap, units: list[FusedModule]) -> Problem:
    unit = units[0]
    ways = [_storage(member) or "missing" for member in unit.members]
    verb = "stored"
    if len(set(ways) - {"missing"}) == 1:
        ways, verb = [str(member.choice.layout) for member in unit.members], "declared"
    parts = ", ".join(f"{it.role} as {way}" for it, way in zip(unit.members, ways, strict=True))
    message = (
        f"vLLM fuses these into {unit.role}, so they must share one scheme. They are {verb} "
        f"differently: {parts}."
    )
    fix = "Quantize every shard of a fused module with the same scheme"
    if module_map.format.exclusion_key:
        fix += f", or leave them all in 16 bits and add them {module_map.exclusion_advice(units)}"
    modules = tuple(it.name for unit in units for it in _odd_ones(unit))
    fused = {"fused": [unit.name for unit in units]}
    return Problem("fused-mismatch", message, fix, modules, effect="crash", evidence=fused)


def _odd_ones(unit: FusedModule) -> list[Member]:
    """The members that differ from most, or all of them if that is not clear."""
    ways = [(_storage(member), member.choice.layout) for member in unit.members]
    usual, count = Counter(ways).most_common(1)[0]
    odd = [member for member, way in zip(unit.members, ways, strict=True) if way != usual]
    return odd if count > len(odd) > 0 else unit.members


def _mixed_experts(unit: FusedModule) -> Problem:
    plain = [it for it in unit.members if not it.is_quantized]
    if 0 < len(plain) < len(unit.members):
        odd, how = plain, "stayed in 16 bits among quantized ones"
    else:
        odd, how = _odd_ones(unit), "have another scheme than the rest"
    experts = sorted({it.expert for it in odd if it.expert is not None})
    which = f"Experts {some(experts)}" if len(odd) > len(experts) > 0 else None
    which = which or f"The experts' {some(dict.fromkeys(it.role for it in odd))} ({some(experts)})"
    return Problem(
        "mixed-experts",
        f"{which} {how}, and vLLM loads all of a layer's experts with one scheme.",
        "Calibrate again so that every expert is reached (more and more varied samples, or the "
        "quantizer's option to calibrate all experts), and give them all one scheme.",
        tuple(dict.fromkeys(it.name.rpartition(".")[0] for it in odd)),
        effect="crash",
    )


def _quantized_router(module_map: ModuleMap, unit: FusedModule) -> Problem:
    takes_it = module_map.checkpoint.text_config.get("model_type") in _QUANTIZED_ROUTERS
    if takes_it and unit.members[0].choice.layout.is_plain:
        return _undeclared(module_map, unit)
    return Problem(
        "quantized-router",
        "The router is quantized. Small errors there send tokens to other experts, and most of "
        "vLLM's model classes can't load a quantized one.",
        f"Quantize again with {unit.role} left out.",
        (unit.name,),
        severity="warn" if takes_it else "fail",
        effect="likely-crash",
    )


def _undeclared(module_map: ModuleMap, unit: FusedModule) -> Problem:
    format, entry = module_map.format, unit.members[0].choice.entry
    if advice := unit.members[0].choice.advice:
        why, fix = advice
    elif entry is not None:
        why = f'the entry "{entry}" in "{format.exclusion_key}" matches {unit.role}'
        fix = f'Remove or narrow "{entry}" in {format.file}.'
        if entry in unit.listed_names:
            why = f'"{format.exclusion_key}" lists it'
            fix = f'Remove it from "{format.exclusion_key}" in {format.file}.'
    elif format.exclusion_key:
        why = f"{format.file} does not list it among what is quantized"
        fix = f"Name it in the quantization config's targets or module list, in {format.file}."
        if unit.kind in ("head", "embedding"):
            fix = f"Quantize again with {unit.name} left out."
    else:
        why = "config.json has no quantization_config"
        fix = 'Restore "quantization_config" in config.json.'
    message = f"It is stored quantized, and vLLM will build it unquantized, because {why}."
    # Without a scale to stumble on, an FP8 weight is cast in silence.
    has_extras = any(set(it.tensors) - {"weight", "bias"} for it in unit.members)
    effect: Effect = "crash" if has_extras and _is_sure(unit) else "likely-crash"
    modules = tuple(unit.listed_names)
    return Problem(
        "scheme-mismatch", message, fix, modules, effect=effect if has_extras else "misload"
    )


def _uncompressed(unit: FusedModule) -> Problem:
    layout = unit.members[0].choice.layout
    message = f"It has scales for {layout}, but its weights were saved in 16 bits, uncompressed."
    fix = "Save it compressed: model.save_pretrained(folder, save_compressed=True)."
    effect: Effect = "misload" if layout.codes == "weight" else "crash"
    return Problem("scheme-mismatch", message, fix, tuple(unit.listed_names), effect=effect)


def _is_sure(unit: FusedModule) -> bool:
    return unit.kind == "experts" or (unit.kind == "linear" and unit.role in ALWAYS_CONFIGURED)


def _doubt(module_map: ModuleMap, unit: FusedModule) -> bool | None:
    """Whether vLLM may build it in 16 bits whatever the config says. None if that is usual."""
    if _is_sure(unit) or unit.kind in ("head", "embedding"):
        return False
    if unit.kind == "linear" and unit.role.startswith(("c_", "query_key_value", "dense")):
        return False
    if _is_in_configured_tower(module_map, unit) or _is_configured_mtp_input(module_map, unit):
        return False
    # This format's exporter lists all that it left alone, so a gap means the list has gone astray.
    is_tower_block = unit.kind == "tower" and any(part.isdigit() for part in unit.name.split("."))
    return True if is_tower_block and isinstance(module_map.format, CompressedTensors) else None


def _is_in_configured_tower(module_map: ModuleMap, unit: FusedModule) -> bool:
    families = {VISION: _CONFIGURED_TOWERS, AUDIO: _CONFIGURED_AUDIO}.get(
        auxiliary_part(unit.name) or ""
    )
    is_configured = module_map.checkpoint.config.get("model_type") in (families or ())
    return is_configured and bool(_TOWER_BLOCK.search(unit.name))


def _is_configured_mtp_input(module_map: ModuleMap, unit: FusedModule) -> bool:
    """`mtp.fc` is built under the config, but for ModelOpt's NVFP4. `eh_proj` never is."""
    is_exempt = (
        "modelopt" in module_map.format.methods and unit.members[0].choice.layout.packing == "fp4"
    )
    return module_map.part_of(unit.name) == MTP_HEAD and unit.role == "fc" and not is_exempt


def _unlisted(module_map: ModuleMap, units: list[FusedModule], is_doubtful: bool) -> Problem:
    layout = units[0].members[0].choice.layout
    modules = tuple(name for unit in units for name in unit.listed_names)
    # A weight of the right name and shape is cast to the narrow type, and its scale is never set.
    is_silent = layout.codes == "weight" and layout.packing != "fp4"
    outcome = "casts it without a scale, in silence" if is_silent else "has no place for it"
    message = (
        f"It is stored in 16 bits, but {module_map.format.file} declares {layout}: vLLM {outcome}."
    )
    stored = {name for unit in module_map.units for name in unit.listed_names}
    roles = {name.rpartition(".")[2] for name in modules}
    strays = (it for it in module_map.format.exclusions if it not in stored and "*" not in it)
    if near := next((it for it in strays if it.rpartition(".")[2] in roles), None):
        message += f' The entry "{near}" matches nothing.'
    is_certain = not is_doubtful and all(unit.kind != "tower" for unit in units)
    effect: Effect = "misload" if is_silent else "crash" if is_certain else "likely-crash"
    fix = f"Add {module_map.exclusion_advice(units)}"
    severity: Severity = "warn" if is_doubtful else "fail"
    return Problem("scheme-mismatch", message, fix, modules, severity, effect)
