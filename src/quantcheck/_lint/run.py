"""Every rule, in order."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field

from quantcheck._checkpoint.files import Checkpoint
from quantcheck._errors import UnmeasurableError, blaming_the_reference
from quantcheck._lint.agreement import agreement_problems
from quantcheck._lint.blueprint import Blueprint, from_shapes
from quantcheck._lint.completeness import completeness_problems
from quantcheck._lint.drift import configs, tokenizer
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
class LintJob:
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


def run_lint(job: LintJob, on_progress: Callable[[float], None]) -> Linted:
    """Raises DamagedFileError for a file that can't be read."""
    linted, target = Linted(), job.target
    survey = _survey(job, _blueprint(job, linted))
    if survey.format.unknown:
        linted.skipped["lint-format"] = survey.format.unknown
    splits = Splits(survey, target)
    problems = [
        *linted.problems,
        *survey.format.problems,
        *agreement_problems(survey),
        *completeness_problems(survey),
        *splits.problems(),
        *precision_problems(job.quantized, job.reference, target),
        *_setting_problems(job, survey, linted),
    ]
    if job.headers_only:
        linted.not_applicable["lint-values"] = "only the headers were read"
    else:
        problems += _value_problems(job, survey, on_progress)
    linted.problems = [problem.under(target) for problem in grouped(problems, survey.forward_order)]
    linted.parallel = [] if survey.format.unknown else splits.table
    linted.site_of, linted.side_parts = survey.site_of, sorted(survey.side_parts)
    return linted


def _blueprint(job: LintJob, linted: Linted) -> Blueprint | None:
    checkpoint, reference = job.quantized, job.reference
    try:
        if (checkpoint.size("num_hidden_layers") or 0) > _MOST_LAYERS:
            raise ConfigRefusedError(f"no model has more than {_MOST_LAYERS:,} layers")
        trust = job.target.flags.trust_remote_code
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


def _survey(job: LintJob, blueprint: Blueprint | None) -> Survey:
    format = read_format(job.quantized, job.target)
    try:
        return Survey(job.quantized, format, blueprint)
    except RejectedError as error:
        return Survey(job.quantized, unreadable(format.file, error), blueprint)


def _setting_problems(job: LintJob, survey: Survey, linted: Linted) -> Iterator[Problem]:
    reference, quantized = job.reference, job.quantized
    ours = tokenizer.read_tokenizer(quantized)
    if reference is None:
        linted.not_applicable["lint-reference"] = "there is no reference"
        yield from tokenizer.truncation_problems(ours, None)
        return
    trust = job.target.flags.trust_remote_code
    with blaming_the_reference():
        theirs, generation = (
            tokenizer.read_tokenizer(reference),
            configs.generation_config(reference),
        )
    yield from tokenizer.truncation_problems(ours, theirs)
    yield from configs.context_drift(reference, quantized)
    yield from configs.generation_drift(
        generation, configs.generation_config(quantized), (theirs.stops, ours.stops)
    )
    if not job.is_measured:
        yield from configs.config_drift(reference, quantized, trust_remote_code=trust)
    if "the draft head" in Survey(reference, Format(""), None).side_parts - survey.side_parts:
        message = "The reference has a draft head for speculative decoding, and QUANT has lost it."
        fix = "Copy its tensors from the reference, and leave them out of the quantization."
        yield Problem("missing-tensor", message, fix, severity="warn")
    try:
        yield from tokenizer.tokenizer_drift(
            theirs, ours, is_measured=job.is_measured, trust_remote_code=trust
        )
    except UnmeasurableError as error:
        linted.skipped["lint-reference"] = str(error)


def _value_problems(
    job: LintJob, survey: Survey, on_progress: Callable[[float], None]
) -> list[Problem]:
    # Here, so that reading headers alone does not wait for NumPy.
    from quantcheck._lint.drift.pairing import Pairing
    from quantcheck._lint.drift.sketches import SketchedPairing
    from quantcheck._lint.drift.tensors import tensor_drift
    from quantcheck._lint.scan import scan
    from quantcheck._lint.streaming import Reader
    from quantcheck._lint.values import value_problems

    problems = list(value_problems(survey, scan(survey, on_progress)))
    if job.reference is None:
        return problems
    with Reader(job.quantized) as ours, Reader(job.reference) as theirs:
        if sketches := job.reference.sketches:
            pairing: Pairing = SketchedPairing(job.reference, ours, sketches)
        else:
            pairing = Pairing(job.reference, ours, theirs)
        kept = [
            it
            for it in problems
            if not (it.evidence.get("dead") and pairing.is_dead_in_reference(it.modules[0]))
        ]
        return [*kept, *tensor_drift(survey, pairing, is_measured=job.is_measured)]
