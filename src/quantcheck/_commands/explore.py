"""explore: both models kept loaded, for one question after another."""

import os
import weakref
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from typing import Any, Self, TypeVar

from pydantic import BaseModel

from quantcheck._checkpoint.files import Checkpoint, read_checkpoint
from quantcheck._checkpoint.ignore_lists import entries_in
from quantcheck._checkpoint.served import locate_served
from quantcheck._commands.live_reference import LiveReference
from quantcheck._commands.recorded_reference import names_a_recording
from quantcheck._commands.settings import resolve_options
from quantcheck._errors import QuantcheckError, blaming_the_machine
from quantcheck._judge.one_prompt import single_prompt_results
from quantcheck._options.declared import ExploreOptions
from quantcheck._options.option import takes_options
from quantcheck._progress import OnProgress, showing_progress
from quantcheck._prompts.rows import Prompt
from quantcheck._prompts.sources import load_prompts
from quantcheck._recording.cache import cache_folder
from quantcheck._recording.store import read_manifest
from quantcheck._repair.records import PrecisionPlan, Restored, SearchPrecision
from quantcheck._report.prompt_view import PromptView
from quantcheck._report.what_if import WhatIf
from quantcheck._runner.engine_process import EngineProcess
from quantcheck._runner.engine_runner import set_up
from quantcheck._runner.explore import messages
from quantcheck._runner.job import EngineFailedError
from quantcheck._runner.preflight import memory
from quantcheck._runner.preflight.flags import require_usable
from quantcheck._runner.preflight.pairing import require_related
from quantcheck._runner.process import can_share_cores
from quantcheck._schema.measurements import Measurements
from quantcheck._scratch import scratch_folder

_Reply = TypeVar("_Reply", bound=BaseModel)


class Explorer:
    """Both models, loaded. The engines end with `close()`, with a `with` block, or with Python."""

    def __init__(self, args: ExploreOptions, *, scores_images: bool = False) -> None:
        source, quantized = os.fspath(args.reference), os.fspath(args.quantized)
        if names_a_recording(source):
            raise QuantcheckError(
                f"{source} is a recording, and this needs the reference's weights."
            )
        settings = resolve_options(args, [source, quantized])
        self._options = options = replace(
            settings.options, preset=settings.options.preset or "quick"
        )
        flags = settings.flags
        runner = set_up(
            options.engine, progress=options.progress, no_cache=options.no_cache, flags=flags
        )
        self._quantized: Checkpoint = read_checkpoint(locate_served(quantized, flags))
        require_usable(flags, runner.engine, self._quantized)
        self._ref = ref = LiveReference(source, runner, replace(settings, options=options))
        require_related(ref.checkpoint, self._quantized)
        if why := memory.shortage(self._quantized, flags, runner.engine, runner.hardware):
            raise QuantcheckError(why)
        self._run = settings.new_evidence(
            ["explore", source, quantized], quantized, runner.engine
        ).run
        with ExitStack() as cleanup:
            recording = cleanup.enter_context(ref.recording(flags))
            jobs = (
                ref.job("explore", []),
                runner.job(
                    "explore",
                    self._quantized,
                    flags,
                    ref.preset,
                    ref.prompts if scores_images else [],
                ),
            )
            both = [(ref.checkpoint, jobs[0].flags), (self._quantized, flags)]
            shared = memory.side_by_side(both, runner.engine, runner.hardware)
            self._both_fit, self._engines = bool(shared), {}
            # On a CPU, ranks spin while they wait for each other, and threads may be told to.
            spins = (
                max(job.flags.ranks * job.flags.replicas_here for job in jobs) > 1
                or not can_share_cores()
            )
            self._run_together = self._both_fit and not (runner.on_cpu and spins)
            for side, job, own in zip(
                ("reference", "quantized"), jobs, shared or both, strict=True
            ):
                job.flags, job.recording = own[1], recording.folder
                job.reference_folder = ref.checkpoint.folder
                self._engines[side] = EngineProcess(job, cache_folder() / "logs")
                cleanup.callback(self._engines[side].close)
            with self._working("quantized") as update:
                self._engines["quantized"].start(update)
            self._close = weakref.finalize(self, cleanup.pop_all().close)

    def prompt(self, prompt: str | list[dict[str, Any]] | dict[str, Any] | int) -> PromptView:
        """Compare both models on a question, a list of messages, a row such as `{"text": ...}`,
        or one of this session's prompts by its index."""
        with blaming_the_machine(), scratch_folder() as folder:
            request = messages.RecordPrompt(prompt=self._parse_prompt(prompt), folder=folder)
            if self._run_together:
                self._engines["quantized"].tell(messages.GenerateAhead(prompt=request.prompt))
            self._ask("reference", request, Measurements)
            measured = self._ask("quantized", messages.ComparePrompt(folder=folder), Measurements)
            return PromptView(single_prompt_results(measured, read_manifest(folder), self._run), 0)

    def restore(self, globs: str | Iterable[Any], *more: str) -> WhatIf:
        """Measure KL with these modules from the reference, such as "layers.11" or "*.down_proj".

        An ignore list that a report prints will do too, whole or by its entries. QUANT is as it
        was afterwards.
        """
        wanted = entries_in([globs, *more])
        found = self._ask("quantized", messages.Restore(globs=wanted), Restored)
        return WhatIf(**found.model_dump(), weight_bytes=self._quantized.weight_bytes)

    def close(self) -> None:
        self._close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"<quantcheck explorer, {'open' if self._close.alive else 'closed'}>"

    def _search_precision(self, request: SearchPrecision) -> PrecisionPlan:
        return self._ask("quantized", request, PrecisionPlan)

    def _ask(self, side: str, request: BaseModel, result: type[_Reply]) -> _Reply:
        if not self._close.alive:
            raise QuantcheckError("This explorer was closed. Call quantcheck.explore again.")
        for other in () if self._both_fit else self._engines.keys() - {side}:
            self._engines[other].close()
        with self._working(side) as update:
            return self._engines[side].ask(request, result, update)

    @contextmanager
    def _working(self, side: str) -> Iterator[OnProgress]:
        """Show an engine's progress. There is no report here, so its failure is an error."""
        try:
            with showing_progress(side, enabled=self._options.progress) as update:
                yield update
        except EngineFailedError as failure:
            crash = failure.crash
            model = self._quantized if side == "quantized" else self._ref.checkpoint
            raise QuantcheckError(
                f"{model.source} failed while {crash.stage}: {crash.error} The log is {crash.log}"
            ) from None

    def _parse_prompt(self, given: Any) -> Prompt:
        """The Prompt that an argument of `prompt` stands for."""
        if not isinstance(given, int):
            template = self._options.chat_template_kwargs
            (prompt,) = load_prompts([given], self._ref.preset, chat_template_kwargs=template)
        elif given in range(len(self._ref.prompts)):
            # Alone, a traffic prompt is scored like any other.
            prompt = self._ref.prompts[given].model_copy(update={"traffic": None})
        else:
            raise QuantcheckError(f"There are {len(self._ref.prompts)} prompts, and no {given}.")
        if prompt.images or prompt.image_column:
            raise QuantcheckError("A prompt with an image can't be explored. Give it to `compare`.")
        return prompt


@takes_options(ExploreOptions)
def explore(args: ExploreOptions) -> Explorer:
    """Keep both models loaded, to try prompts and what-ifs. Use it with `with`, or `close()` it.

    The keywords are `compare`'s for prompts and engines. The preset is `quick` by default.
    """
    return Explorer(args)
