"""Start a job's engine, in the child process."""

import gc
from collections.abc import Callable
from typing import Any

from quantcheck._checkpoint.files import Checkpoint, read_checkpoint
from quantcheck._checkpoint.locate import Located
from quantcheck._checks.session import Session
from quantcheck._checks.vision.processed_images import (
    ProcessedImages,
)
from quantcheck._engines.encoders import Renderings, load_encoder
from quantcheck._engines.interface import Engine, Launch
from quantcheck._errors import QuantcheckError, describe
from quantcheck._prompts.encode import load_tokenizer
from quantcheck._prompts.jinja_encoder import JinjaEncoder
from quantcheck._prompts.templates import tokenizer_folder
from quantcheck._runner.job import Job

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

    def start(self, prompt_ids: list[list[int]], *processed_sets: ProcessedImages) -> Session:
        patience = self.checkpoint.weight_bytes / _SLOWEST_LOAD_BYTES_PER_SECOND
        self._send(stage="starting the engine", extra_seconds=patience)
        launch = _launch(self._job, self.checkpoint, prompt_ids, processed_sets)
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


def _require_working_engine(job: Job) -> None:
    if job.engine != "vllm":
        return
    try:
        from quantcheck._engines.vllm import engine
    except Exception as error:
        raise QuantcheckError(
            f"vLLM is installed but does not start ({describe(error)}). "
            "Repair it, or pass --engine transformers."
        ) from error
    for flags in filter(None, (job.flags, job.next_flags)):
        engine.engine_settings(flags)  # type: ignore[attr-defined]


def _launch(
    job: Job,
    checkpoint: Checkpoint,
    prompt_ids: list[list[int]],
    processed_sets: tuple[ProcessedImages, ...],
) -> Launch:
    shown = [it for processed in processed_sets for it in processed.prepared.values()]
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
        compiled=job.mode == "compiled",
        failed_flags=job.failed_flags,
        images=max((len(it.images) for it in shown), default=0),
        has_other_pixels=any(
            it.prepared != processed_sets[0].prepared for it in processed_sets[1:]
        ),
        speculates=job.mode == "speculative",
    )


def _start_engine(job: Job, launch: Launch, tokenizer: Any) -> Engine:
    if job.engine == "vllm":
        from quantcheck._engines.vllm.engine import VllmEngine

        return VllmEngine(launch)
    if job.streamed:
        from quantcheck._engines.transformers.disk_offload import DiskOffloadEngine

        return DiskOffloadEngine(launch, tokenizer.eos_token_id)
    from quantcheck._engines.transformers.engine import TransformersEngine

    return TransformersEngine(launch, tokenizer.eos_token_id)
