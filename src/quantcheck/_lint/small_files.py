"""The files beside the weights: whether they load, and mean what the reference's do."""

from collections.abc import Iterator
from dataclasses import replace

from quantcheck._checkpoint.files import Checkpoint
from quantcheck._checkpoint.locate import locate
from quantcheck._errors import DamagedFileError, UnmeasurableError, blaming_the_reference
from quantcheck._lint.drift import configs
from quantcheck._lint.drift.tokenizer import tokenizer_drift
from quantcheck._lint.loading import tokenizer
from quantcheck._lint.loading.generation import generation_config, generation_problems
from quantcheck._lint.loading.tokenizer import COPY, TokenizerFiles
from quantcheck._options.flags import EngineFlags
from quantcheck._schema.measurements import RAN, Checks, not_applicable, skipped
from quantcheck._schema.problems import Problem


def setting_problems(
    quantized: Checkpoint, reference: Checkpoint | None, flags: EngineFlags, checks: Checks
) -> Iterator[Problem]:
    checks["lint-reference"] = RAN if reference else not_applicable("there is no reference")
    with blaming_the_reference():
        theirs = tokenizer.read_tokenizer(reference) if reference else None
        generation = generation_config(reference) if reference else {}
    ours, broken = None, generation_problems(quantized)
    yield from broken
    try:
        ours = tokenizer.read_tokenizer(_tokenizers_home(quantized, flags))
        yield from _tokenizer_problems(ours, theirs, flags.trusts_code)
    except DamagedFileError as error:
        yield Problem("damaged-file", str(error), COPY, effect="crash")
    except UnmeasurableError as error:
        checks["lint-reference" if reference else "lint-format"] = skipped(str(error))
    if reference is None or theirs is None:
        return
    yield from configs.context_drift(reference, quantized)
    if not broken:
        stops = (theirs.stops, ours.stops if ours and ours.is_present else theirs.stops)
        yield from configs.generation_drift(generation, generation_config(quantized), stops)
    yield from configs.config_drift(reference, quantized, trust_remote_code=flags.trusts_code)


def _tokenizers_home(checkpoint: Checkpoint, flags: EngineFlags) -> Checkpoint:
    if (source := flags.extra_value("--tokenizer")) is None:
        return checkpoint
    folder = locate(source, with_code=flags.trusts_code, with_weights=False).folder
    return replace(checkpoint, source=source, folder=folder)


def _tokenizer_problems(
    ours: TokenizerFiles, theirs: TokenizerFiles | None, trust_remote_code: bool
) -> Iterator[Problem]:
    if not ours.is_present:
        code = "prompt-drift" if theirs and theirs.is_present else "damaged-file"
        yield Problem(code, "QUANT has no tokenizer files.", COPY, effect="crash")
        return
    yield from tokenizer.truncation_problems(ours, theirs)
    tokenizer.require_loadable(ours, trust_remote_code)
    if theirs:
        yield from tokenizer_drift(theirs, ours, trust_remote_code=trust_remote_code)
