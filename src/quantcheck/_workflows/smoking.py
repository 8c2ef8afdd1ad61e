"""smoke: the checks that need no reference, on a checkpoint or a running server."""

import os
from dataclasses import replace

from quantcheck._checkpoint.files import read_checkpoint
from quantcheck._checkpoint.served import locate_served
from quantcheck._engines.server import is_url
from quantcheck._errors import DamagedFileError
from quantcheck._options.declared import SmokeOptions
from quantcheck._options.option import takes
from quantcheck._preflight import memory
from quantcheck._preflight.pictures import with_pictures
from quantcheck._prompts.sources import source_name, with_prose
from quantcheck._report import Report
from quantcheck._workflows.bench import set_up
from quantcheck._workflows.linting import damaged, release_at_hand
from quantcheck._workflows.running import examine, lint_first
from quantcheck._workflows.settings import asking, preset_of, prompts_of, settle


@takes(SmokeOptions)
def smoke(given: SmokeOptions) -> Report:
    """Look for degenerate output and overflow in a folder, a Hub id or a server's URL.

    The keywords are as for `compare`. `model` and `timeout` (seconds for one answer) are for a URL.
    """
    source = os.fspath(given.quantized)
    if is_url(source):
        from quantcheck._workflows.serving import smoke_server

        return smoke_server(given, source)
    given.require_unused()
    settings = settle(given, [source])
    chosen, flags, gate = settings.chosen, settings.flags, settings.gate
    preset, release = preset_of(chosen), release_at_hand(chosen)
    rows = prompts_of(chosen, preset)
    bench = set_up(chosen.engine, progress=chosen.progress, flags=flags)
    evidence = settings.opening(["smoke", source], source, bench.engine)
    evidence = asking(evidence, source_name(chosen.prompts), rows, preset)
    try:
        checkpoint = read_checkpoint(locate_served(source, flags))
        with bench.standing_by(flags):
            evidence, lint = lint_first(evidence, bench, gate, release, checkpoint)
            if not evidence.halted:
                rows = with_prose(with_pictures(rows, preset, checkpoint, flags), preset)
                rows = memory.fitted(rows, checkpoint, flags, bench.engine, bench.hardware)
                job = bench.job("smoke", checkpoint, flags, preset, rows)
                evidence = examine(replace(evidence, prompts=rows), bench, job, gate, lint)
    except DamagedFileError as error:
        evidence = damaged(evidence, error)
    return settings.report(evidence)
