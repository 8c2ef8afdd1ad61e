"""From a job to its measurements, in the child process: start the engine, and run each check."""

from collections.abc import Callable

from quantcheck._checkpoint.files import Checkpoint
from quantcheck._checks import registry
from quantcheck._checks.inputs import Inputs, ProcessedImages
from quantcheck._checks.logits.measure import store_hidden_states
from quantcheck._checks.session import Session
from quantcheck._prompts.encode import require_room
from quantcheck._prompts.encoder import Encoder
from quantcheck._recording.manifest import Manifest
from quantcheck._recording.store import read_manifest, seal
from quantcheck._recording.tensors import TensorFiles
from quantcheck._runner.images import process_for_both, process_images
from quantcheck._runner.job import Job
from quantcheck._runner.startup import EngineLauncher
from quantcheck._schema.measurements import RAN, Measurements
from quantcheck._schema.report import Model

# Imported here, so that a prewarmed child has them before its job comes.
_STEPS = {
    name: registry.in_dependency_order("measure", name)
    for name in ("record", "compare", "explain", "smoke")
}


def perform(job: Job, send: Callable[..., None]) -> Measurements:
    starter = EngineLauncher(job, send)
    if any(prompt.images for prompt in job.prompts):
        send(stage="preparing images")
    tasks = {
        "record": _record,
        "compare": _compare,
        "smoke": _smoke,
        "check": _run_alone,
        "follow": _follow,
    }
    return tasks[job.task](job, starter).found


def _record(job: Job, starter: EngineLauncher) -> Session:
    assert job.recording is not None
    started = _start_on_prompts(job, starter)
    manifest = Manifest(
        reference=job.identity or Model(source=job.source),
        engine=started.info,
        streamed=job.disk_offload,
        preset=job.preset,
        prompts=job.prompts,
        prompt_ids=started.inputs.prompt_ids,
        **job.recorded,
    )
    session = started.against(manifest, job.recording)
    for step in _STEPS["record"]:
        step(session)
    manifest.skipped = session.skipped
    seal(job.recording, manifest)
    return started


def _compare(job: Job, starter: EngineLauncher) -> Session:
    session = _start_on_recording(job, starter, with_images=True)
    # A check that the reference could not be measured for can't run on QUANT.
    recorded = session.manifest.checks()
    session.found.checks |= {name: result for name, result in recorded.items() if result != RAN}
    for step in (*_STEPS["compare"], *_STEPS["explain"]):
        step(session)
    return session


def _smoke(job: Job, starter: EngineLauncher) -> Session:
    session = _start_on_prompts(job, starter)
    for step in _STEPS["smoke"]:
        step(session)
    return session


def _run_alone(job: Job, starter: EngineLauncher) -> Session:
    """Run the one check that asked for this engine, on the recording or on its own prompts."""
    step = registry.function_of(job.check or "", "measure", "run_alone")
    assert step is not None
    if job.recording:
        session = _start_on_recording(job, starter, with_images=False)
    else:
        session = _start_on_prompts(job, starter)
    step(session)
    return session


def _follow(job: Job, starter: EngineLauncher) -> Session:
    """Teacher-force the reference on another model's text, and store its last hidden states."""
    assert job.recording is not None
    session = starter.start([sequence.token_ids for sequence in job.followed])
    session.files = TensorFiles(job.recording)
    store_hidden_states(session, job.followed)
    return session


def _start_on_prompts(job: Job, starter: EngineLauncher) -> Session:
    images = process_images(job, job.flags.max_model_len or starter.checkpoint.context)
    prompt_ids = _encode(job, starter.checkpoint, starter.encoder, images)
    session = starter.start(prompt_ids, images)
    session.inputs = Inputs(
        job.preset, job.prompts, prompt_ids, images, task_requests=job.task_requests
    )
    return session


def _start_on_recording(job: Job, starter: EngineLauncher, *, with_images: bool) -> Session:
    assert job.recording is not None
    manifest = read_manifest(job.recording)
    context = job.flags.max_model_len or starter.checkpoint.context
    images = (ProcessedImages(), ProcessedImages())
    if with_images:
        images = process_for_both(job, context, manifest)
    session = starter.start(manifest.prompt_ids, *images).against(manifest, job.recording)
    session.inputs = Inputs(
        manifest.preset,
        manifest.prompts,
        manifest.prompt_ids,
        *images,
        task_requests=job.task_requests,
    )
    return session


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
