"""repair: write a repaired copy, and check it as any other checkpoint is checked."""

import json
import os
import time
import warnings
from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import replace

from quantcheck._engines.openai import is_url
from quantcheck._errors import QuantcheckError, trying_to
from quantcheck._options.declared import Budgets, RepairOptions, outputs_of
from quantcheck._options.option import explicit_options, flag, takes_options
from quantcheck._outputs import out_folder
from quantcheck._report.report import Report, saved_report
from quantcheck._schema.report import Results
from quantcheck._scratch import scratch_folder


@takes_options(RepairOptions)
def repair(args: RepairOptions) -> Report:
    """Write a repaired copy of QUANT to the new folder `out`, and return the copy's report.

    `repair(REF, QUANT, out=...)` checks it with `compare`, and under `max_kl` also keeps in 16 bits
    what that budget needs. `repair(QUANT, out=...)` fixes what needs no reference, and checks it
    with `smoke`. The other keywords are as for `compare`.
    """
    models = [os.fspath(model) for model in (args.reference, args.quantized) if model is not None]
    if not models or is_url(models[-1]):
        raise QuantcheckError("repair needs a checkpoint: a folder or a Hub id.")
    if len(models) == 1 and (budgets := explicit_options(args, Budgets)):
        raise QuantcheckError(f"{flag(next(iter(budgets)))} needs the reference: repair REF QUANT.")
    if len(models) == 1 and args.tasks:
        raise QuantcheckError("--tasks needs the reference: repair REF QUANT.")
    if isinstance(args.prompts, Iterator):
        args = replace(args, prompts=list(args.prompts))
    out, started = out_folder(args.out, outputs_of(args), models), time.monotonic()
    with trying_to("write", out):
        if out.exists() and any(out.iterdir()):
            raise QuantcheckError(f"--out {args.out} is there already. Name a new folder.")
    with warnings.catch_warnings():
        # These import torch, and tqdm, which asks a notebook for widgets that are not needed.
        warnings.filterwarnings("ignore", "IProgress not found")
        from quantcheck._commands.repair_loop import RepairLoop
        from quantcheck._repair.log import write_log

    with ExitStack() as cleanup:
        loop = RepairLoop(args, models, cleanup, cleanup.enter_context(scratch_folder(out.parent)))
        results = loop.run()
        if loop.is_copied:
            results = _with_path_replaced(results, str(loop.folder), str(args.out))
            with trying_to("write", out):
                write_log(loop.folder, results)
                loop.folder.rename(out)
    run = results.run.model_copy(update={"seconds": round(time.monotonic() - started, 1)})
    return saved_report(results.model_copy(update={"run": run}), args)


def _with_path_replaced(results: Results, old: str, new: str) -> Results:
    """Replace a path throughout the results: the copy is checked before it has its final name."""
    old_json, new_json = (json.dumps(path, ensure_ascii=False)[1:-1] for path in (old, new))
    return Results.model_validate_json(results.model_dump_json().replace(old_json, new_json))
