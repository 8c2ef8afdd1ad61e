"""An MTP head that was lost or does not fit the config, and a tower that was quantized."""

import json
import os
import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace

from quantcheck._checkpoint.files import Checkpoint
from quantcheck._checkpoint.formats.base import Format, RejectedError
from quantcheck._checkpoint.side_parts import DRAFT, side_part
from quantcheck._errors import QuantcheckError
from quantcheck._files import MB, read_text
from quantcheck._lint.agreement import agreement_problems
from quantcheck._lint.survey import Survey, Unit
from quantcheck._options.flags import EngineFlags
from quantcheck._schema.problems import Problem
from quantcheck._wording import some


def side_part_problems(
    survey: Survey, reference: Checkpoint | None, flags: EngineFlags
) -> Iterator[Problem]:
    loads_mtp_head = _loads_mtp_head(survey.checkpoint, flags)
    if loads_mtp_head and DRAFT in survey.side_parts:
        yield from _mtp_problems(survey)
    parts = Survey(reference, Format(""), None).side_parts if reference else set()
    if DRAFT in parts - survey.side_parts:
        lost = Problem(
            "draft-head-lost",
            "The reference has a draft head for speculative decoding, and QUANT has lost it.",
            "Copy its tensors from the reference, and leave them out of the quantization.",
            severity="fail" if loads_mtp_head else "warn",
        )
        yield from (lost, replace(lost, code="missing-tensor", severity="warn"))
    towers = (it for it in survey.units if it.kind == "tower" and side_part(it.name))
    quantized = [it for it in towers if any(member.is_quantized for member in it.members)]
    for part in sorted({side_part(it.name) or "" for it in quantized}):
        yield _quantized_tower(survey, part, [it for it in quantized if side_part(it.name) == part])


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


def _mtp_problems(survey: Survey) -> Iterator[Problem]:
    """transformers does not load an MTP head, so quantizers copy it and forget to list it."""
    # The model's own survey reports a config that is refused.
    with suppress(RejectedError):
        head = Survey(survey.checkpoint, survey.format, None, of_mtp_head=True)
        for problem in agreement_problems(head):
            message = f"Speculative decoding loads the MTP head. {problem.message}"
            yield replace(problem, message=message)


def _quantized_tower(survey: Survey, part: str, units: list[Unit]) -> Problem:
    """It was meant to stay in 16 bits if an ignore list has words for it that match nothing."""
    names = [name for unit in units for name in unit.listed_names]
    missed = [it for it in _ignored(survey) if side_part(it) == part and not _matches(it, survey)]
    words = dict.fromkeys(next(filter(side_part, name.split("."))) for name in names)
    message = f"{len(names):,} of the projections in {part} are quantized"
    if missed:
        message += f", and the ignore list's {some(missed)} match nothing here."
        patterns = json.dumps([f"re:.*{word}.*" for word in words])
        fix = f"To keep them in 16 bits, quantize again with {patterns} on the ignore list."
        return Problem("tower-quantized", message, fix, (names[0],), "warn")
    message += ". Most recipes leave it in 16 bits, and some of vLLM's classes need that."
    return Problem("tower-quantized", message, "", (names[0],), "info")


def _ignored(survey: Survey) -> list[str]:
    """llm-compressor's config has only what its patterns matched. Its recipe has the patterns."""
    entries = list(survey.format.exclusions)
    for name in ("recipe.yaml", "recipe.before-repair.yaml"):
        with suppress(QuantcheckError):
            recipe = read_text(survey.checkpoint.folder / name, MB)
            entries += re.findall(r"re:[^\s'\",]+", recipe)
    return list(dict.fromkeys(entries))


def _matches(entry: str, survey: Survey) -> bool:
    """By its words alone, so that no pattern from a file is run."""
    choices = [re.findall(r"[A-Za-z_]{3,}", it) for it in entry.removeprefix("re:").split("|")]
    plain = (it.name for unit in survey.units for it in unit.members if not it.is_quantized)
    return any(all(it in name for it in words) for name in plain for words in choices if words)
