"""The engine and hardware of one run, and the steps that `compare` and `smoke` share."""

from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from quantcheck._checkpoint.files import Checkpoint
from quantcheck._checkpoint.hashes import file_hashes
from quantcheck._diagnosis import reruns
from quantcheck._diagnosis.case import Case, Draft
from quantcheck._diagnosis.engine import crash_finding
from quantcheck._diagnosis.rules import Diagnosis, diagnose
from quantcheck._engines.discovery import Hardware, choose_engine, find_hardware
from quantcheck._measure.job import EngineFailedError, Job, Task, run_job
from quantcheck._options import EngineFlags, EngineName, Preset
from quantcheck._prompts.rows import Prompt
from quantcheck._recording.manifest import Manifest
from quantcheck._recording.store import cache_folder
from quantcheck._render.progress import showing_progress
from quantcheck._schema.measurements import Crash, Measurements
from quantcheck._schema.report import Model


@dataclass(frozen=True, slots=True)
class Bench:
    engine: EngineName
    # vLLM was wanted if it was there, and it is not.
    fell_back: bool
    hardware: Hardware
    shows_progress: bool
    uses_cache: bool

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

    def run(self, title: str, job: Job) -> Measurements:
        with showing_progress(title, enabled=self.shows_progress) as update:
            return run_job(job, cache_folder() / "logs", update)

    def identify(self, title: str, checkpoint: Checkpoint, flags: EngineFlags) -> Model:
        memo: Path | None = cache_folder() / "hashes" if self.uses_cache else None
        with showing_progress(title, enabled=self.shows_progress) as update:
            files = file_hashes(checkpoint, memo, lambda n, of: update("hashing files", n / of))
        return Model(
            source=checkpoint.source, revision=checkpoint.revision, files=files, flags=flags.shown()
        )


def set_up(engine: str, *, progress: bool, no_cache: bool = False) -> Bench:
    chosen = choose_engine(engine)
    fell_back = engine == "auto" and chosen != "vllm"
    return Bench(chosen, fell_back, find_hardware(), progress, not no_cache)


@dataclass(frozen=True, slots=True)
class Examination:
    """QUANT on the bench: its job can be run again under other flags."""

    bench: Bench
    job: Job
    checkpoint: Checkpoint
    manifest: Manifest | None = None
    max_kl: float | None = None

    def measure(self, flags: EngineFlags, title: str = "quantized") -> Measurements:
        return self.bench.run(title, self.job.model_copy(update={"flags": flags}))

    def diagnose(self, measured: Measurements, flags: EngineFlags) -> Diagnosis:
        case = Case(measured, self.checkpoint, flags, self.job.prompts, self.manifest)
        return diagnose(case, self.max_kl)

    def test_remedies(self, diagnosis: Diagnosis) -> None:
        """Run again without each suspected flag. A rerun that crashes verifies nothing."""
        tried: list[reruns.Remedy] = []
        while remedy := reruns.next_remedy(diagnosis, tried):
            tried.append(remedy)
            with suppress(EngineFailedError):
                measured = self.measure(remedy.flags, f"rerun to test the {remedy.suspect}")
                reruns.apply_rerun(diagnosis, remedy, self.diagnose(measured, remedy.flags))

    def explain_crash(self, crash: Crash) -> Draft:
        draft = crash_finding(crash, self.bench.engine)
        if plain := reruns.without_extras(self.job.flags):
            with suppress(EngineFailedError):
                self.measure(plain, "rerun to test the flags")
                reruns.blame_flags(draft, self.job.flags)
        return draft
