"""QUANT in the engine: measured, diagnosed, run again under other flags, and reported."""

from contextlib import suppress
from dataclasses import dataclass

from quantcheck._checkpoint.files import Checkpoint
from quantcheck._diagnosis import figures, linted, reruns, verdict
from quantcheck._diagnosis.case import Case
from quantcheck._diagnosis.engine import (
    crash_finding,
    engine_notices,
    placement_notices,
    skip_reason,
)
from quantcheck._diagnosis.rules import Diagnosis, diagnose
from quantcheck._measure.job import EngineFailedError, Job
from quantcheck._options import EngineFlags
from quantcheck._recording.store import Recording
from quantcheck._report import Report
from quantcheck._schema.measurements import Crash, Measurements
from quantcheck._workflows.bench import Bench
from quantcheck._workflows.outcome import Outcome


@dataclass(frozen=True, slots=True)
class Examination:
    bench: Bench
    job: Job
    checkpoint: Checkpoint
    outcome: Outcome
    recording: Recording | None = None

    def measure(self, flags: EngineFlags, title: str = "quantized") -> Measurements:
        try:
            return self.bench.run(title, self.job.model_copy(update={"flags": flags}))
        finally:
            if self.recording:
                self.recording.require_unchanged()

    def diagnose(self, measured: Measurements, flags: EngineFlags) -> Diagnosis:
        manifest = self.recording.manifest if self.recording else None
        case = Case(measured, self.checkpoint, flags, self.job.prompts, manifest)
        return diagnose(case, self.outcome.settings.gate.max_kl)

    def test_remedies(self, diagnosis: Diagnosis) -> None:
        """Run again without each suspected flag. A rerun that crashes verifies nothing."""
        tried: list[reruns.Remedy] = []
        while remedy := reruns.next_remedy(diagnosis, tried):
            tried.append(remedy)
            with suppress(EngineFailedError):
                measured = self.measure(remedy.flags, f"rerun to test the {remedy.suspect}")
                reruns.apply_rerun(diagnosis, remedy, self.diagnose(measured, remedy.flags))

    def report_crash(self, crash: Crash) -> Report:
        if crash.kind != "crash":
            return self.outcome.stopped(skip_reason(crash, "QUANT"))
        draft = crash_finding(crash, self.bench.engine)
        if plain := reruns.without_extras(self.job.flags):
            with suppress(EngineFailedError):
                self.measure(plain, "rerun to test the flags")
                reruns.blame_flags(draft, self.job.flags)
        linted.explain_crash(draft, self.outcome.linted)
        return self.outcome.stopped("the engine crashed", draft)

    def report(self, diagnosis: Diagnosis) -> Report:
        outcome, case, info = self.outcome, diagnosis.case, diagnosis.case.measured.engine
        loaded = {"dtype": info.dtype, "implementation": info.implementation}
        outcome.run |= info.model_dump(
            include={"version", "device", "dtype", "kv_cache_dtype", "kernels", "emulated"}
        )
        outcome.run |= {
            "quantized": outcome.run["quantized"].model_copy(update=loaded),
            "format": str(case.declared.narrowest),
            "basis": case.measured.basis.kind if case.manifest else None,
        }
        outcome.skipped |= diagnosis.skipped
        is_judged = info.name == "vllm" and info.version.startswith(
            f"{outcome.run['vllm_version']}."
        )
        drafts = linted.merged(
            diagnosis.drafts, outcome.linted, case.naming.module, loaded=is_judged
        )
        drafts += engine_notices(info, fell_back=self.bench.fell_back)
        drafts += placement_notices(outcome.run.get("reference"))
        return outcome.finish(
            verdict.findings(drafts, case.naming.module, outcome.settings.gate),
            first_divergent=verdict.first_divergent(drafts, case.order, case.naming.module),
            logits=diagnosis.logits,
            generations=diagnosis.generations,
            behaviours=diagnosis.behaviours,
            **figures.tables(case, diagnosis.attribution),
        )
