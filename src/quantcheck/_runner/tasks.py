"""From a job to its measurements: check what can be checked, start the engine, run the passes."""

from collections.abc import Callable

from quantcheck._checkpoint.files import Checkpoint
from quantcheck._checks.speculation.measure import measure_speculation
from quantcheck._checks.vision.processed_images import (
    ProcessedImages,
    process_for_both,
    process_images,
)
from quantcheck._prompts.encode import require_room
from quantcheck._prompts.encoder import Encoder
from quantcheck._recording.manifest import Manifest
from quantcheck._recording.store import read_manifest, seal
from quantcheck._recording.tensors import TensorFiles
from quantcheck._runner.job import Job
from quantcheck._runner.quantized_passes import measure_candidate, measure_compiled
from quantcheck._runner.reference_passes import follow, record_reference
from quantcheck._runner.smoke_passes import measure_alone
from quantcheck._runner.startup import Starter
from quantcheck._schema.measurements import Measurements
from quantcheck._schema.report import Model


def perform(job: Job, send: Callable[..., None]) -> Measurements:
    starter = Starter(job, send)
    checkpoint, start = starter.checkpoint, starter.start
    context = job.flags.max_model_len or checkpoint.context
    if any(it.images for it in job.prompts):
        send(stage="preparing pictures")
    if job.recording and (job.task == "compare" or job.mode == "compiled"):
        manifest = read_manifest(job.recording)
        processed_sets = () if job.mode == "compiled" else process_for_both(job, context, manifest)
        session = start(manifest.prompt_ids, *processed_sets).against(manifest, job.recording)
        return (
            measure_candidate(session, *processed_sets)
            if processed_sets
            else measure_compiled(session)
        )
    if job.recording and job.task == "follow":
        session = start([it.token_ids for it in job.followed])
        session.files = TensorFiles(job.recording)
        follow(session, job.followed)
        return session.found
    processed = process_images(job, context)
    prompt_ids = _encode(job, checkpoint, starter.encoder, processed)
    session = start(prompt_ids, processed)
    if job.mode == "speculative":
        return measure_speculation(session, prompt_ids, job.flags, job.preset)
    if job.recording is None:
        return measure_alone(session, job.prompts, prompt_ids, job.preset, processed)
    manifest = Manifest(
        reference=job.identity or Model(source=job.source),
        engine=session.info,
        streamed=job.streamed,
        preset=job.preset,
        prompts=job.prompts,
        prompt_ids=prompt_ids,
        **job.recorded,
    )
    record_reference(session.against(manifest, job.recording), processed)
    seal(job.recording, manifest)
    return Measurements(engine=session.info)


def _encode(
    job: Job, checkpoint: Checkpoint, encoder: Encoder, processed: ProcessedImages
) -> list[list[int]]:
    context, new_tokens = job.flags.max_model_len or checkpoint.context, job.preset.max_new_tokens
    vocabulary = checkpoint.size("vocab_size")
    encoded = []
    for index, prompt in enumerate(job.prompts):
        if prompt.images:
            encoded.append(
                processed.prepared[index].token_ids if index in processed.prepared else []
            )
            continue
        ids = encoder.encode_to_fit(
            prompt, context=context, new_tokens=new_tokens, vocabulary=vocabulary
        )
        require_room(prompt, len(ids), new_tokens if prompt.messages else 0, job.next_context)
        encoded.append(ids)
    return encoded
