"""The engine and hardware of one run."""

from contextlib import AbstractContextManager
from dataclasses import dataclass

from quantcheck._checkpoint.files import Checkpoint
from quantcheck._checkpoint.hashes import Hashes
from quantcheck._engines.discovery import Hardware, choose_engine, find_hardware
from quantcheck._engines.registry import AUTO, capabilities_of, default_engine
from quantcheck._options.flags import EngineFlags
from quantcheck._options.presets import Preset
from quantcheck._progress import showing_progress
from quantcheck._prompts.rows import Prompt
from quantcheck._recording.cache import cache_folder
from quantcheck._runner.engine_process import prewarmed, run_job
from quantcheck._runner.job import EngineFailedError, Job, Task
from quantcheck._runner.process import Startup
from quantcheck._schema.engines import Capabilities
from quantcheck._schema.measurements import Measurements


@dataclass(frozen=True, slots=True)
class EngineRunner:
    engine: str
    # `--engine auto` took another engine, because the default one is not installed.
    fell_back: bool
    hardware: Hardware
    shows_progress: bool
    uses_cache: bool
    hashes: Hashes

    @property
    def capabilities(self) -> Capabilities:
        return capabilities_of(self.engine)

    @property
    def on_cpu(self) -> bool:
        return not self.hardware.gpu_bytes and self.hardware.main_bytes is not None

    def job(
        self,
        task: Task,
        model: Checkpoint,
        flags: EngineFlags,
        preset: Preset,
        prompts: list[Prompt],
    ) -> Job:
        return Job(
            task=task,
            engine=self.engine,
            on_cpu=self.on_cpu,
            source=model.source,
            folder=model.folder,
            flags=flags,
            preset=preset,
            prompts=prompts,
        )

    def prewarmed(self, flags: EngineFlags) -> AbstractContextManager[None]:
        return prewarmed(
            Startup(self.engine, self.on_cpu, flags.is_on_one_machine, flags.environment)
        )

    def run(self, title: str, job: Job) -> Measurements:
        """Run a job in a child process. If it runs out of GPU memory, try again with more."""
        try:
            with showing_progress(title, enabled=self.shows_progress) as update:
                return run_job(job, cache_folder() / "logs", update)
        except EngineFailedError as failure:
            can_take_more = capabilities_of(job.engine).reserves_gpu_memory and not (
                job.on_cpu or job.flags.gpu_memory_utilization or job.takes_default_memory
            )
            if failure.crash.kind != "out-of-memory" or not can_take_more:
                raise
        again = job.model_copy(update={"takes_default_memory": True})
        return self.run(f"{title}, with more memory", again)


def set_up(
    engine: str | None, *, progress: bool, no_cache: bool = False, flags: EngineFlags | None = None
) -> EngineRunner:
    """Choose the engine and find the hardware. The variables in `flags` may choose the GPUs."""
    engine = engine or AUTO
    chosen = choose_engine(engine)
    fell_back = engine == AUTO and chosen is not default_engine()
    hashes = Hashes(None if no_cache else cache_folder() / "hashes")
    hardware = find_hardware(flags.environment if flags else ())
    return EngineRunner(chosen.name, fell_back, hardware, progress, not no_cache, hashes)
