"""Start a job's engine, in the child process."""

import gc
from collections.abc import Callable
from dataclasses import replace

from quantcheck._checkpoint.files import Checkpoint, read_checkpoint
from quantcheck._checkpoint.locate import Located
from quantcheck._checks.inputs import ProcessedImages
from quantcheck._checks.planning import reasoning_limit
from quantcheck._checks.session import Session
from quantcheck._engines.discovery import installed_vllm
from quantcheck._engines.encoders import Renderings, load_encoder
from quantcheck._engines.interface import Launch, load_engine_class
from quantcheck._engines.registry import capabilities_of
from quantcheck._options import roles
from quantcheck._prompts.encode import load_tokenizer
from quantcheck._prompts.jinja_encoder import JinjaEncoder
from quantcheck._prompts.templates import tokenizer_folder
from quantcheck._runner.job import Job
from quantcheck._runner.preflight.data_parallel import as_one_group
from quantcheck._schema.problems import NEWEST

# Loading shows no progress, so it gets longer before it counts as hung: this slow a disk.
_SLOWEST_LOAD_BYTES_PER_SECOND = 20e6
# Room for a template that is a little longer than the reference's.
_SPARE_CONTEXT = 64
_MOST_CACHED_TOKENS = 16_384


class EngineLauncher:
    """Reads a job's checkpoint and tokenizer, and starts its engine once the prompts are known."""

    def __init__(self, job: Job, send: Callable[..., None]) -> None:
        self._job, self._send = job, send
        self.checkpoint = read_checkpoint(Located(job.source, job.folder))
        self._engine_class = load_engine_class(job.engine, disk_offload=job.disk_offload)
        for flags in filter(None, (job.flags, job.next_flags)):
            self._engine_class.require_valid_flags(flags)
        self.tokenizer = load_tokenizer(
            str(tokenizer_folder(job.folder, job.flags)), trust_remote_code=job.flags.trusts_code
        )
        self._in_vllm = capabilities_of(job.engine).uses_vllm_renderer
        self.encoder = load_encoder(self.tokenizer, job.folder, job.flags, in_vllm=self._in_vllm)

    def start(self, prompt_ids: list[list[int]], *processed_sets: ProcessedImages) -> Session:
        load_seconds = self.checkpoint.weight_bytes / _SLOWEST_LOAD_BYTES_PER_SECOND
        self._send(stage="starting the engine", extra_seconds=load_seconds)
        launch = _launch(
            self._job, self.checkpoint, prompt_ids, processed_sets, self.tokenizer.eos_token_id
        )
        release, on_gpu = installed_vllm() or NEWEST, not self._job.on_cpu
        flags, notices = as_one_group(self.checkpoint, launch.flags, release, on_gpu=on_gpu)
        launch = replace(launch, flags=flags)
        # vLLM collects garbage as it starts, and would walk all that was imported.
        gc.freeze()
        engine = self._engine_class(launch)
        session = Session(engine, launch, self.tokenizer, self._send)
        session.encoder = self.encoder
        session.info.notices += notices
        if isinstance(self.encoder, JinjaEncoder) and (why := self.encoder.why_not_vllm):
            session.info.notices.append(f"Chats were not rendered by vLLM: {why}.")
        session.found.notes += [
            f"{flag} was not run: it needs vLLM, and from a plugin --trust-remote-code."
            for flag in self._job.flags.only(roles.PARSERS).names
            if flag not in self.encoder.parsers
        ]
        if folder := self._job.reference_folder:
            flags = self._job.flags.for_reference()
            session.reference_renderings = Renderings(folder, flags, in_vllm=self._in_vllm)
        gc.freeze()
        gc.enable()
        return session


def _launch(
    job: Job,
    checkpoint: Checkpoint,
    prompt_ids: list[list[int]],
    processed_sets: tuple[ProcessedImages, ...],
    eos_token_id: int | None,
) -> Launch:
    image_prompts = [
        prompt for processed in processed_sets for prompt in processed.prepared.values()
    ]
    prompt_ids = [*prompt_ids, *(prompt.expanded_ids for prompt in image_prompts)]
    lengths = [len(ids) + job.preset.max_new_tokens + 1 for ids in prompt_ids]
    lengths += [
        len(ids) + limit + 1
        for prompt, ids in zip(job.prompts, prompt_ids, strict=False)
        if (limit := reasoning_limit(prompt, job.preset))
    ]
    lengths += [request.length for request in job.task_requests]
    needed = max(lengths) + _SPARE_CONTEXT
    context = job.flags.max_model_len or min(needed, checkpoint.context or needed)
    # The KV cache hands out whole blocks, of up to 128 tokens.
    cache_tokens = min(sum(length + 128 for length in lengths) * 3 // 2, _MOST_CACHED_TOKENS)
    return Launch(
        checkpoint,
        job.flags,
        context,
        cache_tokens,
        compiled=job.mode == "compiled",
        failed_flags=job.failed_flags,
        max_images=max((len(prompt.images) for prompt in image_prompts), default=0),
        has_reference_pixels=any(
            other.prepared != processed_sets[0].prepared for other in processed_sets[1:]
        ),
        speculates=job.mode == "speculative",
        eos_token_id=eos_token_id,
        takes_default_memory=job.takes_default_memory,
    )
