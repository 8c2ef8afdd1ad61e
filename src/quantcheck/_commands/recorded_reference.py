"""A folder from `quantcheck record`, standing in for the reference."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from quantcheck._checkpoint.files import Checkpoint
from quantcheck._checkpoint.locate import REFERENCE_FOLDER, is_recording
from quantcheck._checkpoint.served import as_served
from quantcheck._checkpoint.weightless import read_weightless
from quantcheck._checks.steps import OwnRun
from quantcheck._commands.settings import prompts_of
from quantcheck._errors import DamagedFileError, QuantcheckError
from quantcheck._options.declared import CompareOptions, RepairOptions
from quantcheck._options.flags import EngineFlags
from quantcheck._prompts.image_prompts import with_its_column
from quantcheck._prompts.rows import Prompt
from quantcheck._recording.store import Recording, open_recording
from quantcheck._schema.report import Model

# How the names start of the files that each use reads.
FOR_LINT = (f"{REFERENCE_FOLDER}/",)
FOR_A_SERVER = (*FOR_LINT, "head.", "hidden-")


class RecordedReference:
    shortage = None

    def __init__(self, source: str, within: tuple[str, ...]) -> None:
        """Only the files whose names start with one of `within` are checked."""
        folder, self._source = Path(source).expanduser().resolve(), source
        try:
            self._recording = open_recording(folder, within=within, was_cached=True)
            manifest = self._recording.manifest
            if f"{REFERENCE_FOLDER}/config.json" not in manifest.files:
                raise QuantcheckError(
                    f"{source} is one of the cache's own recordings, which can't stand in for the "
                    "reference. Make one that can with `quantcheck record`."
                )
            self.named = manifest.reference
            self.checkpoint: Checkpoint = read_weightless(
                folder / REFERENCE_FOLDER, self.named.source, self.named.revision
            )
        except DamagedFileError as error:
            # That error would be a verdict on QUANT.
            raise QuantcheckError(str(error)) from None
        self.prompts, self.preset = manifest.prompts, manifest.preset
        self.prompts_source = manifest.prompts_source

    def require_matching(self, chosen: CompareOptions | RepairOptions) -> None:
        """Options that are left out come from the recording. Those that are given must agree."""
        if chosen.ref_args:
            raise QuantcheckError(f"--ref-args can't change {self._source}, which is a recording.")
        for flag, given, kept in (
            ("--preset", chosen.preset, self.preset.name),
            ("--max-new-tokens", chosen.max_new_tokens, self.preset.max_new_tokens),
        ):
            if given not in (None, kept):
                raise self._mismatch(f"with {flag} {kept}, and this run asks for {given}")
        parts = (chosen.prompts_split, chosen.prompts_column, chosen.chat_template_kwargs)
        if chosen.prompts is None and not any(parts):
            return
        # What is built in was added to the user's own, for pictures' sake.
        recorded = [
            it
            for it in self.prompts
            if not (it.cut_to and (it.images or chosen.prompts is not None))
        ]
        has_images = any(it.images for it in recorded)
        asked = [with_its_column(it, reads_it=has_images) for it in prompts_of(chosen, self.preset)]
        if _contents(asked) != _contents(recorded):
            raise self._mismatch(
                f"on other prompts ({len(self.prompts):,} from {self.prompts_source}) than this "
                "run asks for"
            )

    def served(self, _: EngineFlags) -> Checkpoint:
        """Its checkpoint under the flags that it was recorded with."""
        # Its files are those that the other flags named.
        in_place = ("--hf-overrides", "--override-generation-config")
        return as_served(self.checkpoint, EngineFlags(extra=tuple(self.named.flags)).only(in_place))

    def identify(self) -> Model:
        return self.named

    @contextmanager
    def recording(
        self, next_flags: EngineFlags | None = None, next_context: int | None = None
    ) -> Iterator[Recording]:
        yield self._recording

    def run_alone(self, own: OwnRun, recording: Path | None) -> None:
        """Run nothing, since a recording has no weights."""

    def _mismatch(self, how: str) -> QuantcheckError:
        return QuantcheckError(
            f"{self._source} was recorded {how}. Leave that out of the options and the policy, or "
            "record it again."
        )


def names_a_recording(source: str) -> bool:
    return bool(source.strip()) and is_recording(Path(source).expanduser())


def _contents(prompts: list[Prompt]) -> list[dict[str, Any]]:
    return [prompt.model_dump(exclude={"origin", "kind", "cut_to"}) for prompt in prompts]
