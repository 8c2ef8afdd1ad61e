"""repair: a mended copy, checked as any other checkpoint is."""

import json
import os
import time
import warnings
from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import replace

from quantcheck._engines.openai import is_url
from quantcheck._errors import QuantcheckError, trying_to
from quantcheck._options.declared import (
    Budgets,
    RepairOptions,
    outputs_of,
)
from quantcheck._options.option import flag, stated, takes
from quantcheck._outputs import out_folder
from quantcheck._report.report import Report, saved
from quantcheck._schema.report import Results
from quantcheck._scratch import scratch_folder


@takes(RepairOptions)
def repair(given: RepairOptions) -> Report:
    """Write a mended copy of QUANT to the new folder `out`, and return the copy's report.

    `repair(REF, QUANT, out=...)` checks it with `compare`, and under `max_kl` also keeps in 16 bits
    what that budget needs. `repair(QUANT, out=...)` mends what needs no reference, and checks it
    with `smoke`. The other keywords are as for `compare`.
    """
    models = [os.fspath(it) for it in (given.reference, given.quantized) if it is not None]
    if not models or is_url(models[-1]):
        raise QuantcheckError("repair needs a checkpoint: a folder or a Hub id.")
    if len(models) == 1 and (asked := stated(given, Budgets)):
        raise QuantcheckError(f"{flag(next(iter(asked)))} needs the reference: repair REF QUANT.")
    if isinstance(given.prompts, Iterator):
        given = replace(given, prompts=list(given.prompts))
    out, started = out_folder(given.out, outputs_of(given), models), time.monotonic()
    with trying_to("write", out):
        if out.exists() and any(out.iterdir()):
            raise QuantcheckError(f"--out {given.out} is there already. Name a new folder.")
    with warnings.catch_warnings():
        # It imports torch, and tqdm, which asks a notebook for widgets that are not needed.
        warnings.filterwarnings("ignore", "IProgress not found")
        from quantcheck._commands.repair_loop import RepairLoop
        from quantcheck._repair.log import write_log

    with ExitStack() as held:
        shop = RepairLoop(given, models, held, held.enter_context(scratch_folder(out.parent)))
        results = shop.mended()
        if shop.is_copied:
            # It was checked before it had its name.
            text = results.model_dump_json()
            old, new = (
                json.dumps(str(it), ensure_ascii=False)[1:-1] for it in (shop.folder, given.out)
            )
            results = Results.model_validate_json(text.replace(old, new))
            with trying_to("write", out):
                write_log(shop.folder, results)
                shop.folder.rename(out)
    run = results.run.model_copy(update={"seconds": round(time.monotonic() - started, 1)})
    return saved(results.model_copy(update={"run": run}), given)
