"""Every rule, in order."""

from collections.abc import Callable
from dataclasses import dataclass, replace

from quantcheck._checkpoint.files import Checkpoint
from quantcheck._checkpoint.formats import read_format, unreadable
from quantcheck._checkpoint.formats.base import RejectedError
from quantcheck._checkpoint.hashes import Hashes
from quantcheck._checkpoint.served import as_served
from quantcheck._errors import UnmeasurableError
from quantcheck._lint.agreement import agreement_problems
from quantcheck._lint.blueprint import Blueprint, from_shapes
from quantcheck._lint.completeness import completeness_problems
from quantcheck._lint.drift.configs import unjudged_overrides
from quantcheck._lint.flags import blaming, flag_problems, other_weights
from quantcheck._lint.idle_config import idle_config_problems
from quantcheck._lint.inventory import Inventory, take_inventory
from quantcheck._lint.llama_like import llama_like
from quantcheck._lint.loading.classes import class_problems
from quantcheck._lint.loading.ordinary import is_ordinary_config
from quantcheck._lint.online import online_problems
from quantcheck._lint.precision import precision_problems
from quantcheck._lint.problems import Target, grouped
from quantcheck._lint.processor import processor_problems
from quantcheck._lint.ranks import Splits
from quantcheck._lint.side_parts import side_part_problems
from quantcheck._lint.skeleton import ConfigRefusedError, skeleton
from quantcheck._lint.small_files import setting_problems
from quantcheck._lint.survey import Survey
from quantcheck._options import roles
from quantcheck._options.flags import EngineFlags
from quantcheck._schema.measurements import RAN, Checks, not_applicable, skipped
from quantcheck._schema.problems import NEWEST, Problem, Release
from quantcheck._schema.report import Parallel

_MOST_LAYERS = 2048
# Each group of flags takes the place of some of a checkpoint's files.
_REPLACING_FILES = (roles.CONFIG, roles.GENERATION, roles.TOKENIZER)


@dataclass(frozen=True, slots=True)
class LintJob:
    quantized: Checkpoint
    reference: Checkpoint | None
    target: Target
    # No engine will run after it.
    is_alone: bool = False
    # It learns the weight files' hashes while their values are read.
    hashes: Hashes | None = None


@dataclass(frozen=True, slots=True)
class Linted:
    problems: list[Problem]
    checks: Checks
    release: Release
    inventory: Inventory
    parallel: list[Parallel]
    side_parts: list[str]
    # Why a server would load other files than these, if it would.
    other_weights: str | None = None
    # The reference's, if that is quantized too.
    reference: Inventory | None = None


class Lint:
    """Making one reads the headers and settings, which alone can show a certain crash.

    That and `whole` raise DamagedFileError for a file that can't be read.
    """

    def __init__(self, job: LintJob) -> None:
        checks: Checks = {}
        as_stored = job
        self.job = job = replace(job, quantized=as_served(job.quantized, job.target.flags))
        blueprint, problems = _blueprint(job, checks)
        survey, target = _survey(job.quantized, blueprint, job.target), job.target
        splits, inventory = Splits(survey, target), take_inventory(survey, target.flags)
        problems += [
            *flag_problems(target, is_alone=job.is_alone),
            *class_problems(job.quantized, target),
            *survey.format.problems,
            *online_problems(survey, target.flags),
            *agreement_problems(
                survey, builds_towers=not target.flags.is_on("--language-model-only")
            ),
            *idle_config_problems(survey, inventory),
            *completeness_problems(survey),
            *splits.problems(),
            *precision_problems(job.quantized, job.reference, target),
            *setting_problems(job.quantized, job.reference, target.flags, checks),
            *side_part_problems(survey, job.reference, target.flags),
            *processor_problems(survey, job.reference, target.flags, checks),
        ]
        if job.is_alone:
            problems += unjudged_overrides(job.reference or as_stored.quantized, job.quantized)
        checks.setdefault(
            "lint-format", skipped(survey.format.unknown) if survey.format.unknown else RAN
        )
        problems = _with_flags_blamed(problems, as_stored)
        self._survey, self.problems = survey, problems
        self.of_headers = Linted(
            self._placed(problems),
            checks | {"lint-values": not_applicable("only the headers were read")},
            target.release,
            inventory,
            [] if survey.format.unknown else splits.table,
            sorted(survey.side_parts),
            other_weights(job.quantized, target.flags),
            _quantized_reference(job, blueprint),
        )

    def whole(self, on_progress: Callable[[float], None]) -> Linted:
        found = _value_problems(self.job, self._survey, on_progress)
        return replace(
            self.of_headers,
            problems=self._placed([*self.problems, *found]),
            checks=self.of_headers.checks | {"lint-values": RAN},
        )

    def _placed(self, problems: list[Problem]) -> list[Problem]:
        survey = self._survey
        met = map(self.job.target.meeting, grouped(problems, survey.forward_order))
        return [
            replace(it, sites=tuple(map(survey.site_of, it.modules)), effect=it.effect or "misload")
            for it in met
        ]


