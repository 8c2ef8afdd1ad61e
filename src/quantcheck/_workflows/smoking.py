"""smoke: the checks that need no reference, on a checkpoint or a running server."""

import math
import os
from dataclasses import replace

from quantcheck._checkpoint.files import read_checkpoint
from quantcheck._checkpoint.locate import locate
from quantcheck._diagnosis.evidence import Evidence
from quantcheck._engines.server import Server, is_url
from quantcheck._errors import DamagedFileError, QuantcheckError
from quantcheck._options.declared import SmokeOptions
from quantcheck._options.option import takes
from quantcheck._preflight import memory
from quantcheck._preflight.pictures import with_pictures
from quantcheck._prompts.illustrated import illustrated
from quantcheck._prompts.rows import Prompt
from quantcheck._prompts.sources import source_name, with_prose
from quantcheck._render.progress import showing_progress
from quantcheck._report import Report
from quantcheck._schema.report import Model
from quantcheck._workflows.bench import set_up
from quantcheck._workflows.linting import damaged, release_at_hand
from quantcheck._workflows.running import lint_first, measure, rerun, speculate
from quantcheck._workflows.settings import Settings, asking, noting, preset_of, prompts_of, settle


@takes(SmokeOptions)
def smoke(given: SmokeOptions) -> Report:
    """Look for degenerate output and overflow in a folder, a Hub id or a server's URL.

    The keywords are as for `compare`. `model` and `timeout` (seconds for one answer) are for a URL.
    """
    source = os.fspath(given.quantized)
    settings = settle(given, [source], has_engine=not is_url(source))
    rows = prompts_of(settings.chosen, preset_of(settings.chosen))
    return settings.report((_server if is_url(source) else _checkpoint)(source, settings, rows))


def _checkpoint(source: str, settings: Settings[SmokeOptions], rows: list[Prompt]) -> Evidence:
    chosen, flags, gate = settings.chosen, settings.flags, settings.gate
    if chosen.model is not None:
        raise QuantcheckError("--model chooses among a server's models, and needs a URL.")
    bench, preset = set_up(chosen.engine, progress=chosen.progress), preset_of(chosen)
    evidence = settings.opening(["smoke", source], source, bench.engine)
    evidence = asking(evidence, source_name(chosen.prompts), rows, preset)
    release = release_at_hand(chosen)
    try:
        checkpoint = read_checkpoint(locate(source, with_code=flags.trusts_code))
        evidence = lint_first(evidence, bench, gate, release, checkpoint)
    except DamagedFileError as error:
        return damaged(evidence, error)
    if evidence.halted:
        return evidence
    rows = with_pictures(rows, preset, checkpoint, flags)
    rows = memory.fitted(with_prose(rows, preset), checkpoint, flags, bench.engine, bench.hardware)
    evidence = noting(
        replace(evidence, prompts=rows), quantized=bench.identify("quantized", checkpoint, flags)
    )
    job = bench.job("smoke", checkpoint, flags, preset, rows)
    return speculate(rerun(measure(evidence, bench, job), bench, job, gate), bench, job)


def _server(url: str, settings: Settings[SmokeOptions], rows: list[Prompt]) -> Evidence:
    chosen, preset = settings.chosen, preset_of(settings.chosen)
    if shown := settings.flags.shown():
        raise QuantcheckError(f"{' '.join(shown)} can't change a server that is already running.")
    if not (math.isfinite(chosen.timeout) and chosen.timeout > 0):
        raise QuantcheckError(f"--timeout must be a positive number of seconds: {chosen.timeout}.")
    server, model = Server(url, chosen.timeout), chosen.model
    # The server's own spelling of its URL has no password in it.
    words = ["smoke", server.url, *(["--model", model] if model else [])]
    evidence = settings.opening(words, server.url, "server")
    evidence = asking(evidence, source_name(chosen.prompts), rows, preset)
    if model := model or server.first_model():
        evidence = noting(evidence, quantized=Model(source=server.url, revision=model))
        most = server.most_pictures(model)
        rows = illustrated(rows, preset, most, f"{server.url} takes {most}")
        evidence = replace(evidence, prompts=rows)
        with showing_progress("server", enabled=chosen.progress) as update:
            server.ask(model, rows, preset, lambda done: update("generating", done))
    return replace(evidence, served=server.seen)
