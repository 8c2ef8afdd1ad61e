"""smoke and compare, on a server that is already running."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace

from quantcheck._checks import registry
from quantcheck._checks.evidence import Evidence
from quantcheck._checks.steps import ServerReference, ServerRun
from quantcheck._commands.live_reference import LiveReference
from quantcheck._commands.recorded_reference import FOR_A_SERVER
from quantcheck._commands.references import (
    recorded,
    reference_of,
    require_comparable,
    with_reference,
)
from quantcheck._commands.settings import asking, noting, preset_of, prompts_of, resolve_options
from quantcheck._engines.openai import offers
from quantcheck._engines.openai.client import Server
from quantcheck._engines.registry import SERVER
from quantcheck._errors import NoReferenceError, QuantcheckError
from quantcheck._options.declared import CompareOptions, Flags, OnServer, SmokeOptions
from quantcheck._options.flags import EngineFlags
from quantcheck._options.option import stated
from quantcheck._progress import OnProgress, showing_progress
from quantcheck._prompts.image_prompts import with_image_prompts
from quantcheck._prompts.rows import Prompt
from quantcheck._prompts.sources import source_name
from quantcheck._report.json_file import load_baseline
from quantcheck._report.report import Report
from quantcheck._runner.engine_runner import set_up
from quantcheck._schema.report import Model


def smoke_server(given: SmokeOptions, url: str) -> Report:
    settings = resolve_options(given, [url], has_engine=False)
    chosen, preset = settings.chosen, preset_of(settings.chosen)
    rows, server = prompts_of(chosen, preset), _connect(url, chosen, settings.flags)
    evidence = settings.opening(["smoke", *_words(server, chosen)], server.url, SERVER)
    evidence = asking(evidence, source_name(chosen.prompts), rows, preset)
    with _introduced(server, chosen.model, chosen.progress) as update:
        if not server.is_down:
            most = offers.max_images(server)
            rows = with_image_prompts(rows, preset, most, f"{server.url} takes {most}")
            _run_checks(ServerRun(server, list(rows), preset, update))
    return settings.report(_with_replies(replace(evidence, prompts=rows), server))


def compare_server(given: CompareOptions, source: str, url: str) -> Report:
    # The policy's flags still say where the reference runs.
    settings = replace(resolve_options(given, [source, url]), flags=EngineFlags())
    chosen, baseline = settings.chosen, load_baseline(settings.gate.baseline)
    flags = stated(replace(given, trust_remote_code=None), Flags)
    server = _connect(url, chosen, EngineFlags().changed(flags).followed_by(given.engine_args))
    runner = set_up(
        chosen.engine, progress=chosen.progress, no_cache=chosen.no_cache, flags=settings.ref_flags
    )
    ref, settings = reference_of(source, runner, settings, FOR_A_SERVER)
    words = ["compare", source, *_words(server, chosen)]
    evidence = with_reference(settings.opening(words, server.url, SERVER), ref, baseline)
    # A server that is down is known before the reference has run for an hour.
    with _introduced(server, chosen.model, chosen.progress):
        prompts = _within_its_limit(server, ref.prompts)
    if server.is_down or ref.shortage:
        return settings.report(_with_replies(replace(evidence, halted=ref.shortage), server))
    require_comparable(evidence, ref)
    try:
        with ref.recording() as recording:
            evidence = recorded(evidence, ref, recording)
            follow = ref.follow if isinstance(ref, LiveReference) else None
            held_to = ServerReference(recording, ref.checkpoint.folder, settings.ref_flags, follow)
            with showing_progress("server", enabled=chosen.progress) as update:
                _run_checks(ServerRun(server, prompts, ref.preset, update, held_to))
            recording.require_unchanged()
    except NoReferenceError as error:
        evidence = replace(evidence, halted=str(error))
    return settings.report(_with_replies(evidence, server))


def _run_checks(run: ServerRun) -> None:
    for step in registry.in_dependency_order("workflow", "on_server"):
        step(run)


def _connect(url: str, chosen: OnServer, flags: EngineFlags) -> Server:
    if shown := flags.shown():
        raise QuantcheckError(f"{' '.join(shown)} can't change a server that is already running.")
    if not (math.isfinite(chosen.timeout) and chosen.timeout > 0):
        raise QuantcheckError(f"--timeout must be a positive number of seconds: {chosen.timeout}.")
    return Server(url, chosen.timeout)


def _words(server: Server, chosen: OnServer) -> list[str]:
    """The server's own spelling of its URL has no password in it."""
    return [server.url, *(["--model", chosen.model] if chosen.model else [])]


@contextmanager
def _introduced(server: Server, model: str | None, progress: bool) -> Iterator[OnProgress]:
    with showing_progress("server", enabled=progress) as update:
        update("asking what it offers", None)
        offers.introduce(server, model)
        yield update


def _within_its_limit(server: Server, prompts: list[Prompt]) -> list[Prompt | None]:
    """None in place of a built-in prompt that has more pictures than the server takes."""
    most = offers.max_images(server) if any(it.images for it in prompts) else 0
    for prompt in prompts:
        if len(prompt.images) > most and prompt.cut_to is None and not server.is_down:
            raise QuantcheckError(f"{prompt.origin} has more pictures than {server.url} takes.")
    return [it if len(it.images) <= most else None for it in prompts]


def _with_replies(evidence: Evidence, server: Server) -> Evidence:
    model = Model(source=server.url, revision=server.shown(server.model) or None)
    evidence = noting(evidence, quantized=model)
    server.seen.silence = server.seen.silence or evidence.halted
    return replace(evidence, served=server.seen)
