"""smoke: the checks that need no reference, on a checkpoint or a running server."""

import os
from dataclasses import replace

from quantcheck._checkpoint.files import read_checkpoint
from quantcheck._checkpoint.served import locate_served
from quantcheck._commands.lint import target_release, with_damaged_file
from quantcheck._commands.quantized import follow_up, lint_first, measure_quantized, rerun_suspects
from quantcheck._commands.run_info import with_prompts
from quantcheck._commands.settings import preset_of, prompts_of, resolve_options
from quantcheck._engines.openai import is_url
from quantcheck._errors import DamagedFileError
from quantcheck._options.declared import SmokeOptions
from quantcheck._options.option import takes_options
from quantcheck._prompts.sources import source_name, with_prose
from quantcheck._report.report import Report
from quantcheck._runner.engine_runner import set_up
from quantcheck._runner.preflight import memory
from quantcheck._runner.preflight.images import with_vision_prompts
from quantcheck._runner.preflight.traffic import with_traffic_prompts


@takes_options(SmokeOptions)
def smoke(args: SmokeOptions) -> Report:
    """Look for degenerate output and overflow in a folder, a Hub id or a server's URL.

    The keywords are as for `compare`. `model` and `timeout` (seconds for one answer) are for a URL.
    """
    source = os.fspath(args.quantized)
    if is_url(source):
        from quantcheck._commands.server import smoke_server

        return smoke_server(args, source)
    args.require_unused()
    settings = resolve_options(args, [source])
    options, flags, gate = settings.options, settings.flags, settings.gate
    preset, release = preset_of(options), target_release(options)
    prompts = prompts_of(options, preset)
    runner = set_up(options.engine, progress=options.progress, flags=flags)
    evidence = settings.new_evidence(["smoke", source], source, runner.engine)
    evidence = with_prompts(evidence, source_name(options.prompts), prompts, preset)
    try:
        checkpoint = read_checkpoint(locate_served(source, flags))
        with runner.prewarmed(flags):
            evidence, lint = lint_first(evidence, runner, gate, release, checkpoint)
            if not evidence.halted:
                prompts = with_prose(
                    with_vision_prompts(prompts, preset, checkpoint, flags), preset
                )
                prompts = memory.fit_prompts(
                    prompts, checkpoint, flags, runner.engine, runner.hardware
                )
                prompts = with_traffic_prompts(prompts, options, preset, checkpoint, flags)
                job = runner.job("smoke", checkpoint, flags, preset, prompts)
                evidence = measure_quantized(replace(evidence, prompts=prompts), runner, job, lint)
                evidence = follow_up(evidence, runner, job, checkpoint)
                evidence = rerun_suspects(evidence, runner, job, gate)
    except DamagedFileError as error:
        evidence = with_damaged_file(evidence, error)
    return settings.judge_and_save(evidence)
