"""The files beside the weights: whether they load, and mean what the reference's do."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from quantcheck._checkpoint.files import Checkpoint
from quantcheck._errors import DamagedFileError, UnmeasurableError, blaming_the_reference
from quantcheck._lint.drift import configs
from quantcheck._lint.loading import tokenizer
from quantcheck._lint.loading.generation import SAMPLING, generation_config, generation_problems
from quantcheck._lint.loading.tokenizer import COPY
from quantcheck._lint.tokenizers import tokenizer_problems
from quantcheck._options.flags import EngineFlags
from quantcheck._schema.measurements import RAN, Checks, not_applicable, skipped
from quantcheck._schema.problems import Problem


def setting_problems(
    quantized: Checkpoint, reference: Checkpoint | None, flags: EngineFlags, checks: Checks
) -> Iterator[Problem]:
    checks["lint-reference"] = RAN if reference else not_applicable("there is no reference")
    with blaming_the_reference():
        theirs = tokenizer.read_tokenizer(_in_tokenizer_folder(reference)) if reference else None
        generation = _served_generation_config(reference) if reference else {}
    ours, broken = None, generation_problems(_in_generation_folder(quantized))
    yield from broken
    try:
        ours = tokenizer.read_tokenizer(_in_tokenizer_folder(quantized))
        yield from tokenizer_problems(quantized, ours, theirs, flags)
    except DamagedFileError as error:
        yield Problem("damaged-file", str(error), COPY, effect="crash")
    except UnmeasurableError as error:
        checks["lint-reference" if reference else "lint-format"] = skipped(str(error))
    yield from configs.config_drift(reference, quantized, trust_remote_code=flags.trusts_code)
    if reference is None or theirs is None:
        return
    yield from configs.context_drift(reference, quantized)
    if not broken:
        stops = (theirs.stops, ours.stops if ours and ours.is_present else theirs.stops)
        yield from configs.generation_drift(generation, _served_generation_config(quantized), stops)


def _in_tokenizer_folder(checkpoint: Checkpoint) -> Checkpoint:
    return replace(checkpoint, folder=checkpoint.tokenizer_folder)


def _in_generation_folder(checkpoint: Checkpoint) -> Checkpoint:
    return replace(checkpoint, folder=checkpoint.generation_folder)


def _served_generation_config(checkpoint: Checkpoint) -> dict[str, Any]:
    """The generation config under vLLM's flags, which change sampling and not the stop tokens."""
    settings, flags = generation_config(_in_generation_folder(checkpoint)), checkpoint.flags
    if flags.extra_value("--generation-config") == "vllm":
        settings = {key: value for key, value in settings.items() if key not in SAMPLING}
    overrides = flags.extra_object("--override-generation-config")
    return settings | {key: value for key, value in overrides.items() if key in SAMPLING}
