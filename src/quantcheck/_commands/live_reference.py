"""A reference whose weights are on this machine: place it, run it, and cache its recording."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from quantcheck._checkpoint.dtypes import published_dtype
from quantcheck._checkpoint.files import Checkpoint, read_checkpoint
from quantcheck._checkpoint.hashes import fingerprint, settings_hashes
from quantcheck._checkpoint.served import as_served, locate_served
from quantcheck._checks import registry
from quantcheck._checks.crashes import skip_reason
from quantcheck._checks.steps import OwnRun, ReferenceEngine
from quantcheck._commands.background import in_background
from quantcheck._commands.run_info import describe_model
from quantcheck._commands.settings import Settings, preset_of, prompts_of
from quantcheck._commands.task_suite import load_suite
from quantcheck._engines.discovery import installed_versions
from quantcheck._errors import (
    NoReferenceError,
    QuantcheckError,
    UnmeasurableError,
    blaming_the_reference,
)
from quantcheck._options.declared import TaskOptions
from quantcheck._options.flags import EngineFlags
from quantcheck._prompts.rows import Prompt
from quantcheck._prompts.sources import source_name
from quantcheck._prompts.templates import template_from_flags
from quantcheck._recording.cache import cached_recording, recordings_folder
from quantcheck._recording.manifest import Sequence
from quantcheck._recording.store import Recording
from quantcheck._runner.engine_runner import EngineRunner
from quantcheck._runner.job import EngineFailedError, Job, Task
from quantcheck._runner.preflight import memory
from quantcheck._runner.preflight.flags import require_usable
from quantcheck._runner.preflight.images import with_vision_prompts
from quantcheck._runner.preflight.placement import place_reference
from quantcheck._runner.preflight.traffic import with_traffic_prompts
from quantcheck._schema.measurements import Crash, Measurements
from quantcheck._schema.report import Model
from quantcheck._scratch import scratch_folder

if TYPE_CHECKING:
    from quantcheck._tasks.suite import TaskSuite

# Raise this when a change to the passes makes earlier recordings hold something else.
_METHOD = 7


class LiveReference:
    """A reference that can be run. `RecordedReference` has the same interface."""

    def __init__(self, source: str, runner: EngineRunner, settings: Settings[Any]) -> None:
        options, flags = settings.options, settings.ref_flags
        self.preset, self.prompts_source = preset_of(options), source_name(options.prompts)
        prompts = prompts_of(options, self.preset)
        with blaming_the_reference():
            located = locate_served(source, flags)
            self.checkpoint: Checkpoint = read_checkpoint(located)
        flags = replace(flags, dtype=flags.dtype or published_dtype(self.checkpoint))
        require_usable(flags, runner.engine, self.checkpoint)
        self._placement = placement = place_reference(
            self.checkpoint, flags, runner.engine, runner.hardware
        )
        self.shortage, self._runner = placement.shortage, replace(runner, engine=placement.engine)
        with blaming_the_reference():
            both, disk_offload = (flags, settings.flags), placement.disk_offload
            prompts = with_vision_prompts(
                prompts, self.preset, self.checkpoint, *both, disk_offload=disk_offload
            )
        prompts = memory.fit_prompts(
            prompts,
            self.checkpoint,
            placement.flags,
            placement.engine,
            runner.hardware,
            disk_offload=disk_offload,
        )
        self.prompts = with_traffic_prompts(
            prompts, options, self.preset, self.checkpoint, placement.flags
        )
        self.tasks: TaskSuite | None = None
        # The report's description of the reference, before its files are hashed.
        self.named = describe_model(self.checkpoint, placement.flags)

    def load_tasks(self, options: TaskOptions) -> None:
        """Load the tasks that the options name. The recording then holds the replies to them."""
        if options.tasks and self._placement.disk_offload:
            raise QuantcheckError(
                "The reference runs with disk offload, which is too slow for --tasks. Record it "
                "with them on a machine that it fits."
            )
        shows = self._runner.shows_progress
        self.tasks = load_suite(
            options, self.checkpoint, self._placement.flags, shows_progress=shows
        )

    def served(self, flags: EngineFlags) -> Checkpoint:
        """Return the checkpoint as `vllm serve` would load it under these flags."""
        return as_served(self.checkpoint, flags)

    def identify(self) -> Model:
        """Describe the reference with its files' hashes, which are known after `recording`."""
        with self._hashing() as files:
            return self.named.model_copy(
                update={"files": files(), "streamed": self._placement.disk_offload}
            )

    @contextmanager
    def recording(
        self, next_flags: EngineFlags | None = None, next_context: int | None = None
    ) -> Iterator[Recording]:
        """Yield the reference's recording, from the cache or from a new run.

        QUANT's flags and context are validated before the reference's engine starts. Raises
        NoReferenceError if the machine is at fault, and QuantcheckError if REF is.
        """
        if self.shortage:
            raise NoReferenceError(self.shortage)
        runner, job = self._runner, self.job("record", self.prompts)
        job.identity, job.next_context, job.next_flags = self.named, next_context, next_flags
        job.task_requests = self.tasks.requests if self.tasks else []
        with ExitStack() as stack:
            root = recordings_folder()
            if not runner.uses_cache:
                root = stack.enter_context(scratch_folder()) / "recordings"
            key, record = _cache_key(job, self.checkpoint, runner), partial(self._record, job)
            with self._hashing() as files:
                found = stack.enter_context(cached_recording(root, key, files, record))
            yield found

    def _hashing(self) -> AbstractContextManager[Callable[[], dict[str, str]]]:
        work = partial(self._runner.hashes.by_name, self.checkpoint)
        return in_background(work, "reference", shows_progress=self._runner.shows_progress)

    def job(self, task: Task, prompts: list[Prompt]) -> Job:
        job = self._runner.job(task, self.checkpoint, self._placement.flags, self.preset, prompts)
        return job.model_copy(update={"disk_offload": self._placement.disk_offload})

    def follow(self, sequences: list[Sequence], folder: Path) -> None:
        """Teacher-force the reference on another model's text, and store its hidden states."""
        job = self.job("follow", []).model_copy(update={"followed": sequences, "recording": folder})
        if failed := self._run(job).checks.get("logits"):
            raise UnmeasurableError(failed.reason)

    def run_alone(self, own: OwnRun, recording: Path | None) -> Measurements | Crash | None:
        """Run the reference for one check. Returns None if its engine lacks that mode."""
        if own.mode not in self._runner.capabilities.modes:
            return None
        job = self.job("check", self.prompts).model_copy(update={"recording": recording})
        try:
            return self._runner.run(own.title, job_for(own, job))
        except EngineFailedError as failure:
            return failure.crash

    def _record(self, job: Job, folder: Path) -> None:
        engine = ReferenceEngine(
            self._runner.capabilities,
            job.flags,
            job.preset,
            lambda own: self._run(job_for(own, job)),
        )
        manifest_keys: dict[str, Any] = {}
        for step in registry.in_dependency_order("workflow", "before_recording"):
            manifest_keys |= step(engine)
        self._run(job.model_copy(update={"recording": folder, "recorded": manifest_keys}))

    def _run(self, job: Job) -> Measurements:
        try:
            return self._runner.run("reference", job)
        except EngineFailedError as failure:
            if (crash := failure.crash).kind != "crash":
                raise NoReferenceError(skip_reason(crash, "The reference")) from None
            raise QuantcheckError(
                f"The reference {job.source} crashed while {crash.stage}: {crash.error} "
                f"The log is {crash.log}"
            ) from None


def job_for(own: OwnRun, job: Job) -> Job:
    """Return the job of one check's own run, for the same model and flags as `job`."""
    update: dict[str, Any] = {"task": "check", "check": own.folder, "mode": own.mode}
    update["task_requests"] = []
    if own.prompts is not None:
        update |= {"prompts": own.prompts, "recording": None}
    return job.model_copy(update=update)


def _cache_key(job: Job, reference: Checkpoint, runner: EngineRunner) -> dict[str, Any]:
    return {
        "method": _METHOD,
        "weights": fingerprint(reference),
        "flags": job.flags.cache_key,
        "chat_template": template_from_flags(job.flags),
        "flagged_files": [settings_hashes(Path(folder)) for _, folder in job.flags.folders],
        "preset": job.preset.model_dump(),
        "prompts": [prompt.model_dump(exclude={"origin"}) for prompt in job.prompts],
        "tasks": sorted(request.digest for request in job.task_requests),
        "engine": job.engine,
        "streamed": job.disk_offload,
        "versions": installed_versions(job.engine),
        "hardware": runner.hardware.name,
    }
