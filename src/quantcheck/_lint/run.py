"""Every rule, in order."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field

from quantcheck._checkpoint.files import Checkpoint
from quantcheck._errors import UnmeasurableError, blaming_the_reference
from quantcheck._lint.agreement import agreement_problems
from quantcheck._lint.blueprint import Blueprint, from_shapes
from quantcheck._lint.completeness import completeness_problems
from quantcheck._lint.drift import settings, tokenizer
from quantcheck._lint.formats import read_format, unreadable
from quantcheck._lint.formats.base import Format, RejectedError
from quantcheck._lint.llama_like import llama_like
from quantcheck._lint.precision import precision_problems
from quantcheck._lint.problems import Problem, Target, grouped
from quantcheck._lint.ranks import Splits
from quantcheck._lint.skeleton import ConfigRefusedError, skeleton
from quantcheck._lint.survey import Survey
from quantcheck._schema.report import Parallel

_MOST_LAYERS = 2048


@dataclass(frozen=True, slots=True)
class Request:
    quantized: Checkpoint
    reference: Checkpoint | None
    target: Target
    headers_only: bool = False
    # The engine will go on to compare the two, and judges some drift better.
    is_measured: bool = False


@dataclass(slots=True)
class Linted:
    problems: list[Problem] = field(default_factory=list)
    parallel: list[Parallel] = field(default_factory=list)
    # check name: why it could not run, or does not apply
    skipped: dict[str, str] = field(default_factory=dict)
    not_applicable: dict[str, str] = field(default_factory=dict)
    side_parts: list[str] = field(default_factory=list)
    site_of: Callable[[str], str] = str


def run_lint(request: Request, on_progress: Callable[[float], None]) -> Linted:
    """Raises DamagedFileError for a file that can't be read."""
    linted, target = Linted(), request.target
    survey = _survey(request, _blueprint(request, linted))
    if survey.format.unknown:
        linted.skipped["lint-format"] = survey.format.unknown
    splits = Splits(survey, target)
    problems = [
        *linted.problems,
        *survey.format.problems,
        *agreement_problems(survey),
        *completeness_problems(survey),
        *splits.problems(),
        *precision_problems(request.quantized, request.reference, target),
        *_setting_problems(request, survey, linted),
    ]
    if request.headers_only:
        linted.not_applicable["lint-values"] = "only the headers were read"
    else:
        problems += _value_problems(request, survey, on_progress)
    linted.problems = [problem.under(target) for problem in grouped(problems, survey.forward_order)]
    linted.parallel = [] if survey.format.unknown else splits.table
    linted.site_of, linted.side_parts = survey.site_of, sorted(survey.side_parts)
    return linted


def _blueprint(request: Request, linted: Linted) -> Blueprint | None:
    checkpoint, reference = request.quantized, request.reference
    try:
        if (checkpoint.size("num_hidden_layers") or 0) > _MOST_LAYERS:
            raise ConfigRefusedError(f"no model has more than {_MOST_LAYERS:,} layers")
        trust = request.target.flags.trust_remote_code
        return llama_like(checkpoint) or skeleton(checkpoint, trust_remote_code=trust)
    except UnmeasurableError as error:
        if isinstance(error, ConfigRefusedError):
            message, fix = (
                f"config.json is refused: {error}",
                "Correct that setting in config.json.",
            )
            linted.problems.append(Problem("config-rejected", message, fix, effect="likely-crash"))
        if reference is None or any(
            "scale" in it.rpartition(".")[2] and "weight" in it for it in reference.tensors
        ):
            linted.skipped["lint-tensors"] = (
                f"{error}. An unquantized --reference would stand in for it"
            )
            return None
    shapes = {name: tensor.shape for name, tensor in reference.tensors.items()}
    blueprint = from_shapes(shapes, reference.size("hidden_size"))
    if checkpoint.text_config.get("tie_word_embeddings", True):
        blueprint.optional.add("lm_head.weight")
        if embedding := blueprint.tensors.get("embed_tokens.weight"):
            blueprint.tensors.setdefault("lm_head.weight", ("lm_head.weight", embedding[1]))
    return blueprint


def _survey(request: Request, blueprint: Blueprint | None) -> Survey:
    format = read_format(request.quantized, request.target)
    try:
        return Survey(request.quantized, format, blueprint)
    except RejectedError as error:
        return Survey(request.quantized, unreadable(format.file, error), blueprint)


def _setting_problems(request: Request, survey: Survey, linted: Linted) -> Iterator[Problem]:
    reference, quantized = request.reference, request.quantized
    ours = tokenizer.read_tokenizer(quantized)
    if reference is None:
        linted.not_applicable["lint-reference"] = "there is no reference"
        yield from tokenizer.truncation_problems(ours, None)
        return
    trust = request.target.flags.trust_remote_code
    with blaming_the_reference():
        theirs, generation = (
            tokenizer.read_tokenizer(reference),
            settings.generation_config(reference),
        )
    yield from tokenizer.truncation_problems(ours, theirs)
    yield from settings.context_drift(reference, quantized)
    yield from settings.generation_drift(
        generation, settings.generation_config(quantized), (theirs.stops, ours.stops)
    )
    if not request.is_measured:
        yield from settings.config_drift(reference, quantized, trust_remote_code=trust)
    if "the draft head" in Survey(reference, Format(""), None).side_parts - survey.side_parts:
        message = "The reference has a draft head for speculative decoding, and QUANT has lost it."
        fix = "Copy its tensors from the reference, and leave them out of the quantization."
        yield Problem("missing-tensor", message, fix, severity="warn")
    try:
        yield from tokenizer.tokenizer_drift(
            theirs, ours, is_measured=request.is_measured, trust_remote_code=trust
        )
    except UnmeasurableError as error:
        linted.skipped["lint-reference"] = str(error)


def _value_problems(
    request: Request, survey: Survey, on_progress: Callable[[float], None]
) -> list[Problem]:
    # Here, so that reading headers alone does not wait for NumPy.
    from quantcheck._lint.drift.pairing import Pairing
    from quantcheck._lint.drift.sketches import SketchedPairing
    from quantcheck._lint.drift.tensors import tensor_drift
    from quantcheck._lint.scan import scan
    from quantcheck._lint.streaming import Reader
    from quantcheck._lint.values import value_problems

    problems = list(value_problems(survey, scan(survey, on_progress)))
    if request.reference is None:
        return problems
    with Reader(request.quantized) as ours, Reader(request.reference) as theirs:
        if sketches := request.reference.sketches:
            pairing: Pairing = SketchedPairing(request.reference, ours, sketches)
        else:
            pairing = Pairing(request.reference, ours, theirs)
        kept = [
            it
            for it in problems
            if not (it.evidence.get("dead") and pairing.is_dead_in_reference(it.modules[0]))
        ]
        return [*kept, *tensor_drift(survey, pairing, is_measured=request.is_measured)]
