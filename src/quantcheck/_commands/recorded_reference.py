"""A folder from `quantcheck record`, used in place of the reference."""

from collections.abc import Iterator
from contextlib import contextmanager
from itertools import pairwise
from pathlib import Path
from typing import TYPE_CHECKING, Any

from quantcheck._checkpoint.files import Checkpoint
from quantcheck._checkpoint.locate import REFERENCE_FOLDER, is_recording
from quantcheck._checkpoint.served import as_served
from quantcheck._checkpoint.weightless import read_weightless
from quantcheck._checks.steps import OwnRun
from quantcheck._commands.settings import prompts_of
from quantcheck._commands.task_suite import load_suite
from quantcheck._errors import DamagedFileError, QuantcheckError
from quantcheck._options.declared import CompareOptions, RepairOptions
from quantcheck._options.flags import EngineFlags
from quantcheck._prompts.image_prompts import with_image_column
from quantcheck._prompts.rows import Prompt
from quantcheck._recording.store import Recording, open_recording
from quantcheck._schema.report import Model

if TYPE_CHECKING:
    from quantcheck._tasks.suite import TaskSuite

# The prefixes of the files that each use reads.
FOR_LINT = (f"{REFERENCE_FOLDER}/",)
FOR_A_SERVER = (*FOR_LINT, "head.", "hidden-", "check-logits.")


class RecordedReference:
    shortage = None

    def __init__(self, source: str, within: tuple[str, ...]) -> None:
        """Open a recording, and verify the files whose names start with one of `within`."""
        folder, self._source = Path(source).expanduser().resolve(), source
        try:
            self._recording = open_recording(folder, within=within, was_cached=True)
            manifest = self._recording.manifest
            if f"{REFERENCE_FOLDER}/config.json" not in manifest.files:
                raise QuantcheckError(
                    f"{source} is one of the cache's own recordings, which can't replace the "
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
        self.tasks: TaskSuite | None = None

    def load_tasks(self, options: CompareOptions) -> None:
        """Load the tasks that the options name, and refuse any that it holds no replies for."""
        recorded = dict(pairwise(self.named.flags)).get("--max-model-len")
        flags = EngineFlags().changed(
            {"max_model_len": recorded, "trust_remote_code": options.trust_remote_code}
        )
        self.tasks = load_suite(options, self.checkpoint, flags, shows_progress=options.progress)
        manifest = self._recording.manifest
        for name, requests in self.tasks.by_task.items() if self.tasks else ():
            if missing := sum(one.digest not in manifest.task_replies for one in requests):
                what = "without" if missing == len(requests) else "with fewer or other items of"
                raise self._mismatch(f"{what} the task {name}")

    def require_matching(self, options: CompareOptions | RepairOptions) -> None:
        """Refuse options that differ from the recording's. Those left out come from it."""
        if options.ref_args:
            raise QuantcheckError(f"--ref-args can't change {self._source}, which is a recording.")
        for flag, asked_for, kept in (
            ("--preset", options.preset, self.preset.name),
            ("--max-new-tokens", options.max_new_tokens, self.preset.max_new_tokens),
        ):
            if asked_for not in (None, kept):
                raise self._mismatch(f"with {flag} {kept}, and this run asks for {asked_for}")
        parts = (options.prompts_split, options.prompts_column, options.chat_template_kwargs)
        if options.prompts is None and not any(parts):
            return
        # Built-in prompts were added to the user's own, for the image check, and traffic prompts
        # to the built-in ones.
        own_prompts = [
            prompt
            for prompt in self.prompts
            if not (prompt.is_builtin and (prompt.images or options.prompts is not None))
            and not prompt.traffic
        ]
        has_images = any(prompt.images for prompt in own_prompts)
        asked = [
            with_image_column(prompt, has_vision=has_images)
            for prompt in prompts_of(options, self.preset)
        ]
        if _contents(asked) != _contents(own_prompts):
            raise self._mismatch(
                f"on other prompts ({len(self.prompts):,} from {self.prompts_source}) than this "
                "run asks for"
            )

    def served(self, _: EngineFlags) -> Checkpoint:
        """Return the checkpoint under the flags that it was recorded with."""
        # The recording already holds the files that any other flag named.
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
