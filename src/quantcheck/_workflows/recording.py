"""record: the reference's side of a comparison, in a folder that then stands in for it."""

import os
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Unpack

from quantcheck._checkpoint.files import Checkpoint
from quantcheck._checkpoint.stand_in import SKETCHES, write_stand_in
from quantcheck._diagnosis.case import Draft
from quantcheck._diagnosis.engine import placement_notices, skip_reason
from quantcheck._errors import QuantcheckError, blaming_the_reference
from quantcheck._lint.drift.sketches import write_sketches
from quantcheck._measure.job import EngineFailedError
from quantcheck._options import FlagKeywords
from quantcheck._prompts.sources import PromptSource, TemplateKwargs
from quantcheck._recording.export import export, require_replaceable
from quantcheck._recording.manifest import Manifest
from quantcheck._render.text import size
from quantcheck._report import Report
from quantcheck._schema.names import LINT_CHECKS
from quantcheck._workflows.bench import set_up
from quantcheck._workflows.live_reference import LiveReference
from quantcheck._workflows.outcome import Outcome
from quantcheck._workflows.settings import PathLike, policy_options, settle


def record(
    reference: PathLike,
    out: PathLike,
    *,
    preset: str | None = None,
    prompts: PromptSource = None,
    prompts_split: str | None = None,
    prompts_column: str | None = None,
    chat_template_kwargs: TemplateKwargs = None,
    max_new_tokens: int | None = None,
    engine: str | None = None,
    no_cache: bool = False,
    allow: str | Sequence[str] = (),
    engine_args: str | Sequence[str] = (),
    ref_args: str | Sequence[str] = (),
    config: PathLike | None = None,
    json: PathLike | None = None,
    progress: bool = True,
    **flags: Unpack[FlagKeywords],
) -> Report:
    """Run the reference once, and store its side in the folder `out`.

    That folder then stands in for the reference in `compare` and `lint`, on any machine. The
    keywords are as for `compare`, and here every engine flag is for the reference.
    """
    given, source, name = policy_options(locals()), os.fspath(reference), os.fspath(out)
    settings = settle(config, [source], given, flags).all_for_reference(flags, engine_args)
    folder = _output_folder(name, json)
    words = ["record", source, "--out", name]
    outcome = Outcome(words, name, settings, json=json, html=None, markdown=None)
    outcome.not_applicable |= dict.fromkeys(("compiled", *LINT_CHECKS), "there is no QUANT yet")
    rows = outcome.load_prompts()
    bench = set_up(settings.chosen.engine, progress=progress, no_cache=no_cache)
    outcome.run["engine"] = bench.engine

    ref = LiveReference(source, bench, settings, rows)
    if ref.shortage:
        return outcome.stopped(ref.shortage)
    identity = outcome.run["reference"] = ref.identify()
    try:
        with ref.recording(identity) as recording:
            named = {"reference": identity, "prompts_source": outcome.run["prompts"]["source"]}
            manifest = recording.manifest.model_copy(update=named)
            stored = export(recording.folder, manifest, folder, partial(_stand_in, ref.checkpoint))
    except EngineFailedError as failure:
        return outcome.stopped(skip_reason(failure.crash, "The reference"))
    outcome.note_recording(recording)
    outcome.run |= manifest.engine.model_dump(include={"version", "device", "dtype", "kernels"})
    outcome.run["engine"] = manifest.engine.name
    outcome.skipped |= manifest.skipped
    notices = placement_notices(outcome.run["reference"])
    return outcome.unmeasured(_stored_notice(name, manifest, stored), *notices)


def _output_folder(name: str, json: PathLike | None) -> Path:
    if not name.strip() or "\0" in name:
        raise QuantcheckError("--out needs the name of a folder.")
    folder = Path(name).expanduser().resolve()
    if json is not None and Path(json).expanduser().resolve().is_relative_to(folder):
        raise QuantcheckError(f"--json can't be written into {name}, which is the recording.")
    require_replaceable(folder)
    return folder


def _stand_in(checkpoint: Checkpoint, folder: Path) -> None:
    write_stand_in(checkpoint, folder)
    with blaming_the_reference():
        write_sketches(checkpoint, folder / SKETCHES)


def _stored_notice(name: str, manifest: Manifest, stored: int) -> Draft:
    tokens = sum(len(it.token_ids) - it.first_scored for it in manifest.sequences)
    message = (
        f"{name} holds {tokens:,} scored tokens in {size(stored)}. Give it to `compare` or `lint` "
        "in place of the reference."
    )
    return Draft("recorded", "info", message, "", evidence={"tokens": tokens, "bytes": stored})
