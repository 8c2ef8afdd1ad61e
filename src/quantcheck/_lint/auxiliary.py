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
    if loads_mtp_head and MTP_HEAD in module_map.side_parts:
        yield from _mtp_problems(module_map)
    parts = ModuleMap(reference, Format(""), None).side_parts if reference else set()
    if MTP_HEAD in parts - module_map.side_parts:
        lost = Problem(
            "draft-head-lost",
            "The reference has a draft head for speculative decoding, and QUANT has lost it.",
            "Copy its tensors from the reference, and leave them out of the quantization.",
            severity="fail" if loads_mtp_head else "warn",
        )
        yield from (lost, replace(lost, code="missing-tensor", severity="warn"))
    towers = (it for it in module_map.units if it.kind == "tower" and auxiliary_part(it.name))
    quantized = [it for it in towers if any(member.is_quantized for member in it.members)]
    for part in sorted({auxiliary_part(it.name) or "" for it in quantized}):
        yield _quantized_tower(
            module_map, part, [it for it in quantized if auxiliary_part(it.name) == part]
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
    # The model's own survey reports a config that is refused.
    with suppress(RejectedError):
        head = ModuleMap(module_map.checkpoint, module_map.format, None, of_mtp_head=True)
        for problem in agreement_problems(head):
            message = f"Speculative decoding loads the MTP head. {problem.message}"
            yield replace(problem, message=message)


def _quantized_tower(module_map: ModuleMap, part: str, units: list[FusedModule]) -> Problem:
    """It was meant to stay in 16 bits if an ignore list has words for it that match nothing."""
    names = [name for unit in units for name in unit.listed_names]
    missed = [
        it
        for it in _ignored(module_map)
        if auxiliary_part(it) == part and not _matches(it, module_map)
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
    """llm-compressor's config has only what its patterns matched. Its recipe has the patterns."""
    entries = list(module_map.format.exclusions)
    for name in ("recipe.yaml", "recipe.before-repair.yaml"):
        with suppress(QuantcheckError):
            recipe = read_text(module_map.checkpoint.folder / name, MB)
            entries += re.findall(r"re:[^\s'\",]+", recipe)
    return list(dict.fromkeys(entries))


def _matches(entry: str, module_map: ModuleMap) -> bool:
    """By its words alone, so that no pattern from a file is run."""
    choices = [re.findall(r"[A-Za-z_]{3,}", it) for it in entry.removeprefix("re:").split("|")]
    plain = (it.name for unit in module_map.units for it in unit.members if not it.is_quantized)
    return any(all(it in name for it in words) for name in plain for words in choices if words)
