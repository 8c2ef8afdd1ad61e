"""smoke and compare, on a server that is already running."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace

from quantcheck._diagnosis.evidence import Evidence
from quantcheck._engines.server import offers
from quantcheck._engines.server.client import Server
from quantcheck._errors import NoReferenceError, QuantcheckError
from quantcheck._measure.encoders import Renderings
from quantcheck._measure.job import OnProgress
from quantcheck._measure.serving.answers import generate
from quantcheck._measure.serving.conditions import check_conditions
from quantcheck._measure.serving.observing import measure_scores
from quantcheck._measure.serving.same_prompt import match_prompts
from quantcheck._measure.serving.vocabulary import Vocabulary
from quantcheck._options.declared import CompareOptions, Flags, OnServer, SmokeOptions
from quantcheck._options.flags import EngineFlags
from quantcheck._options.option import stated
from quantcheck._prompts.illustrated import illustrated
from quantcheck._prompts.rows import Prompt
from quantcheck._prompts.sources import source_name
from quantcheck._render.progress import showing_progress
from quantcheck._report import Report, load_baseline
from quantcheck._schema.report import Model
from quantcheck._workflows.bench import set_up
from quantcheck._workflows.live_reference import LiveReference
from quantcheck._workflows.recorded_reference import FOR_A_SERVER
from quantcheck._workflows.references import opening, recorded, reference_of, require_comparable
from quantcheck._workflows.settings import asking, noting, preset_of, prompts_of, settle


def smoke_server(given: SmokeOptions, url: str) -> Report:
    settings = settle(given, [url], has_engine=False)
    chosen, preset = settings.chosen, preset_of(settings.chosen)
    rows, server = prompts_of(chosen, preset), _connect(url, chosen, settings.flags)
    evidence = settings.opening(["smoke", *_words(server, chosen)], server.url, "server")
    evidence = asking(evidence, source_name(chosen.prompts), rows, preset)
    with _introduced(server, chosen.model, chosen.progress) as update:
        if not server.is_down:
            most = offers.most_pictures(server)
            rows = illustrated(rows, preset, most, f"{server.url} takes {most}")
            generate(server, rows, preset, None, update)
            check_conditions(server, preset, update)
    return settings.report(_with_replies(replace(evidence, prompts=rows), server))


def compare_server(given: CompareOptions, source: str, url: str) -> Report:
    # The policy's flags still say where the reference runs.
    settings = replace(settle(given, [source, url]), flags=EngineFlags())
    chosen, baseline = settings.chosen, load_baseline(settings.gate.baseline)
    flags = stated(replace(given, trust_remote_code=None), Flags)
    server = _connect(url, chosen, EngineFlags().changed(flags).followed_by(given.engine_args))
    bench = set_up(
        chosen.engine, progress=chosen.progress, no_cache=chosen.no_cache, flags=settings.ref_flags
    )
    ref, settings = reference_of(source, bench, settings, FOR_A_SERVER)
    words = ["compare", source, *_words(server, chosen)]
    evidence = opening(settings.opening(words, server.url, "server"), ref, baseline)
    # A server that is down is known before the reference has run for an hour.
    with _introduced(server, chosen.model, chosen.progress):
        prompts = _within_its_limit(server, ref.prompts)
    if server.is_down or ref.shortage:
        return settings.report(_with_replies(replace(evidence, halted=ref.shortage), server))
    require_comparable(evidence, ref)
    try:
        with ref.recording() as recording:
            evidence = recorded(evidence, ref, recording)
            vocabulary = Vocabulary(ref.checkpoint.folder, settings.ref_flags)
            renderings = Renderings(ref.checkpoint.folder, settings.ref_flags)
            follow = ref.follow if isinstance(ref, LiveReference) else None
            with showing_progress("server", enabled=chosen.progress) as update:
                replies = generate(server, prompts, ref.preset, recording.manifest, update)
                check_conditions(server, ref.preset, update)
                if not server.is_down:
                    ids = match_prompts(server, recording.manifest, replies, vocabulary, renderings)
                    measure_scores(server, recording, replies, ids, vocabulary, follow, update)
            recording.require_unchanged()
    except NoReferenceError as error:
        evidence = replace(evidence, halted=str(error))
    return settings.report(_with_replies(evidence, server))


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
    most = offers.most_pictures(server) if any(it.pictures for it in prompts) else 0
    for prompt in prompts:
        if len(prompt.pictures) > most and prompt.cut_to is None and not server.is_down:
            raise QuantcheckError(f"{prompt.origin} has more pictures than {server.url} takes.")
    return [it if len(it.pictures) <= most else None for it in prompts]


def _with_replies(evidence: Evidence, server: Server) -> Evidence:
    model = Model(source=server.url, revision=server.shown(server.model) or None)
    evidence = noting(evidence, quantized=model)
    server.seen.silence = server.seen.silence or evidence.halted
    return replace(evidence, served=server.seen)
