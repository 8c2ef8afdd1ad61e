"""smoke: the checks that need no reference, on a checkpoint or a running server."""

import math
import os
from collections.abc import Sequence
from typing import Unpack

from quantcheck._checkpoint.files import read_checkpoint
from quantcheck._checkpoint.locate import locate
from quantcheck._diagnosis import served, structures
from quantcheck._engines.server import Server, ServerFailedError, is_url
from quantcheck._errors import DamagedFileError, QuantcheckError, UnmeasurableError
from quantcheck._lint.problems import Target
from quantcheck._lint.run import LintJob
from quantcheck._measure.job import EngineFailedError
from quantcheck._options import FlagKeywords
from quantcheck._preflight import memory
from quantcheck._preflight.flags import require_usable
from quantcheck._prompts.rows import Prompt
from quantcheck._prompts.sources import PromptSource, TemplateKwargs
from quantcheck._render.progress import showing_progress
from quantcheck._report import Report
from quantcheck._schema import report
from quantcheck._schema.names import LINT_CHECKS
from quantcheck._workflows.bench import Bench, set_up
from quantcheck._workflows.examination import Examination
from quantcheck._workflows.linting import CERTAIN_CRASH, lint_first, release_at_hand
from quantcheck._workflows.outcome import Outcome
from quantcheck._workflows.settings import PathLike, policy_options, settle

_NEED_A_REFERENCE = ("logits", "layers", "probes", "experts", "decode", "compiled")


def smoke(
    quantized: PathLike,
    *,
    preset: str | None = None,
    prompts: PromptSource = None,
    prompts_split: str | None = None,
    prompts_column: str | None = None,
    chat_template_kwargs: TemplateKwargs = None,
    max_new_tokens: int | None = None,
    engine: str | None = None,
    strict: bool | None = None,
    allow: str | Sequence[str] = (),
    vllm_version: str | None = None,
    engine_args: str | Sequence[str] = (),
    model: str | None = None,
    timeout: float = 300.0,
    config: PathLike | None = None,
    json: PathLike | None = None,
    html: PathLike | None = None,
    markdown: PathLike | None = None,
    progress: bool = True,
    **flags: Unpack[FlagKeywords],
) -> Report:
    """Look for degenerate output and overflow in a folder, a Hub id or a server's URL.

    The keywords are as for `compare`. `model` and `timeout` (seconds for one answer) are for a URL.
    """
    given, source = policy_options(locals()), os.fspath(quantized)
    settings = settle(config, [source], given, flags, takes_engine_flags=not is_url(source))
    outcome = Outcome(["smoke", source], source, settings, json=json, html=html, markdown=markdown)
    outcome.not_applicable |= dict.fromkeys(_NEED_A_REFERENCE, "there is no reference")
    rows = outcome.load_prompts()
    if not is_url(source):
        if model is not None:
            raise QuantcheckError("--model chooses among a server's models, and needs a URL.")
        return _checkpoint(source, set_up(settings.chosen.engine, progress=progress), rows, outcome)
    if shown := settings.flags.shown():
        raise QuantcheckError(f"{' '.join(shown)} can't change a server that is already running.")
    if not (math.isfinite(timeout) and timeout > 0):
        raise QuantcheckError(f"--timeout must be a positive number of seconds: {timeout}.")
    return _server(Server(source, timeout), model, rows, outcome, progress)


def _checkpoint(source: str, bench: Bench, rows: list[Prompt], outcome: Outcome) -> Report:
    outcome.run["engine"], flags = bench.engine, outcome.settings.flags
    target = Target(release_at_hand(outcome.settings), not bench.on_cpu, flags)
    try:
        checkpoint = read_checkpoint(locate(source, with_code=flags.trust_remote_code))
        require_usable(flags, bench.engine, checkpoint, on_cpu=bench.on_cpu)
        shortage = memory.shortage(checkpoint, flags, bench.engine, bench.hardware)
        linting = LintJob(checkpoint, None, target, headers_only=bool(shortage))
        if lint_first(outcome, linting, progress=bench.shows_progress) or shortage:
            return outcome.stopped(shortage or CERTAIN_CRASH)
    except DamagedFileError as error:
        return outcome.damaged(error)
    rows = memory.fitted(rows, checkpoint, flags, bench.engine, bench.hardware)
    outcome.run["quantized"] = bench.identify("quantized", checkpoint, flags)
    job = bench.job("smoke", checkpoint, flags, outcome.settings.preset, rows)
    examination = Examination(bench, job, checkpoint, outcome)
    try:
        diagnosis = examination.diagnose(examination.measure(flags), flags)
    except EngineFailedError as failure:
        return examination.report_crash(failure.crash)
    examination.test_remedies(diagnosis)
    return examination.report(diagnosis)


def _server(
    server: Server, model: str | None, rows: list[Prompt], outcome: Outcome, progress: bool
) -> Report:
    work, unseen = outcome.settings.preset, ("self-check", "range", *LINT_CHECKS)
    # The server's own spelling of its URL has no password in it.
    outcome.words = ["smoke", server.url, *(["--model", model] if model else [])]
    outcome.run["quantized"] = report.Model(source=server.url)
    outcome.run["engine"] = "server"
    outcome.not_applicable |= dict.fromkeys(unseen, "a server shows only its text")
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
    previews = [report.PromptSummary(kind=prompt.kind, text=prompt.preview) for prompt in rows]
    return outcome.unmeasured(
        *drafts,
        generations=generations,
        behaviours=structures.behaviours(generations, rows),
        prompts=previews,
    )
