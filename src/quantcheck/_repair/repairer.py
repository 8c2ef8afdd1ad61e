"""One round of mends: from a report's findings to a draft."""

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cache, partial

from quantcheck._checkpoint.files import Checkpoint
from quantcheck._judge.findings import blame_of, modules_named, repair_for
from quantcheck._lint.module_map import Member, ModuleMap
from quantcheck._lint.run import module_map_of
from quantcheck._repair import UnrepairableError, small_files
from quantcheck._repair.aligned_reference import AlignedReference
from quantcheck._repair.compressing import compress, uncompressed
from quantcheck._repair.duplicates import drop_duplicates
from quantcheck._repair.idle_settings import unset_idle_settings
from quantcheck._repair.ignore_list import relist
from quantcheck._repair.log import retire_recipe
from quantcheck._repair.patch import CheckpointPatch
from quantcheck._repair.strays import drop_strays
from quantcheck._repair.weights import Weights
from quantcheck._schema.report import Finding, Results

_OF_SMALL_FILES = {
    "dtype": small_files.dtype,
    "prompt-files": small_files.prompt_files,
    "damaged-files": small_files.damaged_files,
    "defaults": small_files.defaults,
    "stop-tokens": small_files.stop_tokens,
    "truncation": small_files.truncation,
    "function": small_files.function,
    "cache": small_files.cache,
}
# The repairs after which the tensors are no longer those that the quantizer made.
_OF_WEIGHTS = ("weights", "mtp-head", "cache")


@dataclass
class Repairer:
    reference: Checkpoint | None
    # Raises UnmendableError where the reference's weights are not at hand.
    donor_for: Callable[[ModuleMap], AlignedReference]
    trusts_code: bool
    # By finding code: why the last round could not mend it.
    obstacles: dict[str, str] = field(default_factory=dict)
    _tried: Counter[str] = field(default_factory=Counter)

    def drafted(self, checkpoint: Checkpoint, results: Results) -> CheckpointPatch:
        draft, module_map, weights = self._begin(checkpoint)
        self.obstacles = {}
        wanted = [(it, mend) for it in results.findings if (mend := repair_for(it))]
        # Duplicates are settled first. A fault that nothing is blamed for may go with the others.
        wanted.sort(key=lambda pair: (pair[1] != "index", blame_of(pair[0]) == "unknown"))
        for finding, mend in wanted:
            if draft.changes and blame_of(finding) == "unknown":
                break
            modules = sorted(modules_named(finding), key=module_map.forward_order)
            before = len(draft.changes)
            try:
                if mend in _OF_SMALL_FILES:
                    _OF_SMALL_FILES[mend](draft, finding, self.reference)
                elif mend == "weights":
                    weights.mend(finding, modules, results.modules)
                else:
                    self._otherwise(mend, finding, modules, draft, module_map, weights)
            except UnrepairableError as error:
                self.obstacles[finding.code] = str(error)
            if draft.widened or (mend in _OF_WEIGHTS and len(draft.changes) > before):
                retire_recipe(draft, finding.code)
            if mend == "index" and draft.dropped:
                # The other findings may be of a copy that is now gone.
                break
        return draft

    def widened(self, checkpoint: Checkpoint, modules: list[str]) -> CheckpointPatch:
        draft, _, weights = self._begin(checkpoint)
        weights.widen("kl-over-budget", modules)
        retire_recipe(draft, "kl-over-budget")
        return draft

    def relisted(self, checkpoint: Checkpoint, earlier: CheckpointPatch) -> CheckpointPatch:
        """For a folder that `earlier` has written."""
        draft, module_map, _ = self._begin(checkpoint)
        relist(draft, module_map, earlier.changes[-1].finding, earlier.widened)
        return draft

    def _begin(self, checkpoint: Checkpoint) -> tuple[CheckpointPatch, ModuleMap, Weights]:
        draft = CheckpointPatch(checkpoint)
        module_map = module_map_of(checkpoint, self.reference, trusts_code=self.trusts_code)
        aligned = cache(partial(self.donor_for, module_map))
        return draft, module_map, Weights(draft, module_map, aligned, self._tried)

    def _otherwise(
        self,
        mend: str,
        finding: Finding,
        modules: list[str],
        draft: CheckpointPatch,
        module_map: ModuleMap,
        weights: Weights,
    ) -> None:
        match mend:
            case "refused":
                if not unset_idle_settings(draft, module_map, finding.code):
                    small_files.refused(draft, finding, self.reference, module_map.format)
            case "ignore-list" if _names_any(modules, uncompressed(module_map)):
                compress(draft, module_map, finding.code)
            case "ignore-list" if modules and not module_map.is_loaded(modules[0]):
                head = ModuleMap(module_map.checkpoint, module_map.format, None, of_mtp_head=True)
                relist(draft, head, finding.code, ())
            case "ignore-list":
                weights.unmix(finding, modules)
                if not draft.widened:
                    relist(draft, module_map, finding.code, ())
            case "keep-16-bit":
                weights.widen(finding.code, modules)
            case "unexpected-tensors":
                drop_strays(draft, module_map, self.reference, finding.code, modules)
            case "mtp-head":
                weights.copy_mtp_head(finding)
            case "index":
                drop_duplicates(draft, module_map, weights.aligned, finding.code)
                if not (draft.has_new_index or module_map.checkpoint.duplicates):
                    draft.has_new_index = True
                    draft.note(finding.code, "Wrote the index again.", modules)


def _names_any(modules: list[str], members: list[Member]) -> bool:
    """A layer's experts go by one name."""
    named = set(modules)
    return any(member.name in named or member.name.rsplit(".", 2)[0] in named for member in members)