def survey_of(checkpoint: Checkpoint, reference: Checkpoint | None, *, trusts_code: bool) -> Survey:
    flags = EngineFlags(trust_remote_code=trusts_code)
    job = LintJob(checkpoint, reference, Target(NEWEST, False, flags))
    return _survey(checkpoint, _blueprint(job, {})[0], job.target)


def _with_flags_blamed(problems: list[Problem], job: LintJob) -> list[Problem]:
    """Lint again without the flags that replace files. What is gone then is those flags' fault."""

    def is_open(problem: Problem) -> bool:
        return problem.severity != "info" and "flag" not in problem.evidence

    flags = job.target.flags
    for names in _REPLACING_FILES:
        if flags.only(names).names and any(map(is_open, problems)):
            unflagged = Lint(replace(job, target=replace(job.target, flags=flags.without(names))))
            own = {(problem.code, problem.modules) for problem in unflagged.problems}
            problems = [
                blaming(problem, flags.only(names))
                if is_open(problem) and (problem.code, problem.modules) not in own
                else problem
                for problem in problems
            ]
    return problems


def _quantized_reference(job: LintJob, blueprint: Blueprint | None) -> Inventory | None:
    if job.reference is None or not read_format(job.reference).exclusion_key:
        return None
    unflagged = replace(job.target, flags=EngineFlags())
    return take_inventory(_survey(job.reference, blueprint, unflagged))


def _blueprint(job: LintJob, checks: Checks) -> tuple[Blueprint | None, list[Problem]]:
    checkpoint, reference, problems = job.quantized, job.reference, []
    checks["lint-tensors"] = RAN
    try:
        if (checkpoint.size("num_hidden_layers") or 0) > _MOST_LAYERS:
            raise ConfigRefusedError(f"no model has more than {_MOST_LAYERS:,} layers")
        trust = job.target.flags.trusts_code
        known = llama_like(checkpoint) if is_ordinary_config(checkpoint.config) else None
        if known:
            return known, []
        built = skeleton(checkpoint, trust_remote_code=trust)
        return llama_like(checkpoint) or built, []
    except UnmeasurableError as error:
        if isinstance(error, ConfigRefusedError):
            message = f"config.json is refused: {error}"
            fix = "Correct that setting in config.json."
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


def _survey(checkpoint: Checkpoint, blueprint: Blueprint | None, target: Target) -> Survey:
    format = read_format(checkpoint, target.release, target.flags.quantization)
    try:
        return Survey(checkpoint, format, blueprint)
    except RejectedError as error:
        return Survey(checkpoint, unreadable(format, str(error)), blueprint)


def _value_problems(
    job: LintJob, survey: Survey, on_progress: Callable[[float], None]
) -> list[Problem]:
    # Here, so that reading headers alone does not wait for NumPy.
    from quantcheck._lint.bookkeeping import bookkeeping_problems
    from quantcheck._lint.drift.sketches import paired
    from quantcheck._lint.drift.tensors import tensor_drift
    from quantcheck._lint.heads import dead_heads
    from quantcheck._lint.scan import scan
    from quantcheck._lint.values import value_problems

    scanned = scan(survey, job.hashes, on_progress)
    glanced = [*dead_heads(survey), *bookkeeping_problems(survey)]
    if job.reference is None:
        return [*value_problems(survey, scanned, lambda _: False), *glanced]
    with paired(job.quantized, job.reference, job.hashes) as pairing:
        return [
            *value_problems(survey, scanned, pairing.is_dead_in_reference),
            *glanced,
            *tensor_drift(survey, pairing),
        ]
