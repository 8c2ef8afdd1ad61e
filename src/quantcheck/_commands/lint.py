"""lint: what the files predict of vLLM, by itself or as the first step of a run."""

import os
from dataclasses import replace
from functools import partial

from quantcheck._checkpoint.files import Checkpoint, read_checkpoint
from quantcheck._checkpoint.served import as_served, locate_served
from quantcheck._checks import registry
from quantcheck._checks.evidence import Evidence
from quantcheck._checks.steps import BothModels
from quantcheck._commands.recorded_reference import FOR_LINT, RecordedReference, names_a_recording
from quantcheck._commands.run_info import describe_model, with_run
from quantcheck._commands.settings import resolve_options
from quantcheck._engines.discovery import installed_vllm
from quantcheck._errors import DamagedFileError, QuantcheckError, blaming_the_reference
from quantcheck._lint.flags import require_known
from quantcheck._lint.problems import Target
from quantcheck._lint.records import Linted
from quantcheck._lint.run import Lint, LintJob
from quantcheck._options.declared import LintOptions, VllmVersionOption
from quantcheck._options.flags import EngineFlags
from quantcheck._options.option import options_argv, takes_options
from quantcheck._progress import showing_progress
from quantcheck._report.report import Report
from quantcheck._runner.preflight.pairing import require_related
from quantcheck._schema.problems import NEWEST, Problem, Release, release_name, release_of


@takes_options(LintOptions)
def lint(args: LintOptions) -> Report:
    """Read a checkpoint's files, and predict load crashes and silent misloads in vLLM on a GPU.

    The keywords are the options of `quantcheck lint`, spelled as for `compare`.
    """
    source = os.fspath(args.quantized)
    reference_source = None if args.reference is None else os.fspath(args.reference)
    settings = resolve_options(args, [source, *filter(None, [reference_source])])
    argv = options_argv(
        {
            "reference": [reference_source] if reference_source else [],
            "headers_only": args.headers_only,
            "download_reference": args.download_reference,
        }
    )
    if args.download_reference and (args.headers_only or reference_source is None):
        raise QuantcheckError("--download-reference needs --reference, and no --headers-only.")
    evidence = settings.new_evidence(["lint", source, *argv], source, "lint")
    target = Target(target_release(settings.options), on_gpu=True, flags=settings.flags)
    require_known(target)

    located, reference = (
        locate_served(source, settings.flags, with_weights=not args.headers_only),
        None,
    )
    if reference_source is not None and names_a_recording(reference_source):
        reference = RecordedReference(reference_source, FOR_LINT).served(settings.ref_flags)
    elif reference_source is not None:
        with blaming_the_reference():
            # Unless it is downloaded, the few tensors that lint compares are read in place.
            stored = read_checkpoint(
                locate_served(
                    reference_source, settings.ref_flags, with_weights=args.download_reference
                )
            )
        reference = as_served(stored, settings.ref_flags)
    evidence = with_run(evidence, reference=reference and describe_model(reference, EngineFlags()))
    try:
        quantized = read_checkpoint(located)
        if reference is not None:
            require_related(reference, quantized, may_have_fewer_layers=True)
        evidence = with_run(evidence, quantized=describe_model(quantized, settings.flags))
        started = Lint(LintJob(quantized, reference, target, is_alone=True))
        linted = started.of_headers if args.headers_only else finish_lint(started, args.progress)
        evidence = replace(evidence, linted=linted)
        if reference is not None and not args.headers_only:
            evidence = read_files(evidence, quantized, reference, shows_progress=args.progress)
    except DamagedFileError as error:
        evidence = with_damaged_file(evidence, error)
    return settings.judge_and_save(evidence)


def target_release(options: VllmVersionOption) -> Release:
    """Return the vLLM release to lint for: the one asked for, or installed, or the newest."""
    if (asked := options.vllm_version) is None:
        return installed_vllm() or NEWEST
    if (release := release_of(str(asked))) is None:
        example = release_name(NEWEST)
        raise QuantcheckError(f"--vllm-version {asked}: give a release, such as {example}.")
    return release


def finish_lint(started: Lint, shows_progress: bool) -> Linted:
    """Scan the tensors' values, and return all of lint's results. Raises DamagedFileError."""
    with showing_progress("lint", enabled=shows_progress) as update:
        return started.with_values(partial(update, "reading values"))


def read_files(
    evidence: Evidence, quantized: Checkpoint, reference: Checkpoint, *, shows_progress: bool
) -> Evidence:
    """Let each check that needs no engine read both models' files."""
    with showing_progress("files", enabled=shows_progress) as update:
        for step in registry.in_dependency_order("workflow", "read_files"):
            evidence = step(evidence, BothModels(quantized, reference, update))
    return evidence


def with_damaged_file(evidence: Evidence, error: DamagedFileError) -> Evidence:
    problem = Problem("damaged-file", str(error), "Copy, download or export the checkpoint again.")
    return replace(evidence, problems=(problem,), halted="its files are damaged")
