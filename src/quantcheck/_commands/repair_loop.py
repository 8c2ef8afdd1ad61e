"""The rounds of a repair: check, mend, write, and check again."""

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
from quantcheck._repair.repairer import Repairer
from quantcheck._runner.engine_runner import set_up
from quantcheck._runner.explore.messages import PrecisionPlan, SearchPrecision
from quantcheck._schema.report import Change, Repair, Results, Unrepaired

_ROUNDS = 5
# What is bought aims this far inside the budget, since decoding rounds in its own way.
_SAFETY = 0.97
_Options = TypeVar("_Options")


def _with_what_is_left(results: Results, done: Repair, obstacles: dict[str, str]) -> Results:
    left = [it for it in results.findings if it.severity == "fail" and not it.allowed]
    reasons = {
        it.code: "its mend did not cure it" if repair_for(it) else "no mend is known for it"
        for it in left
        if it.caused_by is None
    }
    unmended = [
        Unrepaired(finding=code, reason=obstacles.get(code, it)) for code, it in reasons.items()
    ]
    # Running it again would do no more.
    findings = [
        it.model_copy(update={"repair": None}) if it in left else it for it in results.findings
    ]
    facts = {"repair": done.model_copy(update={"unmended": unmended}), "findings": findings}
    return results.model_copy(update=facts)


def _kl_on_images(results: Results) -> float | None:
    kinds = results.logits.by_kind if results.logits else []
    return next((kind.kl_mean for kind in kinds if kind.name == IMAGE), None)


def _why_none_is_kept(plan: PrecisionPlan, target: float) -> str:
    last = plan.steps[-1]
    if plan.count == 0:
        return "measured again, KL was within the budget, so nothing showed what to keep in 16 bits"
    figures = f"mean KL would be {last.kl or 0:.3g}"
    if plan.image_kl is not None:
        figures += f", and {plan.image_kl:.3g} on images"
    return f"with all that can be restored in 16 bits, {figures}, where the aim is {target:.3g}"


