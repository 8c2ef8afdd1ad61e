"""compare: the same prompts through the reference and the quantized model."""

import os
from collections.abc import Sequence
from dataclasses import replace
from typing import Unpack

from quantcheck._checkpoint.files import Checkpoint, read_checkpoint
from quantcheck._checkpoint.locate import locate
from quantcheck._diagnosis import figures
from quantcheck._diagnosis.baseline import regression_findings, require_comparable
from quantcheck._diagnosis.budgets import budget_findings
from quantcheck._diagnosis.case import Draft
from quantcheck._diagnosis.engine import compiled_crash_finding, skip_reason
from quantcheck._errors import DamagedFileError
from quantcheck._lint.problems import Target
from quantcheck._lint.run import LintJob
from quantcheck._measure.job import EngineFailedError, Job
from quantcheck._options import FlagKeywords
from quantcheck._preflight import memory
from quantcheck._preflight.flags import require_usable
from quantcheck._preflight.pairing import require_related
from quantcheck._prompts.encode import require_room
from quantcheck._prompts.sources import PromptSource, TemplateKwargs
from quantcheck._recording.store import Recording
from quantcheck._report import Report, load_report
from quantcheck._schema.measurements import Measurements
from quantcheck._schema.report import Model, Results
from quantcheck._workflows.bench import Bench, set_up
from quantcheck._workflows.examination import Examination
from quantcheck._workflows.linting import CERTAIN_CRASH, lint_first, release_at_hand
from quantcheck._workflows.live_reference import LiveReference
from quantcheck._workflows.outcome import Outcome
from quantcheck._workflows.recorded_reference import RecordedReference, names_a_recording
from quantcheck._workflows.settings import PathLike, policy_options, settle


def compare(
    reference: PathLike,
    quantized: PathLike,
    *,
    preset: str | None = None,
    prompts: PromptSource = None,
    prompts_split: str | None = None,
    prompts_column: str | None = None,
    chat_template_kwargs: TemplateKwargs = None,
    max_new_tokens: int | None = None,
    engine: str | None = None,
    no_cache: bool = False,
    max_kl: float | None = None,
    max_kl_p99: float | None = None,
    min_top1: float | None = None,
    max_perplexity_ratio: float | None = None,
    baseline: PathLike | None = None,
    strict: bool | None = None,
    allow: str | Sequence[str] = (),
    vllm_version: str | None = None,
    engine_args: str | Sequence[str] = (),
    ref_args: str | Sequence[str] = (),
    config: PathLike | None = None,
    json: PathLike | None = None,
    html: PathLike | None = None,
    markdown: PathLike | None = None,
    progress: bool = True,
    **flags: Unpack[FlagKeywords],
) -> Report:
    """Compare a quantized model with its reference. Each is a folder or a Hub id.

    A folder that `record` wrote may stand in for the reference.

    The keywords are the options of `quantcheck compare`, with its engine flags spelled as
    `dtype`, `kv_cache_dtype`, `tensor_parallel_size` and so on. `engine_args` is what follows `--`
    on the command line, and `prompts` may also be a list of rows or a Dataset. One that is left
    out comes from the policy file, if there is one.

    Returns a Report for every verdict, and raises QuantcheckError only where there is none.
    """
    given, models = policy_options(locals()), [os.fspath(reference), os.fspath(quantized)]
    settings = settle(config, models, given, flags)
    outcome = Outcome(
        ["compare", *models], models[1], settings, json=json, html=html, markdown=markdown
    )
    recorded = RecordedReference(models[0]) if names_a_recording(models[0]) else None
    if recorded:
        recorded.require_matching(settings)
        # A policy's ref-args were for `record`.
        outcome.settings = replace(settings, ref_flags=settings.flags.for_reference())
        outcome.note_prompts(recorded.prompts_source, recorded.prompts, recorded.preset)
    rows = recorded.prompts if recorded else outcome.load_prompts()
    release, last = release_at_hand(settings), _load_baseline(settings.chosen.baseline)
    bench = set_up(settings.chosen.engine, progress=progress, no_cache=no_cache)
    outcome.run["engine"] = bench.engine

    quant_place = locate(models[1], with_code=settings.flags.trust_remote_code)
    ref = recorded or LiveReference(models[0], bench, settings, rows)
    outcome.run["reference"] = Model(source=ref.checkpoint.source, revision=ref.checkpoint.revision)
    try:
        quant = read_checkpoint(quant_place)
        require_related(ref.checkpoint, quant)
        require_usable(settings.flags, bench.engine, quant, on_cpu=bench.on_cpu)
        shortage = ref.shortage or memory.shortage(
            quant, settings.flags, bench.engine, bench.hardware
        )
        target = Target(release, not bench.on_cpu, settings.flags)
        linting = LintJob(
            quant, ref.checkpoint, target, headers_only=bool(shortage), is_measured=not shortage
        )
        if lint_first(outcome, linting, progress=progress) or shortage:
            return outcome.stopped(shortage or CERTAIN_CRASH)
    except DamagedFileError as error:
        return outcome.damaged(error)
    return _run(bench, ref, quant, last, outcome)


