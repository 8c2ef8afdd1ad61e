"""compare: the same prompts through the reference and the quantized model."""

import os
from collections.abc import Sequence
from typing import Unpack

from quantcheck._checkpoint.files import read_checkpoint
from quantcheck._checkpoint.locate import locate
from quantcheck._diagnosis.case import Draft
from quantcheck._diagnosis.engine import compiled_crash_finding, skip_reason
from quantcheck._errors import DamagedFileError, QuantcheckError
from quantcheck._measure.job import EngineFailedError, Job
from quantcheck._options import FlagKeywords, engine_flags, preset_named
from quantcheck._preflight import memory
from quantcheck._preflight.flags import require_usable
from quantcheck._preflight.pairing import require_related
from quantcheck._prompts.encode import require_room
from quantcheck._prompts.sources import PromptSource, load_prompts
from quantcheck._recording.store import Recording
from quantcheck._report import Report
from quantcheck._schema.measurements import Measurements
from quantcheck._workflows.bench import Examination, set_up
from quantcheck._workflows.outcome import Outcome, gate
from quantcheck._workflows.recording import reference_recording


def compare(
    reference: str | os.PathLike[str],
    quantized: str | os.PathLike[str],
    *,
    preset: str = "standard",
    prompts: PromptSource = None,
    max_new_tokens: int | None = None,
    engine: str = "auto",
    no_cache: bool = False,
    max_kl: float | None = None,
    strict: bool = False,
    allow: str | Sequence[str] = (),
    engine_args: str | Sequence[str] = (),
    ref_args: str | Sequence[str] = (),
    json: str | os.PathLike[str] | None = None,
    progress: bool = True,
    **flags: Unpack[FlagKeywords],
) -> Report:
    """Compare a quantized model with its reference. Each is a folder or a Hub id.

    The keywords are the options of `quantcheck compare`, with its engine flags spelled as
    `dtype`, `kv_cache_dtype`, `tensor_parallel_size` and so on. `engine_args` is what follows `--`
    on the command line, and `prompts` may also be a list of rows.

    Returns a Report for every verdict, and raises QuantcheckError only where there is none.
    """
    outcome = Outcome("compare", os.fspath(quantized), gate(max_kl, strict, allow), json)
    quant_flags = engine_flags(**flags).followed_by(engine_args)
    ref_flags = quant_flags.for_reference().followed_by(ref_args)
    work = preset_named(preset, max_new_tokens)
    rows = load_prompts(prompts, work)
    outcome.note_prompts(prompts, rows, work)
    bench = set_up(engine, progress=progress, no_cache=no_cache)
    outcome.run["engine"] = bench.engine

    quant_place = locate(os.fspath(quantized), with_code=quant_flags.trust_remote_code)
    try:
        ref = read_checkpoint(locate(os.fspath(reference), with_code=ref_flags.trust_remote_code))
    except DamagedFileError as error:
        raise QuantcheckError(f"The reference is damaged. {error}") from None
    try:
        quant = read_checkpoint(quant_place)
    except DamagedFileError as error:
        return outcome.damaged(error)
    require_related(ref, quant)
    for checkpoint, its_flags in ((ref, ref_flags), (quant, quant_flags)):
        require_usable(its_flags, bench.engine, checkpoint)
        if shortage := memory.shortage(checkpoint, its_flags, bench.engine, bench.hardware):
            return outcome.stopped(shortage)
    rows = memory.fitted(rows, ref, ref_flags, bench.engine, bench.hardware)
    outcome.run["reference"] = bench.identify("reference", ref, ref_flags)
    outcome.run["quantized"] = bench.identify("quantized", quant, quant_flags)

    job = bench.job("record", ref, ref_flags, work, rows)
    job.next_flags, job.next_context = quant_flags, quant_flags.max_model_len or quant.context
    try:
        with reference_recording(bench, job, outcome.run["reference"]) as recording:
            _require_room(recording, job)
            job = bench.job("compare", quant, quant_flags, work, rows)
            job.recording = recording.folder
            examination = Examination(bench, job, quant, recording.manifest, max_kl)
            return _examine(examination, recording, outcome)
    except EngineFailedError as failure:
        return outcome.stopped(skip_reason(failure.crash, "The reference"))


def _require_room(recording: Recording, job: Job) -> None:
    """A cached recording may have been made for a QUANT with a longer context."""
    for prompt, ids in zip(job.prompts, recording.manifest.prompt_ids, strict=True):
        new_tokens = job.preset.max_new_tokens if prompt.messages else 0
        require_room(prompt, len(ids), new_tokens, job.next_context)


def _examine(examination: Examination, recording: Recording, outcome: Outcome) -> Report:
    loaded = recording.manifest.engine.model_dump(include={"dtype", "implementation"})
    outcome.run["reference"] = outcome.run["reference"].model_copy(update=loaded)
    outcome.run["reference_cached"] = recording.was_cached
    if not recording.manifest.has_experts:
        outcome.not_applicable["experts"] = "the model has no routed experts"
    flags = examination.job.flags
    try:
        measured = examination.measure(flags)
    except EngineFailedError as failure:
        return outcome.engine_failed(failure.crash, examination)
    crashes = _add_compiled_pass(examination, measured, outcome)
    if not measured.decode and "decode" not in measured.skipped:
        outcome.not_applicable["decode"] = "no sequence is long enough to decode"
    diagnosis = examination.diagnose(measured, flags)
    examination.test_remedies(diagnosis)
    diagnosis.drafts += crashes
    return outcome.diagnosed(diagnosis, fell_back=examination.bench.fell_back)


def _add_compiled_pass(
    examination: Examination, measured: Measurements, outcome: Outcome
) -> list[Draft]:
    """Hooks need eager mode, and users serve without it. Returns a finding if that crashes."""
    bench, extra = examination.bench, examination.job.flags.extra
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
