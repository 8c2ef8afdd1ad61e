"""Lint's entry point, which runs every rule: first on the headers, then on the values."""

from collections.abc import Callable
from dataclasses import dataclass, replace

from quantcheck._checkpoint.files import Checkpoint
from quantcheck._checkpoint.formats import read_format, unreadable
from quantcheck._checkpoint.formats.base import RejectedError
from quantcheck._checkpoint.hashes import Hashes
from quantcheck._checkpoint.served import as_served
from quantcheck._checkpoint.weightless import shows_every_weight
from quantcheck._errors import UnmeasurableError
from quantcheck._lint.agreement import agreement_problems
from quantcheck._lint.auxiliary import auxiliary_problems
from quantcheck._lint.completeness import completeness_problems
from quantcheck._lint.drift.configs import unjudged_overrides
from quantcheck._lint.expected_tensors import ExpectedTensors, Shape, from_shapes
from quantcheck._lint.flags import blamed_on_flags, flag_problems, other_weights
from quantcheck._lint.inventory import take_inventory
from quantcheck._lint.loading.classes import class_problems
from quantcheck._lint.meta_model import ConfigRefusedError, meta_model_tensors
from quantcheck._lint.module_map import ModuleMap
from quantcheck._lint.online import online_problems
from quantcheck._lint.precision import precision_problems
from quantcheck._lint.problems import Target, grouped
from quantcheck._lint.processor import processor_problems
from quantcheck._lint.ranks import ParallelSizes
from quantcheck._lint.records import Inventory, Linted
from quantcheck._lint.small_files import setting_problems
from quantcheck._lint.unquantized import nothing_quantized
from quantcheck._options import roles
from quantcheck._options.flags import EngineFlags
from quantcheck._schema.measurements import RAN, Checks, not_applicable, skipped
from quantcheck._schema.problems import NEWEST, Problem

_MOST_LAYERS = 2048
# Each group of flags takes the place of some of a checkpoint's files.
_REPLACING_FILES = (roles.CONFIG, roles.GENERATION, roles.TOKENIZER)


@dataclass(frozen=True, slots=True)
class LintJob:
    quantized: Checkpoint
    reference: Checkpoint | None
    target: Target
    # No engine will run after lint.
    is_alone: bool = False
    # The weight files' hashes are stored here while their values are read.
    hashes: Hashes | None = None


class Lint:
    """One run of lint. The constructor checks the headers and settings, which show any sure crash.

    The constructor and `with_values` raise DamagedFileError for a file that can't be read.
    """

    def __init__(self, job: LintJob) -> None:
        checks: Checks = {}
        as_stored = job
        self.job = job = replace(job, quantized=as_served(job.quantized, job.target.flags))
        expected_tensors, problems = _expected_tensors(job, checks)
        module_map, target = _module_map(job.quantized, expected_tensors, job.target), job.target
        parallel, inventory = (
            ParallelSizes(module_map, target),
            take_inventory(module_map, target.flags),
        )
        problems += [
            *flag_problems(target, is_alone=job.is_alone),
            *class_problems(job.quantized, target),
            *module_map.format.problems,
            *online_problems(module_map, target.flags),
            *agreement_problems(
                module_map, builds_towers=not target.flags.is_on("--language-model-only")
            ),
            *nothing_quantized(module_map, inventory, target.flags),
            *completeness_problems(module_map),
            *parallel.problems(),
            *precision_problems(job.quantized, job.reference, target),
            *setting_problems(job.quantized, job.reference, target.flags, checks),
            *auxiliary_problems(module_map, job.reference, target.flags),
            *processor_problems(module_map, job.reference, target.flags, checks),
        ]
        if job.is_alone:
            problems += unjudged_overrides(job.reference or as_stored.quantized, job.quantized)
        checks.setdefault(
            "lint-format", skipped(module_map.format.unknown) if module_map.format.unknown else RAN
        )
        problems = _with_flags_blamed(problems, as_stored)
        self._module_map, self.problems = module_map, problems
        self.of_headers = Linted(
            self._placed(problems),
            checks | {"lint-values": not_applicable("only the headers were read")},
            target.release,
            inventory,
            [] if module_map.format.unknown else parallel.table,
            sorted(module_map.auxiliary_parts),
            other_weights(job.quantized, target.flags),
            _quantized_reference(job, expected_tensors),
        )

    def with_values(self, on_progress: Callable[[float], None]) -> Linted:
        """Scan the tensors' values, and return their problems along with the headers'."""
        found = _value_problems(self.job, self._module_map, on_progress)
        return replace(
            self.of_headers,
            problems=self._placed([*self.problems, *found]),
            checks=self.of_headers.checks | {"lint-values": RAN},
        )

    def _placed(self, problems: list[Problem]) -> list[Problem]:
        """Group the problems by cause, and give each its sites and its severity for the target."""
        module_map = self._module_map
        scoped = map(self.job.target.with_scope, grouped(problems, module_map.forward_order))
        return [
            replace(
                problem,
                sites=tuple(map(module_map.site_of, problem.modules)),
                effect=problem.effect or "misload",
            )
            for problem in scoped
        ]


