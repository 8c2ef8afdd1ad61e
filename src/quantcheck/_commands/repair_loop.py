"""The rounds of a repair: check, fix, write, and check again."""

from contextlib import ExitStack
from dataclasses import fields
from functools import cache
from pathlib import Path
from typing import Any, TypeVar

from quantcheck._checkpoint.auxiliary import VISION
from quantcheck._checkpoint.files import Checkpoint, read_checkpoint
from quantcheck._checkpoint.locate import Located
from quantcheck._checkpoint.served import LocalCopy, locate_served
from quantcheck._commands.compare import compare
from quantcheck._commands.explore import Explorer
from quantcheck._commands.live_reference import LiveReference
from quantcheck._commands.references import Reference, reference_of
from quantcheck._commands.settings import resolve_options
from quantcheck._commands.smoke import smoke
from quantcheck._errors import BugError, DamagedFileError, NoReferenceError, QuantcheckError
from quantcheck._judge.findings import blame_of, repair_for
from quantcheck._lint.module_map import ModuleMap
from quantcheck._lint.recipe import read_recipe
from quantcheck._lint.run import module_map_of
from quantcheck._options.declared import (
    CompareOptions,
    ExploreOptions,
    Outputs,
    RepairOptions,
    SmokeOptions,
)
from quantcheck._options.option import options_of
from quantcheck._progress import showing_progress
from quantcheck._prompts.rows import IMAGE
from quantcheck._recording.store import Recording
from quantcheck._recording.tensors import TensorFiles
from quantcheck._repair import UnrepairableError
from quantcheck._repair.aligned_reference import AlignedReference, added_bytes
from quantcheck._repair.patch import CheckpointPatch
from quantcheck._repair.records import PrecisionPlan, SearchPrecision
from quantcheck._repair.repairer import Repairer
from quantcheck._runner.engine_runner import set_up
from quantcheck._schema.report import Change, Repair, Results, Unrepaired

_MAX_ROUNDS = 5
# The mixed-precision search aims at this share of the budget, since decode rounds in its own way.
_BUDGET_SHARE = 0.97
_Options = TypeVar("_Options")


