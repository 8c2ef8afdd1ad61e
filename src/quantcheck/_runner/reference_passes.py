"""The reference's passes, which fill a recording."""

from itertools import chain

from quantcheck._checkpoint.experts import expert_part
from quantcheck._checks import planning
from quantcheck._checks.decode.measure import record_decode
from quantcheck._checks.generation.measure import generate
from quantcheck._checks.layers import measure as layers
from quantcheck._checks.layers import tracing
from quantcheck._checks.layers.conventions import find_conventions
from quantcheck._checks.logits import measure as logits
from quantcheck._checks.moe import measure as experts
from quantcheck._checks.probes import measure as probes
from quantcheck._checks.session import Session
from quantcheck._checks.vision import measure as images
from quantcheck._checks.vision.processed_images import ProcessedImages
from quantcheck._checks.vision.tower import record_tower
from quantcheck._checks.weights.expert_profiles import record_profiles
from quantcheck._checks.weights.measure import record_side_files
from quantcheck._errors import QuantcheckError
from quantcheck._hooks.worker import Tap
from quantcheck._recording.manifest import Sequence


def record_reference(session: Session, processed: ProcessedImages) -> None:
    manifest = session.manifest
    if not manifest.streamed:
        manifest.answers = generate(session, manifest.prompts, manifest.prompt_ids, manifest.preset)
        find_conventions(session)
    manifest.sequences = planning.scored_sequences(
        manifest.prompts, manifest.prompt_ids, manifest.answers
    )
    manifest.batches = planning.batches(manifest.sequences)
    manifest.layers, manifest.width = session.layers, session.width
    # A config may count experts that none of its layers has.
    stores_experts = any(
        "expert" in name or expert_part(name) for name in session.checkpoint.tensors
    )
    manifest.has_experts = bool(session.mixtures) or (session.experts > 1 and stores_experts)
    # For each layer: the stream, the mixer's output and the MLP's, in 16 bits.
    bytes_per_token = 6 * session.width * len(session.layers)
    manifest.replayed = planning.replayed(
        manifest.sequences, manifest.preset.replay_tokens, bytes_per_token
    )
    reached: dict[str, set[int]] = {}
    with session.attempt("self-check", "logits", "range", "decode", "compiled"):
        _record_logits(session, reached)
    with session.attempt("layers", "probes", "experts", "decode", "compiled"):
        swept = session.prefill(manifest.replayed_ids(), ["record", "wiring", "routing"])
        session.files.write("replayed", session.take(swept, ["hidden"]))
        with session.attempt("layers"):
            layers.record_streams(session, swept)
        with session.attempt("probes", "experts"):
            swept.require("wiring")
            probes.record_probes(session)
            with session.attempt("experts"):
                experts.record_experts(session, swept, reached)
                if manifest.mixtures:
                    record_profiles(session)
    if "layers" not in session.skipped:
        with session.attempt("layers", "self-check"):
            layers.check_replay(session)
    # One more sweep of a streamed model would read all of its weights again.
    if not (manifest.streamed or session.skipped.keys() & {"logits", "layers"}):
        with session.attempt("self-check"):
            # Against itself, rounded another way, as another kernel would round it.
            manifest.kl_floor = layers.replayed_kl(session, ["jitter"])
    if not (manifest.streamed or "decode" in session.skipped):
        with session.attempt("decode"):
            record_decode(session)
    if processed:
        with session.attempt("images"):
            _record_images(session, processed)
    record_side_files(session)
    manifest.skipped = session.skipped


def follow(session: Session, sequences: list[Sequence]) -> None:
    with session.attempt("logits"):
        for number, batch in enumerate(session.through("scoring", planning.batches(sequences))):
            chosen = [sequences[index] for index in batch]
            hidden = session.take(logits.checked_prefill(session, chosen, []), ["hidden"])["hidden"]
            logits.keep_hidden(session, hidden, chosen, number)


def _record_images(session: Session, processed: ProcessedImages) -> None:
    manifest = session.manifest
    processed.require_whole()
    manifest.picture_settings = next(iter(processed.prepared.values())).processor.settings
    answers, manifest.picture_sequences = images.answer(session, processed, manifest.preset)
    manifest.answers += answers
    images.record(session, processed)
    manifest.ranges = session.ranges()
    record_tower(session, processed)


def _record_logits(session: Session, reached: dict[str, set[int]]) -> None:
    manifest = session.manifest
    numbers = list(range(len(manifest.batches)))
    # A sweep of a streamed model reads all of its weights, so there is only one.
    sweeps = [numbers] if manifest.streamed else [[number] for number in numbers]
    tokens = sum(len(it.token_ids) for it in manifest.sequences)
    is_small = 2 * tokens * session.width * len(session.layers) <= tracing.MOST_BYTES
    taps: list[Tap] = ["ranges", "routing", "record_layers"] if is_small else ["ranges", "routing"]
    for together in session.through("scoring", sweeps):
        batches = [[manifest.sequences[index] for index in manifest.batches[n]] for n in together]
        swept = logits.checked_prefill(session, list(chain(*batches)), taps)
        hidden = session.take(swept, ["hidden"])["hidden"]
        if not hidden.isfinite().all():
            raise QuantcheckError(
                f"The reference itself gives NaN or infinity in {session.info.dtype}, so it can't "
                "be one. To run it in another dtype, pass --ref-args '--dtype bfloat16'."
            )
        parts = hidden.split([sum(len(it.token_ids) for it in batch) for batch in batches])
        for number, batch, part in zip(together, batches, parts, strict=True):
            logits.keep_hidden(session, part, batch, number)
        with session.attempt("layers"):
            if is_small:
                tracing.keep_streams(session, swept, list(chain(*batches)))
        for site, chosen in experts.take_routing(session, swept).items():
            reached.setdefault(site, set()).update(chosen.unique().tolist())
        with session.attempt("range"):
            swept.require("ranges")
    manifest.ranges = session.ranges()
    logits.record_head(session, hidden)