def _load_baseline(path: PathLike | None) -> Results | None:
    return None if path is None else Results.model_validate(load_report(path).to_dict())


def _run(
    bench: Bench,
    ref: LiveReference | RecordedReference,
    quant: Checkpoint,
    baseline: Results | None,
    outcome: Outcome,
) -> Report:
    flags = outcome.settings.flags
    identity = outcome.run["reference"] = ref.identify()
    outcome.run["quantized"] = bench.identify("quantized", quant, flags)
    if baseline is not None:
        require_comparable(baseline, identity, ref.prompts, ref.preset)
    context = flags.max_model_len or quant.context
    try:
        with ref.recording(identity, flags, context) as recording:
            outcome.note_recording(recording)
            job = bench.job("compare", quant, flags, ref.preset, ref.prompts)
            job.recording = recording.folder
            _require_room(recording, job, context)
            examination = Examination(bench, job, quant, outcome, recording)
            return _examine(examination, baseline)
    except EngineFailedError as failure:
        return outcome.stopped(skip_reason(failure.crash, "The reference"))


def _require_room(recording: Recording, job: Job, context: int | None) -> None:
    """A recording may have been made for a QUANT with a longer context."""
    for prompt, ids in zip(job.prompts, recording.manifest.prompt_ids, strict=True):
        new_tokens = job.preset.max_new_tokens if prompt.messages else 0
        require_room(prompt, len(ids), new_tokens, context)


def _examine(examination: Examination, baseline: Results | None) -> Report:
    outcome, gate = examination.outcome, examination.outcome.settings.gate
    flags = examination.job.flags
    try:
        measured = examination.measure(flags)
    except EngineFailedError as failure:
        return examination.report_crash(failure.crash)
    crashes = _add_compiled_pass(examination, measured)
    if not measured.decode and "decode" not in measured.skipped:
        outcome.not_applicable["decode"] = "no sequence is long enough to decode"
    diagnosis = examination.diagnose(measured, flags)
    examination.test_remedies(diagnosis)
    diagnosis.drafts += crashes
    if diagnosis.logits is not None:
        diagnosis.add_symptoms(
            budget_findings(
                diagnosis.logits,
                max_kl_p99=gate.max_kl_p99,
                min_top1=gate.min_top1,
                max_perplexity_ratio=gate.max_perplexity_ratio,
            )
        )
    if baseline is not None:
        diagnosis.add_symptoms(regression_findings(baseline, figures.prompts(diagnosis.case)))
    return examination.report(diagnosis)


def _add_compiled_pass(examination: Examination, measured: Measurements) -> list[Draft]:
    """Hooks need eager mode, and users serve without it. Returns a finding if that crashes."""
    bench, outcome, extra = examination.bench, examination.outcome, examination.job.flags.extra
    if bench.engine != "vllm" or "--enforce-eager" in extra:
        outcome.not_applicable["compiled"] = "the model is run in eager mode only"
    elif bench.on_cpu and "--no-enforce-eager" not in extra:
        outcome.not_applicable["compiled"] = "on a CPU it runs only with `-- --no-enforce-eager`"
    elif "decode" in measured.skipped:
        measured.skipped["compiled"] = measured.skipped["decode"]
    else:
        try:
            compiled = bench.run(
                "compiled", examination.job.model_copy(update={"task": "compiled"})
            )
        except EngineFailedError as failure:
            if failure.crash.kind == "crash":
                return [compiled_crash_finding(failure.crash)]
            measured.skipped["compiled"] = skip_reason(failure.crash, "QUANT, compiled,")
        else:
            measured.decode += compiled.decode
            measured.skipped |= compiled.skipped
    return []