class RepairLoop:
    """Checks and fixes a checkpoint in rounds.

    Each patch is written to a new folder in `scratch`, and `folder` is the latest. `models` is
    [REF, QUANT] or [QUANT]. The reference's recording stays open until `cleanup` closes.
    """

    def __init__(
        self, args: RepairOptions, models: list[str], cleanup: ExitStack, scratch: Path
    ) -> None:
        self._args, self._models, self._cleanup, self._scratch = args, models, cleanup, scratch
        self._settings = resolve_options(args, models)
        self._trusts_code = self._settings.flags.trusts_code
        self.folder = locate_served(models[-1], self._settings.flags).folder
        # Whether `folder` is a copy of ours, and no longer the user's checkpoint.
        self.is_copied = False
        self._changes: list[Change] = []
        # What the mixed-precision search tried, and what it kept in 16 bits.
        self._search_results = Repair()
        self._recording = cache(self._record)
        self._reference: Reference | None = None
        if len(models) == 2:
            options = self._settings.options
            runner = set_up(
                options.engine,
                progress=options.progress,
                no_cache=options.no_cache,
                flags=self._settings.flags,
            )
            self._reference = reference_of(models[0], runner, self._settings)[0]

    def run(self) -> Results:
        """Fix what can be fixed, meet the KL budget if there is one, and return the last check."""
        reference = self._reference.checkpoint if self._reference else None
        repairer, results = Repairer(reference, self._aligned, self._trusts_code), self._check()
        try:
            self._checkpoint()
        except DamagedFileError:
            unrepaired = Unrepaired(finding="damaged-file", reason="its weights can't be read")
            return results.model_copy(update={"repair": Repair(unmended=[unrepaired])})
        for _ in range(_MAX_ROUNDS):
            patch = repairer.fix_findings(self._checkpoint(), results)
            if not patch.changes or patch.changes == self._changes[-len(patch.changes) :]:
                break
            self._apply(patch, repairer)
            results = self._check()
        if self._is_only_over_budget(results):
            try:
                results = self._meet_budget(results, repairer)
            except BugError:
                raise
            except (QuantcheckError, UnrepairableError) as error:
                repairer.obstacles["kl-over-budget"] = str(error).removeprefix("It can't be done: ")
        if not self.is_copied:
            results = self._copy_unchanged(results)
        update: dict[str, Any] = {"out": str(self.folder), "changes": self._changes}
        if self._search_results.kept:
            lists = read_recipe(self._module_map()).ignore_lists()
            update["ignore"] = {quantizer: str(argument) for quantizer, argument in lists.items()}
        repair = self._search_results.model_copy(update=update)
        return _with_repair(results, repair, repairer.obstacles)

    def _copy_unchanged(self, results: Results) -> Results:
        """Copy a checkpoint that got no fix, and return its results under the copy's path."""
        original = str(self.folder)
        self._write(CheckpointPatch(self._checkpoint()))
        quantized = results.run.quantized.model_copy(update={"source": str(self.folder)})
        command = [str(self.folder) if arg == original else arg for arg in results.run.command]
        run = results.run.model_copy(update={"quantized": quantized, "command": command})
        return results.model_copy(update={"run": run})

    def _is_only_over_budget(self, results: Results) -> bool:
        """Whether KL is over `--max-kl`, with no defect that could be the cause."""
        findings = [finding for finding in results.findings if not finding.allowed]
        is_over = any(finding.code == "kl-over-budget" for finding in findings)
        has_defect = any(map(blame_of, findings))
        return self._settings.gate.max_kl is not None and is_over and not has_defect

    def _meet_budget(self, results: Results, repairer: Repairer) -> Results:
        """Keep modules in 16 bits until KL is within `--max-kl`, on the images too."""
        self._recording()
        plan, module_map = self._search(results), self._module_map()
        tower = [
            fused
            for fused in module_map.fused_modules
            if module_map.part_of(fused.name) == VISION
            and any(projection.is_quantized for projection in fused.projections)
        ]
        if tower and (_kl_on_images(results) or 0) > self._target_kl(results):
            # The running engine can't try the tower, so it is kept whole where that costs less.
            planned_bytes = sum(group.added_bytes for group in plan.ranking[: plan.count])
            if plan.count is None or added_bytes(tower) < planned_bytes:
                names = [name for fused in tower for name in fused.listed_names]
                results = self._keep_in_16_bits(names, repairer)
                if not self._is_only_over_budget(results):
                    return results
                plan = self._search(results)
        update = {"ranking": plan.ranking, "steps": plan.steps, "groups": plan.count or 0}
        self._search_results = self._search_results.model_copy(update=update)
        if not plan.count:
            repairer.obstacles["kl-over-budget"] = _why_none_is_kept(plan, self._target_kl(results))
            return results
        names = [name for group in plan.ranking[: plan.count] for name in group.modules]
        return self._keep_in_16_bits(names, repairer)

    def _target_kl(self, results: Results) -> float:
        """Return the KL in prefill that leaves room in the budget for what decode adds."""
        max_kl, logits = self._settings.gate.max_kl or 0.0, results.logits
        from_decode = max(0.0, (logits.kl_decode or 0) - (logits.kl_mean or 0)) if logits else 0
        return _BUDGET_SHARE * max_kl - from_decode

    def _search(self, results: Results) -> PrecisionPlan:
        """Run the mixed-precision search on the latest folder."""
        options = self._options_for(ExploreOptions, preset=results.run.prompts["preset"])
        request = SearchPrecision(
            max_kl=self._target_kl(results),
            max_image_kl=_BUDGET_SHARE * (self._settings.gate.max_kl or 0.0),
        )
        with Explorer(options, scores_images=_kl_on_images(results) is not None) as explorer:
            return explorer._search_precision(request)

    def _keep_in_16_bits(self, modules: list[str], repairer: Repairer) -> Results:
        """Write a copy with these modules in 16 bits, and check it."""
        self._apply(repairer.keep_in_16_bits(self._checkpoint(), modules), repairer)
        kept = [*self._search_results.kept, *modules]
        self._search_results = self._search_results.model_copy(update={"kept": kept})
        return self._check()

    def _module_map(self) -> ModuleMap:
        reference = self._reference.checkpoint if self._reference else None
        return module_map_of(self._checkpoint(), reference, trusts_code=self._trusts_code)

    def _apply(self, patch: CheckpointPatch, repairer: Repairer) -> None:
        """Write a patch, and then whatever changes to the ignore list it calls for."""
        self._write(patch)
        if not (patch.kept_in_16_bits or patch.has_new_ignore_list):
            return
        # One entry can change how a list is read, and then the second pass completes it.
        for _ in range(2):
            if (follow_up := repairer.sync_ignore_list(self._checkpoint(), patch)).changes:
                self._write(follow_up)

    def _write(self, patch: CheckpointPatch) -> None:
        target = self._scratch / f"copy-{len(self._changes)}-{len(patch.changes)}"
        with showing_progress("repair", enabled=self._args.progress) as update:
            update("writing", None)
            patch.write(target, may_move=self.is_copied)
        if self.is_copied:
            # The old copy's rewritten shards would double the space that the repair takes.
            for path in self.folder.rglob("*.safetensors"):
                path.unlink()
        self.folder, self.is_copied = target, True
        self._changes += patch.changes

    def _check(self) -> Results:
        """Run `compare` on the latest folder, or `smoke` if there is no reference."""
        command, kind = (compare, CompareOptions) if self._reference else (smoke, SmokeOptions)
        return command(**_keywords(self._options_for(kind)))._results

    def _options_for(self, kind: type[_Options], **overrides: Any) -> _Options:
        """Return the caller's options for another command on the latest folder, with no outputs."""
        names = {field.name for field in fields(kind)}  # type: ignore[arg-type]
        values = _keywords(self._args) | dict.fromkeys(options_of(Outputs))
        values["reference"] = self._models[0]
        values["quantized"] = LocalCopy(self.folder, self._models[-1])
        values |= overrides
        return kind(**{name: value for name, value in values.items() if name in names})

    def _checkpoint(self) -> Checkpoint:
        return read_checkpoint(Located(str(self.folder), self.folder))

    def _record(self) -> Recording:
        if not isinstance(self._reference, LiveReference):
            raise UnrepairableError("it needs the reference's weights")
        try:
            return self._cleanup.enter_context(self._reference.recording())
        except NoReferenceError as error:
            raise UnrepairableError(str(error)) from None

    def _aligned(self, module_map: ModuleMap) -> AlignedReference:
        recording = self._recording()
        assert self._reference is not None
        files = TensorFiles(recording.folder)
        return AlignedReference(module_map, self._reference.checkpoint, recording.manifest, files)


