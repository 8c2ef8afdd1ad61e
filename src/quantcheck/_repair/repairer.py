"""One round of fixes: from a report's findings to a patch of the checkpoint."""

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cache, partial

from quantcheck._checkpoint.files import Checkpoint
from quantcheck._judge.findings import blame_of, modules_named, repair_for
from quantcheck._lint.module_map import CheckpointProjection, ModuleMap
from quantcheck._lint.run import module_map_of
from quantcheck._repair import UnrepairableError, config_files
from quantcheck._repair.aligned_reference import AlignedReference
from quantcheck._repair.compressing import compress, uncompressed
from quantcheck._repair.duplicates import drop_duplicates
from quantcheck._repair.ignore_list import update_ignore_list
from quantcheck._repair.log import retire_recipe
from quantcheck._repair.patch import CheckpointPatch
from quantcheck._repair.unexpected_tensors import drop_unexpected_tensors
from quantcheck._repair.unused_settings import unset_unused_settings
from quantcheck._repair.weights import WeightFixer
from quantcheck._schema.report import Finding, Results

# The fixes that need no module map, by the `repair` of a finding's code.
_CONFIG_FIXES = {
    "dtype": config_files.set_bfloat16,
    "prompt-files": config_files.copy_prompt_files,
    "damaged-files": config_files.replace_damaged_files,
    "defaults": config_files.copy_generation_config,
    "stop-tokens": config_files.copy_stop_tokens,
    "truncation": config_files.unset_truncation,
    "function": config_files.copy_model_settings,
    "cache": config_files.unquantize_kv_cache,
}
# The fixes after which the tensors are no longer those that the quantizer made.
_CHANGES_WEIGHTS = ("weights", "mtp-head", "cache")


@dataclass
class Repairer:
    """Makes the patch for each round of a repair, and remembers which fixes it has tried."""

    reference: Checkpoint | None
    # Raises UnrepairableError where the reference's weights are not at hand.
    align_reference: Callable[[ModuleMap], AlignedReference]
    trusts_code: bool
    # By finding code: why the last round could not fix it.
    obstacles: dict[str, str] = field(default_factory=dict)
    _tried: Counter[str] = field(default_factory=Counter)

    def fix_findings(self, checkpoint: Checkpoint, results: Results) -> CheckpointPatch:
        """Return a patch with a fix for each finding that can have one in this round."""
        patch, module_map, weights = self._new_patch(checkpoint)
        self.obstacles = {}
        fixes = [(finding, fix) for finding in results.findings if (fix := repair_for(finding))]
        # Duplicates are settled first. A fault that nothing is blamed for may go with the others.
        fixes.sort(key=lambda pair: (pair[1] != "index", blame_of(pair[0]) == "unknown"))
        for finding, fix in fixes:
            if patch.changes and blame_of(finding) == "unknown":
                break
            changes_before = len(patch.changes)
            try:
                self._add_fix(fix, finding, results, patch, module_map, weights)
            except UnrepairableError as error:
                self.obstacles[finding.code] = str(error)
            has_changed = len(patch.changes) > changes_before
            if patch.kept_in_16_bits or (fix in _CHANGES_WEIGHTS and has_changed):
                retire_recipe(patch, finding.code)
            if fix == "index" and patch.dropped:
                # The other findings may be of a copy that is now gone.
                break
        return patch

    def keep_in_16_bits(self, checkpoint: Checkpoint, modules: list[str]) -> CheckpointPatch:
        """Return a patch that restores these modules in 16 bits, to meet the KL budget."""
        patch, _, weights = self._new_patch(checkpoint)
        weights.keep_in_16_bits("kl-over-budget", modules)
        retire_recipe(patch, "kl-over-budget")
        return patch

    def sync_ignore_list(self, checkpoint: Checkpoint, earlier: CheckpointPatch) -> CheckpointPatch:
        """Return a patch that updates the ignore list of the checkpoint that `earlier` wrote."""
        patch, module_map, _ = self._new_patch(checkpoint)
        update_ignore_list(patch, module_map, earlier.changes[-1].finding, earlier.kept_in_16_bits)
        return patch

    def _new_patch(self, checkpoint: Checkpoint) -> tuple[CheckpointPatch, ModuleMap, WeightFixer]:
        patch = CheckpointPatch(checkpoint)
        module_map = module_map_of(checkpoint, self.reference, trusts_code=self.trusts_code)
        aligned = cache(partial(self.align_reference, module_map))
        return patch, module_map, WeightFixer(patch, module_map, aligned, self._tried)

    def _add_fix(
        self,
        fix: str,
        finding: Finding,
        results: Results,
        patch: CheckpointPatch,
        module_map: ModuleMap,
        weights: WeightFixer,
    ) -> None:
        code, modules = finding.code, sorted(modules_named(finding), key=module_map.forward_order)
        match fix:
            case _ if fix in _CONFIG_FIXES:
                _CONFIG_FIXES[fix](patch, finding, self.reference)
            case "weights":
                weights.fix(finding, modules, results.modules)
            case "refused":
                if not unset_unused_settings(patch, module_map, code):
                    config_files.replace_rejected_config(
                        patch, finding, self.reference, module_map.format
                    )
            case "ignore-list" if _names_any(modules, uncompressed(module_map)):
                compress(patch, module_map, code)
            case "ignore-list" if modules and not module_map.is_loaded(modules[0]):
                mtp = ModuleMap(module_map.checkpoint, module_map.format, None, of_mtp_head=True)
                update_ignore_list(patch, mtp, code, ())
            case "ignore-list":
                weights.restore_partly_quantized(finding, modules)
                if not patch.kept_in_16_bits:
                    update_ignore_list(patch, module_map, code, ())
            case "keep-16-bit":
                weights.keep_in_16_bits(code, modules)
            case "unexpected-tensors":
                drop_unexpected_tensors(patch, module_map, self.reference, code, modules)
            case "mtp-head":
                weights.copy_mtp_head(finding)
            case "index":
                drop_duplicates(patch, module_map, weights.aligned, code)
                if not (patch.needs_new_index or module_map.checkpoint.duplicates):
                    patch.needs_new_index = True
                    patch.log(code, "Wrote the index again.", modules)


def _names_any(modules: list[str], projections: list[CheckpointProjection]) -> bool:
    """Whether `modules` names any of the projections. A layer's experts go by one name."""
    named = set(modules)
    return any(
        projection.name in named or projection.name.rsplit(".", 2)[0] in named
        for projection in projections
    )
