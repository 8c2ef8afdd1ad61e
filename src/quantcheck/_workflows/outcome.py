"""A report, filled in as a run gets further."""

import os
import time
from collections.abc import Sequence
from datetime import UTC, datetime
from importlib.metadata import version
from pathlib import Path
from typing import Any

from quantcheck._diagnosis import figures, verdict
from quantcheck._diagnosis.case import Draft
from quantcheck._diagnosis.engine import engine_notices, skip_reason
from quantcheck._diagnosis.rules import Diagnosis
from quantcheck._errors import DamagedFileError, QuantcheckError
from quantcheck._files import require_writable
from quantcheck._options import Gate, Preset
from quantcheck._prompts.rows import Prompt
from quantcheck._prompts.sources import PromptSource, source_name
from quantcheck._report import Report
from quantcheck._schema.measurements import Crash
from quantcheck._schema.names import CHECKS
from quantcheck._schema.report import Finding, Model, Results, Run
from quantcheck._workflows.bench import Examination


def gate(max_kl: float | None, strict: bool, allow: str | Sequence[str]) -> Gate:
    return Gate(max_kl, strict, (allow,) if isinstance(allow, str) else tuple(allow))


class Outcome:
    def __init__(
        self, command: str, source: str, gate: Gate, json: str | os.PathLike[str] | None
    ) -> None:
        if json is not None:
            require_writable(Path(json).expanduser())
        self._command, self._gate, self._json = command, gate, json
        self._started = time.monotonic()
        # Fields of Run.
        self.run: dict[str, Any] = {"quantized": Model(source=source)}
        # check name: why it does not apply
        self.not_applicable: dict[str, str] = {}

    def note_prompts(self, source: PromptSource, prompts: list[Prompt], preset: Preset) -> None:
        if self._json is not None and isinstance(source, str | os.PathLike):
            report, read = (Path(it).expanduser().resolve() for it in (self._json, source))
            if report == read:
                raise QuantcheckError(f"--json would overwrite the prompts in {source}.")
        self.run["prompts"] = {
            "source": source_name(source),
            "count": len(prompts),
            "preset": preset.name,
            "max_new_tokens": preset.max_new_tokens,
        }

    def diagnosed(self, diagnosis: Diagnosis, *, fell_back: bool) -> Report:
        case, info = diagnosis.case, diagnosis.case.measured.engine
        loaded = {"dtype": info.dtype, "implementation": info.implementation}
        declared = case.declared
        self.run |= info.model_dump(
            include={"version", "device", "dtype", "kv_cache_dtype", "kernels", "emulated"}
        )
        self.run |= {
            "quantized": self.run["quantized"].model_copy(update=loaded),
            "format": str(declared.narrowest),
            "basis": case.measured.basis.kind if case.manifest else None,
        }
        placed = (draft.sites[0] for draft in diagnosis.drafts if draft.blame and draft.sites)
        first = min(placed, key=case.order, default=None)
        drafts = [*diagnosis.drafts, *engine_notices(info, fell_back=fell_back)]
        return self.finish(
            verdict.findings(drafts, case.naming.module, self._gate),
            diagnosis.skipped,
            first_divergent=first and verdict.location(first, case.naming.module),
            logits=diagnosis.logits,
            generations=diagnosis.generations,
            **figures.tables(case, diagnosis.attribution),
        )

    def stopped(self, reason: str, draft: Draft | None = None) -> Report:
        """Nothing could be measured. Without a failing finding, that is inconclusive."""
        return self.unplaced([draft] if draft else [], dict.fromkeys(CHECKS, reason))

    def damaged(self, error: DamagedFileError) -> Report:
        fix = "Copy, download or export the checkpoint again."
        return self.stopped("its files are damaged", Draft("damaged-file", "fail", str(error), fix))

    def engine_failed(self, crash: Crash, examination: Examination) -> Report:
        if crash.kind != "crash":
            return self.stopped(skip_reason(crash, "QUANT"))
        return self.stopped("the engine crashed", examination.explain_crash(crash))

    def unplaced(self, drafts: list[Draft], skipped: dict[str, str], **tables: Any) -> Report:
        return self.finish(verdict.findings(drafts, str, self._gate), skipped, **tables)

    def finish(self, findings: list[Finding], skipped: dict[str, str], **tables: Any) -> Report:
        checks = verdict.checks(skipped, self.not_applicable, self._gate)
        run = Run(
            quantcheck=version("quantcheck"),
            created=datetime.now(UTC).isoformat(timespec="seconds"),
            seconds=round(time.monotonic() - self._started, 1),
            strict=self._gate.strict,
            max_kl=self._gate.max_kl,
            allow=list(self._gate.allow),
            **self.run,
        )
        report = Report(
            Results(
                command=self._command,
                verdict=verdict.verdict(findings, checks),
                findings=findings,
                checks=checks,
                run=run,
                **tables,
            )
        )
        if self._json is not None:
            report.save(self._json)
        return report