def module_map_of(
    checkpoint: Checkpoint, reference: Checkpoint | None, *, trusts_code: bool
) -> ModuleMap:
    flags = EngineFlags(trust_remote_code=trusts_code)
    job = LintJob(checkpoint, reference, Target(NEWEST, False, flags))
    return _module_map(checkpoint, _expected_tensors(job, {})[0], job.target)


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
                blamed_on_flags(problem, flags.only(names))
                if is_open(problem) and (problem.code, problem.modules) not in own
                else problem
                for problem in problems
            ]
    return problems


def _quantized_reference(
    job: LintJob, expected_tensors: ExpectedTensors | None
) -> Inventory | None:
    if job.reference is None or not read_format(job.reference).exclusion_key:
        return None
    unflagged = replace(job.target, flags=EngineFlags())
    return take_inventory(_module_map(job.reference, expected_tensors, unflagged))


def _expected_tensors(job: LintJob, checks: Checks) -> tuple[ExpectedTensors | None, list[Problem]]:
    """The tensors that QUANT should have, from transformers or else the reference."""
    checkpoint, reference, problems = job.quantized, job.reference, []
    checks["lint-tensors"] = RAN
    try:
        if (checkpoint.size("num_hidden_layers") or 0) > _MOST_LAYERS:
            raise ConfigRefusedError(f"no model has more than {_MOST_LAYERS:,} layers")
        return meta_model_tensors(checkpoint, trust_remote_code=job.target.flags.trusts_code), []
    except UnmeasurableError as error:
        if isinstance(error, ConfigRefusedError):
            message = f"config.json is refused: {error}"
            fix = "Correct that setting in config.json."
            problems.append(Problem("config-rejected", message, fix, effect="likely-crash"))
        if reference is None or (shapes := _unquantized_shapes(reference, job.target)) is None:
            checks["lint-tensors"] = skipped(f"{error}. A --reference would stand in for it")
            return None, problems
    expected_tensors = from_shapes(shapes, reference.size("hidden_size"))
    if checkpoint.text_config.get("tie_word_embeddings", True):
        expected_tensors.optional.add("lm_head.weight")
        if embedding := expected_tensors.tensors.get("embed_tokens.weight"):
            expected_tensors.tensors.setdefault("lm_head.weight", ("lm_head.weight", embedding[1]))
    return expected_tensors, problems


def _unquantized_shapes(reference: Checkpoint, target: Target) -> dict[str, Shape] | None:
    """The reference's tensors as they were before any quantization. None if that can't be told."""
    module_map = _module_map(reference, None, replace(target, flags=EngineFlags()))
    shapes = {name: tensor.shape for name, tensor in reference.tensors.items()}
    for fused in module_map.fused_modules:
        for projection in (one for one in fused.projections if one.is_quantized):
            if projection.sizes is None or projection.choice.layout.is_plain:
                return None
            for leaf in projection.tensors.keys() - {"bias"}:
                del shapes[f"{projection.name}.{leaf}"]
            shapes[f"{projection.name}.weight"] = projection.sizes
    return shapes


def _module_map(
    checkpoint: Checkpoint, expected_tensors: ExpectedTensors | None, target: Target
) -> ModuleMap:
    format = read_format(checkpoint, target.release, target.flags.quantization)
    try:
        return ModuleMap(checkpoint, format, expected_tensors)
    except RejectedError as error:
        return ModuleMap(checkpoint, unreadable(format, str(error)), expected_tensors)


def _value_problems(
    job: LintJob, module_map: ModuleMap, on_progress: Callable[[float], None]
) -> list[Problem]:
    # Here, so that importing a command does not wait for NumPy.
    from quantcheck._lint.bookkeeping import bookkeeping_problems
    from quantcheck._lint.drift.sketches import paired
    from quantcheck._lint.drift.tensors import tensor_drift
    from quantcheck._lint.heads import dead_heads
    from quantcheck._lint.scan import scan
    from quantcheck._lint.values import value_problems

    scanned = scan(module_map, job.hashes, on_progress)
    sampled = [*dead_heads(module_map), *bookkeeping_problems(module_map)]
    if job.reference is None:
        return [*value_problems(module_map, scanned, lambda _: False), *sampled]
    with paired(job.quantized, job.reference, job.hashes) as pairing:
        found = [*value_problems(module_map, scanned, pairing.is_dead_in_reference), *sampled]
        if shows_every_weight(job.reference):
            # The `weights` check compares them all.
            return found
        return [*found, *tensor_drift(module_map, pairing)]
