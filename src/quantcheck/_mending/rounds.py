"""One round of mends: from a report's findings to a draft."""

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cache, partial

from quantcheck._checkpoint.files import Checkpoint
from quantcheck._diagnosis.findings import mend_for, modules_named
from quantcheck._lint.run import survey_of
from quantcheck._lint.survey import Survey
from quantcheck._mending import UnmendableError, small_files
from quantcheck._mending.donor import Donor
from quantcheck._mending.draft import Draft
from quantcheck._mending.listing import relist
from quantcheck._mending.weights import Weights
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


@dataclass
class Mender:
    reference: Checkpoint | None
    # Raises UnmendableError where the reference's weights are not at hand.
    donor_for: Callable[[Survey], Donor]
    trusts_code: bool
    # By finding code: why the last round could not mend it.
    obstacles: dict[str, str] = field(default_factory=dict)
    _tried: Counter[str] = field(default_factory=Counter)

    def drafted(self, checkpoint: Checkpoint, results: Results) -> Draft:
        draft, survey, weights = self._begin(checkpoint)
        self.obstacles = {}
        wanted = [(it, mend) for it in results.findings if (mend := mend_for(it))]
        # A fault that nothing is blamed for may go with the others.
        for finding, mend in sorted(
            wanted, key=lambda it: it[0].evidence.get("blame") == "unknown"
        ):
            if draft.changes and finding.evidence.get("blame") == "unknown":
                break
            modules = sorted(modules_named(finding), key=survey.forward_order)
            try:
                if mend in _OF_SMALL_FILES:
                    _OF_SMALL_FILES[mend](draft, finding, self.reference)
                elif mend == "weights":
                    weights.mend(finding, modules, results.modules)
                else:
                    self._otherwise(mend, finding, modules, draft, survey, weights)
            except UnmendableError as error:
                self.obstacles[finding.code] = str(error)
        return draft

    def widened(self, checkpoint: Checkpoint, modules: list[str]) -> Draft:
        draft, _, weights = self._begin(checkpoint)
        weights.widen("kl-over-budget", modules)
        return draft

    def relisted(self, checkpoint: Checkpoint, earlier: Draft) -> Draft:
        """For a folder that `earlier` has written."""
        draft, survey, _ = self._begin(checkpoint)
        relist(draft, survey, earlier.changes[-1].finding, earlier.widened)
        return draft

    def _begin(self, checkpoint: Checkpoint) -> tuple[Draft, Survey, Weights]:
        draft = Draft(checkpoint)
        survey = survey_of(checkpoint, self.reference, trusts_code=self.trusts_code)
        donor = cache(partial(self.donor_for, survey))
        return draft, survey, Weights(draft, survey, donor, self._tried)

    def _otherwise(
        self,
        mend: str,
        finding: Finding,
        modules: list[str],
        draft: Draft,
        survey: Survey,
        weights: Weights,
    ) -> None:
        match mend:
            case "refused":
                small_files.refused(draft, finding, self.reference, survey.format)
            case "listing":
                weights.unmix(finding, modules)
                if not draft.widened:
                    relist(draft, survey, finding.code, ())
            case "widen":
                weights.widen(finding.code, modules)
            case "strays":
                weights.drop_strays(finding, modules)
            case "draft-head":
                weights.copy_draft_head(finding)
            case "index" if not draft.has_new_index:
                draft.has_new_index = True
                said = "Wrote the index again. Of two copies of a tensor, the one it named stays."
                draft.note(finding.code, said, modules)
