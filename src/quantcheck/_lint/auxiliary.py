"""An MTP head that was lost or does not fit the config, and a tower that was quantized."""

import json
import os
import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace

from quantcheck._checkpoint.auxiliary import MTP_HEAD, auxiliary_part
from quantcheck._checkpoint.files import Checkpoint
from quantcheck._checkpoint.formats.base import Format, RejectedError
from quantcheck._errors import QuantcheckError
from quantcheck._files import MB, read_text
from quantcheck._lint.agreement import agreement_problems
from quantcheck._lint.module_map import FusedModule, ModuleMap
from quantcheck._options.flags import EngineFlags
from quantcheck._schema.problems import Problem
from quantcheck._wording import some


def auxiliary_problems(
    module_map: ModuleMap, reference: Checkpoint | None, flags: EngineFlags
) -> Iterator[Problem]:
    loads_mtp_head = _loads_mtp_head(module_map.checkpoint, flags)
    if loads_mtp_head and MTP_HEAD in module_map.auxiliary_parts:
        yield from _mtp_problems(module_map)
    parts = ModuleMap(reference, Format(""), None).auxiliary_parts if reference else set()
    if MTP_HEAD in parts - module_map.auxiliary_parts:
        lost = Problem(
            "draft-head-lost",
            "The reference has an MTP head for speculative decoding, and QUANT has lost it.",
            "Copy its tensors from the reference, and leave them out of the quantization.",
            severity="fail" if loads_mtp_head else "warn",
        )
        yield from (lost, replace(lost, code="missing-tensor", severity="warn"))
    towers = (
        fused
        for fused in module_map.fused_modules
        if fused.kind == "tower" and auxiliary_part(fused.name)
    )
    quantized = [
        fused
        for fused in towers
        if any(projection.is_quantized for projection in fused.projections)
    ]
    for part in sorted({auxiliary_part(fused.name) or "" for fused in quantized}):
        yield _quantized_tower(
            module_map, part, [fused for fused in quantized if auxiliary_part(fused.name) == part]
        )


def _loads_mtp_head(checkpoint: Checkpoint, flags: EngineFlags) -> bool:
    """Whether the flags have vLLM draft with the checkpoint's own MTP head."""
    config = flags.extra_object("--speculative-config")
    method = config.get("method") or flags.extra_value("--spec-method")
    model = config.get("model") or flags.extra_value("--spec-model")
    if model:
        is_own = model == checkpoint.source or os.path.realpath(str(model)) == os.path.realpath(
            checkpoint.folder
        )
        return is_own and (not method or "mtp" in str(method))
    return "mtp" in str(method)


def _mtp_problems(module_map: ModuleMap) -> Iterator[Problem]:
    """transformers does not load an MTP head, so quantizers copy it and forget to list it."""
    # A config that is refused is reported for the model itself.
    with suppress(RejectedError):
        head = ModuleMap(module_map.checkpoint, module_map.format, None, of_mtp_head=True)
        for problem in agreement_problems(head):
            message = f"Speculative decoding loads the MTP head. {problem.message}"
            yield replace(problem, message=message)


def _quantized_tower(module_map: ModuleMap, part: str, fused_modules: list[FusedModule]) -> Problem:
    """Note a quantized tower, or warn if an ignore-list entry for it matches nothing."""
    names = [name for fused in fused_modules for name in fused.listed_names]
    missed = [
        entry
        for entry in _ignored(module_map)
        if auxiliary_part(entry) == part and not _matches(entry, module_map)
    ]
    words = dict.fromkeys(next(filter(auxiliary_part, name.split("."))) for name in names)
    message = f"{len(names):,} of the projections in {part} are quantized"
    if missed:
        message += f", and the ignore list's {some(missed)} match nothing here."
        patterns = json.dumps([f"re:.*{word}.*" for word in words])
        fix = f"To keep them in 16 bits, quantize again with {patterns} on the ignore list."
        return Problem("tower-quantized", message, fix, (names[0],), "warn")
    message += ". Most recipes leave it in 16 bits, and some of vLLM's classes need that."
    return Problem("tower-quantized", message, "", (names[0],), "info")


def _ignored(module_map: ModuleMap) -> list[str]:
    """The ignore list, and the patterns in llm-compressor's recipe, which its config expands."""
    entries = list(module_map.format.exclusions)
    for name in ("recipe.yaml", "recipe.before-repair.yaml"):
        with suppress(QuantcheckError):
            recipe = read_text(module_map.checkpoint.folder / name, MB)
            entries += re.findall(r"re:[^\s'\",]+", recipe)
    return list(dict.fromkeys(entries))


def _matches(entry: str, module_map: ModuleMap) -> bool:
    """Whether an entry's words occur in a 16-bit module's name. No pattern from a file is run."""
    choices = [
        re.findall(r"[A-Za-z_]{3,}", alternative)
        for alternative in entry.removeprefix("re:").split("|")
    ]
    plain = (
        projection.name
        for fused in module_map.fused_modules
        for projection in fused.projections
        if not projection.is_quantized
    )
    return any(all(word in name for word in words) for name in plain for words in choices if words)
