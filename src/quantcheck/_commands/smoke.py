"""smoke: the checks that need no reference, on a checkpoint or a running server."""

import os
from dataclasses import replace

from quantcheck._checkpoint.files import read_checkpoint
from quantcheck._checkpoint.served import locate_served
from quantcheck._commands.lint import damaged, release_at_hand
from quantcheck._commands.quantized import follow_up, lint_first, measure_quantized, rerun_suspects
from quantcheck._commands.settings import asking, preset_of, prompts_of, resolve_options
from quantcheck._engines.openai import is_url
from quantcheck._errors import DamagedFileError
from quantcheck._options.declared import SmokeOptions
from quantcheck._options.option import takes
from quantcheck._prompts.sources import source_name, with_prose
from quantcheck._report.report import Report
from quantcheck._runner.engine_runner import set_up
from quantcheck._runner.preflight import memory
from quantcheck._runner.preflight.images import with_vision_prompts


@takes(SmokeOptions)
def smoke(given: SmokeOptions) -> Report:
    """Look for degenerate output and overflow in a folder, a Hub id or a server's URL.

    The keywords are as for `compare`. `model` and `timeout` (seconds for one answer) are for a URL.
    """
    source = os.fspath(given.quantized)
    if is_url(source):
        from quantcheck._commands.server import smoke_server

        return smoke_server(given, source)
    given.require_unused()
    settings = resolve_options(given, [source])
    chosen, flags, gate = settings.chosen, settings.flags, settings.gate
    preset, release = preset_of(chosen), release_at_hand(chosen)
    rows = prompts_of(chosen, preset)
    runner = set_up(chosen.engine, progress=chosen.progress, flags=flags)
    evidence = settings.opening(["smoke", source], source, runner.engine)
    evidence = asking(evidence, source_name(chosen.prompts), rows, preset)
    try:
        checkpoint = read_checkpoint(locate_served(source, flags))
        with runner.prewarmed(flags):
            evidence, lint = lint_first(evidence, runner, gate, release, checkpoint)
            if not evidence.halted:
                rows = with_prose(with_vision_prompts(rows, preset, checkpoint, flags), preset)
                rows = memory.fitted(rows, checkpoint, flags, runner.engine, runner.hardware)
                job = runner.job("smoke", checkpoint, flags, preset, rows)
                evidence = measure_quantized(replace(evidence, prompts=rows), runner, job, lint)
                evidence = follow_up(evidence, runner, job, checkpoint)
                evidence = rerun_suspects(evidence, runner, job, gate)
    except DamagedFileError as error:
        evidence = damaged(evidence, error)
    return settings.report(evidence)