class RepairLoop:
    """Each change makes a new folder in `scratch`, and `folder` is the latest."""

    def __init__(
        self, given: RepairOptions, models: list[str], held: ExitStack, scratch: Path
    ) -> None:
        self._given, self._models, self._held, self._scratch = given, models, held, scratch
        self._settings = resolve_options(given, models)
        self._trusts_code = self._settings.flags.trusts_code
        self.folder = locate_served(models[-1], self._settings.flags).folder
        self.is_copied, self.changes = False, list[Change]()
        # What was tried, and kept in 16 bits, to meet the budget.
        self._plan = Repair()
        self._recording = cache(self._record)
        self._reference: Reference | None = None
        if len(models) == 2:
            chosen = self._settings.chosen
            runner = set_up(
                chosen.engine,
                progress=chosen.progress,
                no_cache=chosen.no_cache,
                flags=self._settings.flags,
            )
            self._reference = reference_of(models[0], runner, self._settings)[0]

    def mended(self) -> Results:
        reference = self._reference.checkpoint if self._reference else None
        repairer, results = Repairer(reference, self._aligned, self._trusts_code), self._check()
        try:
            self._checkpoint()
        except DamagedFileError:
            unmended = [Unrepaired(finding="damaged-file", reason="its weights can't be read")]
            return results.model_copy(update={"repair": Repair(unmended=unmended)})
        for _ in range(_ROUNDS):
            draft = repairer.drafted(self._checkpoint(), results)
            if not draft.changes or draft.changes == self.changes[-len(draft.changes) :]:
                break
            self._apply(draft, repairer)
            results = self._check()
        if self._is_only_loss(results):
            try:
                results = self._meet_budget(results, repairer)
            except BugError:
                raise
            except (QuantcheckError, UnrepairableError) as error:
                repairer.obstacles["kl-over-budget"] = str(error).removeprefix("It can't be done: ")
        if not self.is_copied:
            first = self.folder
            self._write(CheckpointPatch(self._checkpoint()))
            moved = results.run.quantized.model_copy(update={"source": str(self.folder)})
            command = [str(self.folder) if it == str(first) else it for it in results.run.command]
            run = results.run.model_copy(update={"quantized": moved, "command": command})
            results = results.model_copy(update={"run": run})
        facts: dict[str, Any] = {"out": str(self.folder), "changes": self.changes}
        if self._plan.kept:
            lists = read_recipe(self._module_map()).ignore_lists()
            facts["ignore"] = {quantizer: str(argument) for quantizer, argument in lists.items()}
        return _with_what_is_left(results, self._plan.model_copy(update=facts), repairer.obstacles)

    def _is_only_loss(self, results: Results) -> bool:
        open_ = [it for it in results.findings if not it.allowed]
        is_over = any(it.code == "kl-over-budget" for it in open_)
        return self._settings.gate.max_kl is not None and is_over and not any(map(blame_of, open_))

    def _meet_budget(self, results: Results, repairer: Repairer) -> Results:
        """Keep modules in 16 bits until KL is within `--max-kl`, on the images too."""
        self._recording()
        plan, module_map = self._search(results), self._module_map()
        tower = [
            unit
            for unit in module_map.units
            if module_map.part_of(unit.name) == VISION and any(m.is_quantized for m in unit.members)
        ]
        if tower and (_kl_on_images(results) or 0) > self._target(results):
            # The running engine can't try the tower, so it is kept whole where that costs less.
            chosen = plan.ranking[: plan.count]
            if plan.count is None or added_bytes(tower) < sum(g.added_bytes for g in chosen):
                results = self._keep([name for u in tower for name in u.listed_names], repairer)
                if not self._is_only_loss(results):
                    return results
                plan = self._search(results)
        facts = {"ranking": plan.ranking, "steps": plan.steps, "groups": plan.count or 0}
        self._plan = self._plan.model_copy(update=facts)
        if not plan.count:
            repairer.obstacles["kl-over-budget"] = _why_none_is_kept(plan, self._target(results))
            return results
        groups = plan.ranking[: plan.count]
        return self._keep([name for group in groups for name in group.modules], repairer)

    def _target(self, results: Results) -> float:
        """The KL in prefill that leaves room for what decoding adds."""
        max_kl, logits = self._settings.gate.max_kl or 0.0, results.logits
        in_decoding = max(0.0, (logits.kl_decode or 0) - (logits.kl_mean or 0)) if logits else 0
        return _SAFETY * max_kl - in_decoding

    def _search(self, results: Results) -> PrecisionPlan:
        options = self._as(ExploreOptions, preset=results.run.prompts["preset"])
        asked = SearchPrecision(
            max_kl=self._target(results), max_image_kl=_SAFETY * (self._settings.gate.max_kl or 0.0)
        )
        with Explorer(options, scores_images=_kl_on_images(results) is not None) as explorer:
            return explorer._search_precision(asked)

    def _keep(self, modules: list[str], repairer: Repairer) -> Results:
        self._apply(repairer.widened(self._checkpoint(), modules), repairer)
        self._plan = self._plan.model_copy(update={"kept": [*self._plan.kept, *modules]})
        return self._check()

    def _module_map(self) -> ModuleMap:
        reference = self._reference.checkpoint if self._reference else None
        return module_map_of(self._checkpoint(), reference, trusts_code=self._trusts_code)

    def _apply(self, draft: CheckpointPatch, repairer: Repairer) -> None:
        self._write(draft)
        # One entry can change how a list is read, and then the next pass completes it.
        for _ in range(2 * bool(draft.widened or draft.is_relisted)):
            if (listed := repairer.relisted(self._checkpoint(), draft)).changes:
                self._write(listed)

    def _write(self, draft: CheckpointPatch) -> None:
        target = self._scratch / f"copy-{len(self.changes)}-{len(draft.changes)}"
        with showing_progress("repair", enabled=self._given.progress) as update:
            update("writing", None)
            draft.write(target, may_move=self.is_copied)
        if self.is_copied:
            # Its shards that were written again would double the room that it takes.
            for path in self.folder.rglob("*.safetensors"):
                path.unlink()
        self.folder, self.is_copied = target, True
        self.changes += draft.changes

    def _check(self) -> Results:
        check, kind = (compare, CompareOptions) if self._reference else (smoke, SmokeOptions)
        options: Any = self._as(kind)
        return check(**{it.name: getattr(options, it.name) for it in fields(options)})._results

    def _as(self, kind: type[_Options], **changed: Any) -> _Options:
        """The caller's options, for another command on the latest folder, and with no outputs."""
        given, names = self._given, {it.name for it in fields(kind)}  # type: ignore[arg-type]
        values = {it.name: getattr(given, it.name) for it in fields(given)}
        values |= dict.fromkeys(options_of(Outputs))
        values |= {
            "reference": self._models[0],
            "quantized": LocalCopy(self.folder, self._models[-1]),
        } | changed
        return kind(**{name: it for name, it in values.items() if name in names})

    def _checkpoint(self) -> Checkpoint:
        return read_checkpoint(Located(str(self.folder), self.folder))

    def _record(self) -> Recording:
        if not isinstance(self._reference, LiveReference):
            raise UnrepairableError("it needs the reference's weights")
        try:
            return self._held.enter_context(self._reference.recording())
        except NoReferenceError as error:
            raise UnrepairableError(str(error)) from None

    def _aligned(self, module_map: ModuleMap) -> AlignedReference:
        recording = self._recording()
        assert self._reference is not None
        files = TensorFiles(recording.folder)
        return AlignedReference(module_map, self._reference.checkpoint, recording.manifest, files)