def _keywords(options: Any) -> dict[str, Any]:
    """Return a dataclass's fields by name. `dataclasses.asdict` would copy the values."""
    return {field.name: getattr(options, field.name) for field in fields(options)}


def _with_repair(results: Results, repair: Repair, obstacles: dict[str, str]) -> Results:
    """Return the results with `repair` in them, and in that the reason why each failure is left."""
    failures = [
        finding
        for finding in results.findings
        if finding.severity == "fail" and not finding.allowed
    ]
    reasons = {
        failure.code: "its fix did not work" if repair_for(failure) else "no fix is known for it"
        for failure in failures
        if failure.caused_by is None
    }
    unrepaired = [
        Unrepaired(finding=code, reason=obstacles.get(code, reason))
        for code, reason in reasons.items()
    ]
    # A failure no longer suggests `repair`: running it again would do no more.
    findings = [
        finding.model_copy(update={"repair": None}) if finding in failures else finding
        for finding in results.findings
    ]
    repair = repair.model_copy(update={"unmended": unrepaired})
    return results.model_copy(update={"repair": repair, "findings": findings})


def _kl_on_images(results: Results) -> float | None:
    kinds = results.logits.by_kind if results.logits else []
    return next((kind.kl_mean for kind in kinds if kind.name == IMAGE), None)


def _why_none_is_kept(plan: PrecisionPlan, target_kl: float) -> str:
    if plan.count == 0:
        return "measured again, KL was within the budget, so nothing showed what to keep in 16 bits"
    outcome = f"mean KL would be {plan.steps[-1].kl or 0:.3g}"
    if plan.image_kl is not None:
        outcome += f", and {plan.image_kl:.3g} on images"
    return f"with all that can be restored in 16 bits, {outcome}, where the aim is {target_kl:.3g}"
