"""One round of mends: from a report's findings to a draft."""

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cache, partial

from quantcheck._checkpoint.files import Checkpoint
from quantcheck._diagnosis.findings import blame_of, mend_for, modules_named
from quantcheck._lint.run import survey_of
from quantcheck._lint.survey import Member, Survey
from quantcheck._mending import UnmendableError, small_files
from quantcheck._mending.compressing import compress, uncompressed
from quantcheck._mending.donor import Donor
from quantcheck._mending.draft import Draft
from quantcheck._mending.duplicates import drop_duplicates
from quantcheck._mending.idle_settings import unset_idle_settings
from quantcheck._mending.listing import relist
from quantcheck._mending.log import retire_recipe
from quantcheck._mending.strays import drop_strays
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
# The repairs after which the tensors are no longer those that the quantizer made.
_OF_WEIGHTS = ("weights", "draft-head", "cache")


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
        # Duplicates are settled first. A fault that nothing is blamed for may go with the others.
        wanted.sort(key=lambda pair: (pair[1] != "index", blame_of(pair[0]) == "unknown"))
        for finding, mend in wanted:
            if draft.changes and blame_of(finding) == "unknown":
                break
            modules = sorted(modules_named(finding), key=survey.forward_order)
            before = len(draft.changes)
            try:
                if mend in _OF_SMALL_FILES:
                    _OF_SMALL_FILES[mend](draft, finding, self.reference)
                elif mend == "weights":
                    weights.mend(finding, modules, results.modules)
                else:
                    self._otherwise(mend, finding, modules, draft, survey, weights)
            except UnmendableError as error:
                self.obstacles[finding.code] = str(error)
            if draft.widened or (mend in _OF_WEIGHTS and len(draft.changes) > before):
                retire_recipe(draft, finding.code)
            if mend == "index" and draft.dropped:
                # The other findings may be of a copy that is now gone.
                break
        return draft

    def widened(self, checkpoint: Checkpoint, modules: list[str]) -> Draft:
        draft, _, weights = self._begin(checkpoint)
        weights.widen("kl-over-budget", modules)
        retire_recipe(draft, "kl-over-budget")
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
                if not unset_idle_settings(draft, survey, finding.code):
                    small_files.refused(draft, finding, self.reference, survey.format)
            case "listing" if _names_any(modules, uncompressed(survey)):
                compress(draft, survey, finding.code)
            case "listing" if modules and not survey.is_loaded(modules[0]):
                head = Survey(survey.checkpoint, survey.format, None, of_mtp_head=True)
                relist(draft, head, finding.code, ())
            case "listing":
                weights.unmix(finding, modules)
                if not draft.widened:
                    relist(draft, survey, finding.code, ())
            case "widen":
                weights.widen(finding.code, modules)
            case "strays":
                drop_strays(draft, survey, self.reference, finding.code, modules)
            case "draft-head":
                weights.copy_draft_head(finding)
            case "index":
                drop_duplicates(draft, survey, weights.donor, finding.code)
                if not (draft.has_new_index or survey.checkpoint.duplicates):
                    draft.has_new_index = True
                    draft.note(finding.code, "Wrote the index again.", modules)


def _names_any(modules: list[str], members: list[Member]) -> bool:
    """A layer's experts go by one name."""
    named = set(modules)
    return any(member.name in named or member.name.rsplit(".", 2)[0] in named for member in members)
