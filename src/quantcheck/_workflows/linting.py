"""lint: what the files foretell, alone or as the first step of a run."""

import os
from collections.abc import Sequence
from typing import Unpack

from quantcheck._checkpoint.files import Checkpoint, read_checkpoint
from quantcheck._checkpoint.locate import locate
from quantcheck._checkpoint.schemes import declared_format
from quantcheck._diagnosis import verdict
from quantcheck._diagnosis.case import Draft
from quantcheck._diagnosis.linted import lint_drafts
from quantcheck._engines.discovery import installed_vllm
from quantcheck._errors import DamagedFileError, blaming_the_reference
from quantcheck._lint.problems import NEWEST, OLDEST, Release, Target, parse_release, spelled
from quantcheck._lint.run import LintJob, run_lint
from quantcheck._options import FlagKeywords
from quantcheck._preflight.pairing import require_related
from quantcheck._render.progress import showing_progress
from quantcheck._report import Report
from quantcheck._schema.names import ENGINE_CHECKS
from quantcheck._schema.report import Model
from quantcheck._workflows.outcome import Outcome
from quantcheck._workflows.recorded_reference import RecordedReference, names_a_recording
from quantcheck._workflows.settings import PathLike, Settings, policy_options, settle

CERTAIN_CRASH = "lint found a certain crash. To run it anyway, waive that finding with --allow"


def lint(
    quantized: PathLike,
    *,
    reference: PathLike | None = None,
    headers_only: bool = False,
    vllm_version: str | None = None,
    strict: bool | None = None,
    allow: str | Sequence[str] = (),
    engine_args: str | Sequence[str] = (),
    config: PathLike | None = None,
    json: PathLike | None = None,
    html: PathLike | None = None,
    markdown: PathLike | None = None,
    progress: bool = True,
    **flags: Unpack[FlagKeywords],
) -> Report:
    """Read a checkpoint's files, and predict load crashes and silent misloads in vLLM on a GPU.

    The keywords are the options of `quantcheck lint`, spelled as for `compare`.
    """
    given = policy_options(locals())
    source, base = os.fspath(quantized), None if reference is None else os.fspath(reference)
    settings = settle(config, [source, *filter(None, [base])], given, flags)
    words = [
        "lint",
        source,
        *(["--reference", base] if base else []),
        *["--headers-only"] * headers_only,
    ]
    outcome = Outcome(words, source, settings, json=json, html=html, markdown=markdown)
    outcome.run["engine"] = "lint"
    outcome.not_applicable |= dict.fromkeys(ENGINE_CHECKS, "lint runs no engine")
    target = Target(release_at_hand(settings), on_gpu=True, flags=settings.flags)
    trust = settings.flags.trust_remote_code

    place, ref = locate(source, with_code=trust, with_weights=not headers_only), None
    if base is not None and names_a_recording(base):
        ref = RecordedReference(base, with_activations=False).checkpoint
    elif base is not None:
        with blaming_the_reference():
            # Its few unquantized tensors are read where they lie.
            ref = read_checkpoint(locate(base, with_code=trust, with_weights=False))
    if ref is not None:
        outcome.run["reference"] = _identity(ref)
    try:
        quant = read_checkpoint(place)
        if ref is not None:
            require_related(ref, quant, may_be_cut=True)
        outcome.run["quantized"] = _identity(quant, settings.flags.shown())
        run_into(outcome, LintJob(quant, ref, target, headers_only), progress=progress)
    except DamagedFileError as error:
        return outcome.damaged(error)
    return outcome.unmeasured()


def release_at_hand(settings: Settings) -> Release:
    if settings.chosen.vllm_version is not None:
        return parse_release(str(settings.chosen.vllm_version))
    return installed_vllm() or NEWEST


def lint_first(outcome: Outcome, job: LintJob, *, progress: bool) -> bool:
    """For a run that an engine follows. Returns whether it is certain to crash."""
    run_into(outcome, job, progress=progress)
    # The engine is about to try for itself whatever lint has no rules for.
    for name, why in outcome.skipped.items():
        outcome.not_applicable[name] = why
        outcome.linted.append(Draft("not-checked", "info", f"{name} did not run: {why}.", ""))
    outcome.skipped.clear()
    found = verdict.findings(outcome.linted, str, outcome.settings.gate)
    return any(
        it.severity == "fail" and it.evidence.get("effect") == "crash" and not it.allowed
        for it in found
    )


def run_into(outcome: Outcome, job: LintJob, *, progress: bool) -> None:
    """Raises DamagedFileError."""
    with showing_progress("lint", enabled=progress and not job.headers_only) as update:
        linted = run_lint(job, lambda done: update("reading values", done))
    outcome.linted, outcome.parallel = lint_drafts(linted), linted.parallel
    outcome.skipped |= linted.skipped
    outcome.not_applicable |= linted.not_applicable
    release = job.target.release
    outcome.run |= {
        "vllm_version": spelled(release),
        "not_exercised": linted.side_parts,
        "format": str(declared_format(job.quantized).narrowest),
    }
    if not OLDEST <= release <= NEWEST:
        message = (
            f"Lint knows vLLM {spelled(OLDEST)} to {spelled(NEWEST)}, and judged "
            f"{spelled(release)} as the nearest of those."
        )
        outcome.linted.append(Draft("not-checked", "info", message, ""))


def _identity(checkpoint: Checkpoint, flags: Sequence[str] = ()) -> Model:
    """Without the files' hashes, which would take longer than all the rest."""
    return Model(
        source=checkpoint.source,
        revision=checkpoint.revision,
        weight_bytes=checkpoint.weight_bytes,
        flags=list(flags),
    )
