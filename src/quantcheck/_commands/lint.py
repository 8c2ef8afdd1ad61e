"""lint: what the files foretell, alone or as the first step of a run."""

import os
from dataclasses import replace
from functools import partial

from quantcheck._checkpoint.files import read_checkpoint
from quantcheck._checkpoint.served import as_served, locate_served
from quantcheck._checks.evidence import Evidence
from quantcheck._commands.recorded_reference import FOR_LINT, RecordedReference, names_a_recording
from quantcheck._commands.settings import identity, noting, resolve_options
from quantcheck._engines.discovery import installed_vllm
from quantcheck._errors import DamagedFileError, QuantcheckError, blaming_the_reference
from quantcheck._lint.flags import require_known
from quantcheck._lint.problems import Target
from quantcheck._lint.records import Linted
from quantcheck._lint.run import Lint, LintJob
from quantcheck._options.declared import Linting, LintOptions
from quantcheck._options.flags import EngineFlags
from quantcheck._options.option import spelled, takes
from quantcheck._progress import showing_progress
from quantcheck._report.report import Report
from quantcheck._runner.preflight.pairing import require_related
from quantcheck._schema.problems import NEWEST, Problem, Release, release_name, release_of


@takes(LintOptions)
def lint(given: LintOptions) -> Report:
    """Read a checkpoint's files, and predict load crashes and silent misloads in vLLM on a GPU.

    The keywords are the options of `quantcheck lint`, spelled as for `compare`.
    """
    source = os.fspath(given.quantized)
    base = None if given.reference is None else os.fspath(given.reference)
    settings = resolve_options(given, [source, *filter(None, [base])])
    words = spelled({"reference": [base] if base else [], "headers_only": given.headers_only})
    evidence = settings.opening(["lint", source, *words], source, "lint")
    target = Target(release_at_hand(settings.chosen), on_gpu=True, flags=settings.flags)
    require_known(target)

    place, ref = locate_served(source, settings.flags, with_weights=not given.headers_only), None
    if base is not None and names_a_recording(base):
        ref = RecordedReference(base, FOR_LINT).served(settings.ref_flags)
    elif base is not None:
        with blaming_the_reference():
            # Its few unquantized tensors are read where they lie.
            stored = read_checkpoint(locate_served(base, settings.ref_flags, with_weights=False))
        ref = as_served(stored, settings.ref_flags)
    evidence = noting(evidence, reference=ref and identity(ref, EngineFlags()))
    try:
        quant = read_checkpoint(place)
        if ref is not None:
            require_related(ref, quant, may_be_cut=True)
        evidence = noting(evidence, quantized=identity(quant, settings.flags))
        begun = Lint(LintJob(quant, ref, target, is_alone=True))
        linted = begun.of_headers if given.headers_only else finished(begun, given.progress)
        evidence = replace(evidence, linted=linted)
    except DamagedFileError as error:
        evidence = damaged(evidence, error)
    return settings.report(evidence)


def release_at_hand(chosen: Linting) -> Release:
    if (asked := chosen.vllm_version) is None:
        return installed_vllm() or NEWEST
    if (release := release_of(str(asked))) is None:
        example = release_name(NEWEST)
        raise QuantcheckError(f"--vllm-version {asked}: give a release, such as {example}.")
    return release


def finished(begun: Lint, shows_progress: bool) -> Linted:
    """Raises DamagedFileError."""
    with showing_progress("lint", enabled=shows_progress) as update:
        return begun.whole(partial(update, "reading values"))


def damaged(evidence: Evidence, error: DamagedFileError) -> Evidence:
    problem = Problem("damaged-file", str(error), "Copy, download or export the checkpoint again.")
    return replace(evidence, problems=(problem,), halted="its files are damaged")
