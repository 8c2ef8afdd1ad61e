"""A report, filled in as a run gets further."""

import os
import time
from datetime import UTC, datetime
from importlib.metadata import version
from pathlib import Path
from typing import Any

from quantcheck._diagnosis import verdict
from quantcheck._diagnosis.case import Draft
from quantcheck._errors import DamagedFileError
from quantcheck._files import require_safe_outputs
from quantcheck._options import Preset
from quantcheck._prompts.rows import Prompt
from quantcheck._prompts.sources import source_name
from quantcheck._recording.store import Recording
from quantcheck._report import Report
from quantcheck._schema import sites
from quantcheck._schema.names import CHECKS, ENGINE_CHECKS
from quantcheck._schema.report import Finding, Model, Parallel, Results, Run
from quantcheck._workflows.settings import PathLike, Settings


class Outcome:
    def __init__(
        self,
        words: list[str],
        source: str,
        settings: Settings,
        *,
        json: PathLike | None,
        html: PathLike | None,
        markdown: PathLike | None,
    ) -> None:
        """`words` is the command and its arguments, less the options that `settings` holds."""
        chosen = settings.chosen
        inputs = {
            "the prompts": chosen.prompts,
            "the baseline": chosen.baseline,
            "the policy": chosen.path,
        }
        require_safe_outputs(
            {"--json": json, "--html": html, "--markdown": markdown},
            {Path(it): name for name, it in inputs.items() if isinstance(it, str | os.PathLike)},
        )
        self._files = (
            (Report.save, json),
            (Report.save_html, html),
            (Report.save_markdown, markdown),
        )
        self.words, self.settings = words, settings
        self._started = time.monotonic()
        # Fields of Run.
        self.run: dict[str, Any] = {"quantized": Model(source=source)}
        # check name: why it does not apply, or could not run
        self.not_applicable: dict[str, str] = {}
        self.skipped: dict[str, str] = {}
        # What lint found.
        self.linted: list[Draft] = []
        self.parallel: list[Parallel] = []

    def load_prompts(self) -> list[Prompt]:
        preset = self.settings.preset
        prompts = self.settings.prompts(preset)
        self.note_prompts(source_name(self.settings.chosen.prompts), prompts, preset)
        return prompts

    def note_prompts(self, source: str, prompts: list[Prompt], preset: Preset) -> None:
        self.run["prompts"] = {
            "source": source,
            "count": len(prompts),
            "preset": preset.name,
            "max_new_tokens": preset.max_new_tokens,
        }

    def note_recording(self, recording: Recording) -> None:
        info = recording.manifest.engine
        loaded = info.model_dump(include={"dtype", "implementation", "device"})
        loaded["engine"] = f"{info.name} {info.version}"
        self.run["reference"] = self.run["reference"].model_copy(update=loaded)
        self.run["reference_cached"] = recording.was_cached
        if not recording.manifest.has_experts:
            self.not_applicable["experts"] = "the model has no routed experts"

    def stopped(self, reason: str, *drafts: Draft) -> Report:
        """No engine measured anything. Without a failing finding, that is inconclusive."""
        self.skipped |= dict.fromkeys(ENGINE_CHECKS, reason)
        return self.unmeasured(*drafts)

    def damaged(self, error: DamagedFileError) -> Report:
        self.skipped |= dict.fromkeys(CHECKS, "its files are damaged")
        fix = "Copy, download or export the checkpoint again."
        return self.unmeasured(Draft("damaged-file", "fail", str(error), fix))

    def unmeasured(self, *drafts: Draft, **tables: Any) -> Report:
        """Only lint's findings have places, and they name their own modules."""
        every = [*drafts, *self.linted]
        first = verdict.first_divergent(every, sites.forward_order, str)
        found = verdict.findings(every, str, self.settings.gate)
        return self.finish(found, first_divergent=first, **tables)

    def finish(self, findings: list[Finding], **tables: Any) -> Report:
        gate = self.settings.gate
        checks = verdict.checks(self.skipped, self.not_applicable, gate)
        run = Run(
            quantcheck=version("quantcheck"),
            created=datetime.now(UTC).isoformat(timespec="seconds"),
            seconds=round(time.monotonic() - self._started, 1),
            strict=gate.strict,
            max_kl=gate.max_kl,
            allow=list(gate.allow),
            command=["quantcheck", *self.words, *self.settings.words()],
            **self.run,
        )
        report = Report(
            Results(
                command=self.words[0],
                verdict=verdict.verdict(findings, checks),
                findings=findings,
                checks=checks,
                parallel=self.parallel,
                run=run,
                **tables,
            )
        )
        for save, path in self._files:
            if path is not None:
                save(report, path)
        return report
