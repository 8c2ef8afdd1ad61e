"""smoke: the checks that need no reference, on a checkpoint or a running server."""

import math
import os
from collections.abc import Sequence
from typing import Unpack

from quantcheck._checkpoint.files import read_checkpoint
from quantcheck._checkpoint.locate import locate
from quantcheck._diagnosis import served
from quantcheck._engines.server import Server, ServerFailedError, is_url
from quantcheck._errors import DamagedFileError, QuantcheckError, UnmeasurableError
from quantcheck._measure.job import EngineFailedError
from quantcheck._options import EngineFlags, FlagKeywords, Preset, engine_flags, preset_named
from quantcheck._preflight import memory
from quantcheck._preflight.flags import require_usable
from quantcheck._prompts.rows import Prompt
from quantcheck._prompts.sources import PromptSource, load_prompts
from quantcheck._render.progress import showing_progress
from quantcheck._report import Report
from quantcheck._schema import report
from quantcheck._workflows.bench import Bench, Examination, set_up
from quantcheck._workflows.outcome import Outcome, gate

_NEED_A_REFERENCE = ("logits", "layers", "probes", "experts", "decode", "compiled")


def smoke(
    quantized: str | os.PathLike[str],
    *,
    preset: str = "standard",
    prompts: PromptSource = None,
    max_new_tokens: int | None = None,
    engine: str = "auto",
    strict: bool = False,
    allow: str | Sequence[str] = (),
    engine_args: str | Sequence[str] = (),
    model: str | None = None,
    timeout: float = 300.0,
    json: str | os.PathLike[str] | None = None,
    progress: bool = True,
    **flags: Unpack[FlagKeywords],
) -> Report:
    """Look for degenerate output and overflow in a folder, a Hub id or a server's URL.

    The keywords are as for `compare`. `model` and `timeout` (seconds for one answer) are for a URL.
    """
    source = os.fspath(quantized)
    outcome = Outcome("smoke", source, gate(None, strict, allow), json)
    outcome.not_applicable |= dict.fromkeys(_NEED_A_REFERENCE, "there is no reference")
    chosen = engine_flags(**flags).followed_by(engine_args)
    work = preset_named(preset, max_new_tokens)
    rows = load_prompts(prompts, work)
    outcome.note_prompts(prompts, rows, work)
    if not is_url(source):
        if model is not None:
            raise QuantcheckError("--model chooses among a server's models, and needs a URL.")
        return _checkpoint(source, set_up(engine, progress=progress), chosen, work, rows, outcome)
    if given := chosen.shown():
        raise QuantcheckError(f"{' '.join(given)} can't change a server that is already running.")
    if not (math.isfinite(timeout) and timeout > 0):
        raise QuantcheckError(f"--timeout must be a positive number of seconds: {timeout}.")
    return _server(Server(source, timeout), model, work, rows, outcome, progress)


def _checkpoint(
    source: str,
    bench: Bench,
    flags: EngineFlags,
    work: Preset,
    rows: list[Prompt],
    outcome: Outcome,
) -> Report:
    outcome.run["engine"] = bench.engine
    try:
        checkpoint = read_checkpoint(locate(source, with_code=flags.trust_remote_code))
    except DamagedFileError as error:
        return outcome.damaged(error)
    require_usable(flags, bench.engine, checkpoint)
    if shortage := memory.shortage(checkpoint, flags, bench.engine, bench.hardware):
        return outcome.stopped(shortage)
    rows = memory.fitted(rows, checkpoint, flags, bench.engine, bench.hardware)
    outcome.run["quantized"] = bench.identify("quantized", checkpoint, flags)
    examination = Examination(bench, bench.job("smoke", checkpoint, flags, work, rows), checkpoint)
    try:
        diagnosis = examination.diagnose(examination.measure(flags), flags)
    except EngineFailedError as failure:
        return outcome.engine_failed(failure.crash, examination)
    examination.test_remedies(diagnosis)
    return outcome.diagnosed(diagnosis, fell_back=bench.fell_back)


def _server(
    server: Server,
    model: str | None,
    work: Preset,
    rows: list[Prompt],
    outcome: Outcome,
    progress: bool,
) -> Report:
    outcome.run["engine"] = "server"
    outcome.not_applicable |= dict.fromkeys(("self-check", "range"), "a server shows only its text")
    try:
        model = model or server.first_model()
        outcome.run["quantized"] = report.Model(source=server.url, revision=model)
        with showing_progress("server", enabled=progress) as update:
            answers = server.answers(model, rows, work, lambda done: update("generating", done))
    except UnmeasurableError as error:
        return outcome.stopped(str(error))
    except ServerFailedError as error:
        return outcome.stopped("the server failed", served.failure(str(error)))
    drafts, generations = served.findings(answers, rows)
    previews = [report.Prompt(kind=prompt.kind, text=prompt.preview) for prompt in rows]
    return outcome.unplaced(drafts, {}, generations=generations, prompts=previews)
