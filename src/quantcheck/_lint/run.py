"""Every rule, in order."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace

from quantcheck._checkpoint.files import Checkpoint
from quantcheck._checkpoint.formats import read_format, unreadable
from quantcheck._checkpoint.formats.base import Format, RejectedError
from quantcheck._errors import UnmeasurableError, blaming_the_reference
from quantcheck._lint.agreement import agreement_problems
from quantcheck._lint.blueprint import Blueprint, from_shapes
from quantcheck._lint.completeness import completeness_problems
from quantcheck._lint.drift import configs, tokenizer
from quantcheck._lint.inventory import Inventory, take_inventory
from quantcheck._lint.llama_like import llama_like
from quantcheck._lint.precision import precision_problems
from quantcheck._lint.problems import Target, grouped
from quantcheck._lint.ranks import Splits
from quantcheck._lint.skeleton import ConfigRefusedError, skeleton
from quantcheck._lint.survey import Survey
from quantcheck._schema.measurements import RAN, Checks, not_applicable, skipped
from quantcheck._schema.problems import Problem, Release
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


@dataclass(frozen=True, slots=True)
class Linted:
    problems: list[Problem]
    checks: Checks
    release: Release
    inventory: Inventory
    parallel: list[Parallel]
    side_parts: list[str]


def run_lint(job: LintJob, on_progress: Callable[[float], None]) -> Linted:
    """Raises DamagedFileError for a file that can't be read."""
    checks: Checks = {}
    blueprint, problems = _blueprint(job, checks)
    survey, target = _survey(job, blueprint), job.target
    splits = Splits(survey, target)
    problems += [
        *survey.format.problems,
        *agreement_problems(survey),
        *completeness_problems(survey),
        *splits.problems(),
        *precision_problems(job.quantized, job.reference, target),
        *_setting_problems(job, survey, checks),
    ]
    checks["lint-format"] = skipped(survey.format.unknown) if survey.format.unknown else RAN
    if job.headers_only:
        checks["lint-values"] = not_applicable("only the headers were read")
    else:
        problems += _value_problems(job, survey, on_progress)
        checks["lint-values"] = RAN
    return Linted(
        [_placed(target.meeting(it), survey) for it in grouped(problems, survey.forward_order)],
        checks,
        target.release,
        take_inventory(survey),
        [] if survey.format.unknown else splits.table,
        sorted(survey.side_parts),
    )


def _placed(problem: Problem, survey: Survey) -> Problem:
    sites = tuple(map(survey.site_of, problem.modules))
    return replace(problem, sites=sites, effect=problem.effect or "misload")


def _blueprint(job: LintJob, checks: Checks) -> tuple[Blueprint | None, list[Problem]]:
    checkpoint, reference, problems = job.quantized, job.reference, []
    checks["lint-tensors"] = RAN
    try:
        if (checkpoint.size("num_hidden_layers") or 0) > _MOST_LAYERS:
            raise ConfigRefusedError(f"no model has more than {_MOST_LAYERS:,} layers")
        trust = job.target.flags.trusts_code
        return llama_like(checkpoint) or skeleton(checkpoint, trust_remote_code=trust), []
    except UnmeasurableError as error:
        if isinstance(error, ConfigRefusedError):
            message, fix = (
                f"config.json is refused: {error}",
                "Correct that setting in config.json.",
            )
            problems.append(Problem("config-rejected", message, fix, effect="likely-crash"))
        if reference is None or any(
            "scale" in it.rpartition(".")[2] and "weight" in it for it in reference.tensors
        ):
            checks["lint-tensors"] = skipped(
                f"{error}. An unquantized --reference would stand in for it"
            )
            return None, problems
    shapes = {name: tensor.shape for name, tensor in reference.tensors.items()}
    blueprint = from_shapes(shapes, reference.size("hidden_size"))
    if checkpoint.text_config.get("tie_word_embeddings", True):
        blueprint.optional.add("lm_head.weight")
        if embedding := blueprint.tensors.get("embed_tokens.weight"):
            blueprint.tensors.setdefault("lm_head.weight", ("lm_head.weight", embedding[1]))
    return blueprint, problems


def _survey(job: LintJob, blueprint: Blueprint | None) -> Survey:
    format = read_format(job.quantized, job.target.release, job.target.flags.quantization)
    try:
        return Survey(job.quantized, format, blueprint)
    except RejectedError as error:
        return Survey(job.quantized, unreadable(format.file, error), blueprint)


def _setting_problems(job: LintJob, survey: Survey, checks: Checks) -> Iterator[Problem]:
    reference, quantized = job.reference, job.quantized
    ours = tokenizer.read_tokenizer(quantized)
    if reference is None:
        checks["lint-reference"] = not_applicable("there is no reference")
        yield from tokenizer.truncation_problems(ours, None)
        return
    trust = job.target.flags.trusts_code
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
        checks["lint-reference"] = RAN
    except UnmeasurableError as error:
        checks["lint-reference"] = skipped(str(error))


def _value_problems(
    job: LintJob, survey: Survey, on_progress: Callable[[float], None]
) -> list[Problem]:
    # Here, so that reading headers alone does not wait for NumPy.
    from quantcheck._lint.drift.sketches import paired
    from quantcheck._lint.drift.tensors import tensor_drift
    from quantcheck._lint.scan import scan
    from quantcheck._lint.values import value_problems

    scanned = scan(survey, on_progress)
    if job.reference is None:
        return list(value_problems(survey, scanned, lambda _: False))
    with paired(job.quantized, job.reference) as pairing:
        return [
            *value_problems(survey, scanned, pairing.is_dead_in_reference),
            *tensor_drift(survey, pairing, is_measured=job.is_measured),
        ]
