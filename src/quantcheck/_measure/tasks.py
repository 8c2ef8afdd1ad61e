"""From a job to its measurements: check what can be checked, start the engine, run the passes."""

import gc
from collections.abc import Callable
from typing import Any

from quantcheck._checkpoint.files import Checkpoint, read_checkpoint
from quantcheck._checkpoint.locate import Located
from quantcheck._engines.interface import Engine, Launch
from quantcheck._errors import QuantcheckError, describe
from quantcheck._measure.albums import Album, both_albums, own_album
from quantcheck._measure.alone import measure_alone
from quantcheck._measure.candidate import measure_candidate, measure_compiled
from quantcheck._measure.encoders import Renderings, load_encoder
from quantcheck._measure.job import Job
from quantcheck._measure.reference import follow, record_reference
from quantcheck._measure.session import Session
from quantcheck._measure.speculation import measure_speculation
from quantcheck._prompts.encode import load_tokenizer, require_room
from quantcheck._prompts.encoder import Encoder
from quantcheck._prompts.jinja_encoder import JinjaEncoder
from quantcheck._prompts.templates import tokenizer_folder
from quantcheck._recording.manifest import Manifest
from quantcheck._recording.store import read_manifest, seal
from quantcheck._recording.tensors import TensorFiles
from quantcheck._schema.measurements import Measurements
from quantcheck._schema.report import Model

# Loading shows no progress, so it gets longer before it counts as hung: this slow a disk.
_SLOWEST_LOAD_BYTES_PER_SECOND = 20e6
# Room for a template that is a little longer than the reference's.
_SPARE_CONTEXT = 64
_MOST_CACHED_TOKENS = 16_384


class Starter:
    """What is read before a job's engine starts."""

    def __init__(self, job: Job, send: Callable[..., None]) -> None:
        self._job, self._send = job, send
        self.checkpoint = read_checkpoint(Located(job.source, job.folder))
        _require_working_engine(job)
        self.tokenizer = load_tokenizer(
            str(tokenizer_folder(job.folder, job.flags)), trust_remote_code=job.flags.trusts_code
        )
        self._in_vllm = job.engine == "vllm"
        self.encoder = load_encoder(self.tokenizer, job.folder, job.flags, in_vllm=self._in_vllm)

    def start(self, prompt_ids: list[list[int]], *albums: Album) -> Session:
        patience = self.checkpoint.weight_bytes / _SLOWEST_LOAD_BYTES_PER_SECOND
        self._send(stage="starting the engine", extra_seconds=patience)
        launch = _launch(self._job, self.checkpoint, prompt_ids, albums)
        # vLLM collects garbage as it starts, and would walk all that was imported.
        gc.freeze()
        engine = _start_engine(self._job, launch, self.tokenizer)
        session = Session(engine, launch, self.tokenizer, self._send)
        session.encoder = self.encoder
        if isinstance(self.encoder, JinjaEncoder) and (why := self.encoder.why_not_vllm):
            session.info.notices.append(f"Chats were not rendered by vLLM: {why}.")
        if folder := self._job.reference_folder:
            flags = self._job.flags.for_reference()
            session.reference_renderings = Renderings(folder, flags, in_vllm=self._in_vllm)
        gc.freeze()
        gc.enable()
        return session


def perform(job: Job, send: Callable[..., None]) -> Measurements:
    starter = Starter(job, send)
    checkpoint, start = starter.checkpoint, starter.start
    context = job.flags.max_model_len or checkpoint.context
    if any(it.pictures for it in job.prompts):
        send(stage="preparing pictures")
    if job.recording and job.task in ("compare", "compiled"):
        manifest = read_manifest(job.recording)
        albums = () if job.task == "compiled" else both_albums(job, context, manifest)
        session = start(manifest.prompt_ids, *albums).against(manifest, job.recording)
        return measure_candidate(session, *albums) if albums else measure_compiled(session)
    if job.recording and job.task == "follow":
        session = start([it.token_ids for it in job.followed])
        session.files = TensorFiles(job.recording)
        follow(session, job.followed)
        return session.found
    album = own_album(job, context)
    prompt_ids = _encode(job, checkpoint, starter.encoder, album)
    session = start(prompt_ids, album)
    if job.task == "speculate":
        return measure_speculation(session, prompt_ids, job.flags, job.preset)
    if job.recording is None:
        return measure_alone(session, job.prompts, prompt_ids, job.preset, album)
    manifest = Manifest(
        reference=job.identity or Model(source=job.source),
        engine=session.info,
        streamed=job.streamed,
        preset=job.preset,
        prompts=job.prompts,
        prompt_ids=prompt_ids,
        speculation=job.speculation,
    )
    record_reference(session.against(manifest, job.recording), album)
    seal(job.recording, manifest)
    return Measurements(engine=session.info)


def _require_working_engine(job: Job) -> None:
    if job.engine != "vllm":
        return
    try:
        from quantcheck._engines.vllm_engine import engine
    except Exception as error:
        raise QuantcheckError(
            f"vLLM is installed but does not start ({describe(error)}). "
            "Repair it, or pass --engine transformers."
        ) from error
    for flags in filter(None, (job.flags, job.next_flags)):
        engine.engine_settings(flags)  # type: ignore[attr-defined]


def _encode(job: Job, checkpoint: Checkpoint, encoder: Encoder, album: Album) -> list[list[int]]:
    context, new_tokens = job.flags.max_model_len or checkpoint.context, job.preset.max_new_tokens
    vocabulary = checkpoint.size("vocab_size")
    encoded = []
    for index, prompt in enumerate(job.prompts):
        if prompt.pictures:
            encoded.append(album.prepared[index].token_ids if index in album.prepared else [])
            continue
        ids = encoder.encode_to_fit(
            prompt, context=context, new_tokens=new_tokens, vocabulary=vocabulary
        )
        require_room(prompt, len(ids), new_tokens if prompt.messages else 0, job.next_context)
        encoded.append(ids)
    return encoded


def _launch(
    job: Job, checkpoint: Checkpoint, prompt_ids: list[list[int]], albums: tuple[Album, ...]
) -> Launch:
    shown = [it for album in albums for it in album.prepared.values()]
    prompt_ids = [*prompt_ids, *(it.filled_ids for it in shown)]
    lengths = [len(ids) + job.preset.max_new_tokens + 1 for ids in prompt_ids]
    needed = max(lengths) + _SPARE_CONTEXT
    context = job.flags.max_model_len or min(needed, checkpoint.context or needed)
    # A cache hands out whole blocks, of up to 128 tokens.
    cache_tokens = min(sum(length + 128 for length in lengths) * 3 // 2, _MOST_CACHED_TOKENS)
    return Launch(
        checkpoint,
        job.flags,
        context,
        cache_tokens,
        compiled=job.task == "compiled",
        failed_flags=job.failed_flags,
        pictures=max((len(it.images) for it in shown), default=0),
        has_other_pixels=any(it.prepared != albums[0].prepared for it in albums[1:]),
        speculates=job.task == "speculate",
    )


def _start_engine(job: Job, launch: Launch, tokenizer: Any) -> Engine:
    if job.engine == "vllm":
        from quantcheck._engines.vllm_engine.engine import VllmEngine

        return VllmEngine(launch)
    if job.streamed:
        from quantcheck._engines.transformers_engine.streaming import StreamingEngine

        return StreamingEngine(launch, tokenizer.eos_token_id)
    from quantcheck._engines.transformers_engine.engine import TransformersEngine

    return TransformersEngine(launch, tokenizer.eos_token_id)
