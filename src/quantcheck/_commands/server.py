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
    reference_of,
    require_comparable,
    with_recording,
    with_reference,
)
from quantcheck._commands.run_info import with_prompts, with_run
from quantcheck._commands.settings import preset_of, prompts_of, resolve_options
from quantcheck._engines.openai import features as offers
from quantcheck._engines.openai.client import Server
from quantcheck._engines.openai.templates import takes_template_kwargs, within_support
from quantcheck._engines.registry import SERVER
from quantcheck._errors import NoReferenceError, QuantcheckError
from quantcheck._options.declared import (
    CompareOptions,
    Flags,
    ServerOptions,
    SmokeOptions,
    Workload,
)
from quantcheck._options.flags import EngineFlags
from quantcheck._options.option import checked, explicit_options, options_argv
from quantcheck._options.presets import Preset
from quantcheck._progress import OnProgress, showing_progress
from quantcheck._prompts.image_prompts import with_image_prompts
from quantcheck._prompts.rows import Prompt
from quantcheck._prompts.sources import parse_template_kwargs, source_name
from quantcheck._prompts.traffic import traffic_chats, with_template_kwargs
from quantcheck._report.json_file import load_baseline
from quantcheck._report.report import Report
from quantcheck._runner.engine_runner import set_up
from quantcheck._schema.report import Model


def smoke_server(args: SmokeOptions, url: str) -> Report:
    settings = resolve_options(args, [url], has_engine=False)
    options, preset = settings.options, preset_of(settings.options)
    prompts, server = prompts_of(options, preset), _connect(url, options, settings.flags)
    evidence = settings.new_evidence(["smoke", *_argv(server, options)], server.url, SERVER)
    evidence = with_prompts(evidence, source_name(options.prompts), prompts, preset)
    with _discovering(server, options.model, options.progress) as update:
        if not server.is_down:
            most = offers.max_images(server)
            prompts = with_image_prompts(prompts, preset, most, f"{server.url} takes {most}")
            prompts += _traffic_for(server, options, preset)
            _run_checks(ServerRun(server, list(prompts), preset, update, soak=options.soak))
    return settings.judge_and_save(_with_replies(replace(evidence, prompts=prompts), server))


def compare_server(args: CompareOptions, source: str, url: str) -> Report:
    # The policy's flags still say where the reference runs.
    settings = replace(resolve_options(args, [source, url]), flags=EngineFlags())
    options, baseline = settings.options, load_baseline(settings.gate.baseline)
    flags = explicit_options(replace(args, trust_remote_code=None), Flags)
    server = _connect(url, options, EngineFlags().changed(flags).followed_by(args.engine_args))
    runner = set_up(
        options.engine,
        progress=options.progress,
        no_cache=options.no_cache,
        flags=settings.ref_flags,
    )
    reference, settings = reference_of(source, runner, settings, FOR_A_SERVER)
    reference.load_tasks(options)
    argv = ["compare", source, *_argv(server, options)]
    evidence = with_reference(settings.new_evidence(argv, server.url, SERVER), reference, baseline)
    # A server that is down is known before the reference has run for an hour.
    with _discovering(server, options.model, options.progress):
        prompts = within_support(server, _within_image_limit(server, reference.prompts))
    if server.is_down or reference.shortage:
        return settings.judge_and_save(
            _with_replies(replace(evidence, halted=reference.shortage), server)
        )
    require_comparable(evidence, reference)
    try:
        with reference.recording() as recording:
            evidence = with_recording(evidence, reference, recording)
            follow = reference.follow if isinstance(reference, LiveReference) else None
            held_to = ServerReference(
                recording, reference.checkpoint.folder, settings.ref_flags, follow
            )
            with showing_progress("server", enabled=options.progress) as update:
                _run_checks(
                    ServerRun(
                        server,
                        prompts,
                        reference.preset,
                        update,
                        held_to,
                        reference.tasks,
                        options.soak,
                    )
                )
            recording.require_unchanged()
    except NoReferenceError as error:
        evidence = replace(evidence, halted=str(error))
    return settings.judge_and_save(_with_replies(evidence, server))


def _run_checks(run: ServerRun) -> None:
    for step in registry.in_dependency_order("workflow", "on_server"):
        step(run)


def _traffic_for(server: Server, options: Workload, preset: Preset) -> list[Prompt]:
    """Return the traffic chats that the server takes. A user's own prompts replace them."""
    if options.prompts is not None:
        return []
    users = parse_template_kwargs(options.chat_template_kwargs)
    chats = traffic_chats(preset, users)
    switched = next((chat for chat in chats if (chat.chat_template_kwargs or {}) != users), None)
    if switched and not takes_template_kwargs(server, switched):
        chats = [with_template_kwargs(chat, users) for chat in chats]
    return list(filter(None, within_support(server, list(chats))))


def _connect(url: str, options: ServerOptions, flags: EngineFlags) -> Server:
    if shown := flags.shown():
        raise QuantcheckError(f"{' '.join(shown)} can't change a server that is already running.")
    if not (math.isfinite(options.timeout) and options.timeout > 0):
        raise QuantcheckError(f"--timeout must be a positive number of seconds: {options.timeout}.")
    checked({"soak": options.soak}, ServerOptions)
    return Server(url, options.timeout)


def _argv(server: Server, options: ServerOptions) -> list[str]:
    """Return the command's arguments for the server. `server.url` has no password in it."""
    given = {"model": options.model, "soak": options.soak}
    return [server.url, *options_argv({name: value for name, value in given.items() if value})]


@contextmanager
def _discovering(server: Server, model: str | None, progress: bool) -> Iterator[OnProgress]:
    """Find out what the server offers, and yield the progress callback."""
    with showing_progress("server", enabled=progress) as update:
        update("asking what it offers", None)
        offers.discover_routes(server, model)
        yield update


def _within_image_limit(server: Server, prompts: list[Prompt]) -> list[Prompt | None]:
    """Replace with None each built-in prompt that has more images than the server takes."""
    most = offers.max_images(server) if any(prompt.images for prompt in prompts) else 0
    for prompt in prompts:
        if len(prompt.images) > most and not prompt.is_builtin and not server.is_down:
            raise QuantcheckError(f"{prompt.origin} has more images than {server.url} takes.")
    return [prompt if len(prompt.images) <= most else None for prompt in prompts]


def _with_replies(evidence: Evidence, server: Server) -> Evidence:
    model = Model(source=server.url, revision=server.shown(server.model) or None)
    evidence = with_run(evidence, quantized=model)
    server.seen.context = server.context
    server.seen.silence = server.seen.silence or evidence.halted
    return replace(evidence, served=server.seen)
