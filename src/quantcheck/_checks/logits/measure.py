"""The logits check's passes: score the reference's sequences on each model."""

from itertools import chain

from quantcheck._checks import planning, registry, replay
from quantcheck._checks.detokenizer import detokenize_scores
from quantcheck._checks.generation.records import GenerationRecord
from quantcheck._checks.logits import capture, scoring, traffic
from quantcheck._checks.logits.records import LogitsRecord
from quantcheck._checks.range.capture import RANGE_HOOKS, watch_ranges
from quantcheck._checks.range.measure import read_ranges
from quantcheck._checks.range.records import RangeRecord
from quantcheck._checks.session import Listener, Session
from quantcheck._errors import QuantcheckError
from quantcheck._recording.manifest import Sequence
from quantcheck._schema.measurements import EXACT_SUMS


def record(session: Session) -> None:
    manifest = session.manifest
    manifest.sequences = planning.scored_sequences(
        manifest.prompts, manifest.prompt_ids, manifest.answers
    )
    manifest.batches = planning.batches(manifest.sequences)
    listeners = [
        listen(session) for listen in registry.in_report_order("measure", "during_scoring")
    ]
    with session.attempt("self-check", "logits", "range", "decode", "compiled"):
        _record_hidden_states(session, listeners)
    session.unless_skipped(traffic.record_hidden_states, "logits")


def compare(session: Session) -> None:
    session.unless_skipped(score_quantized, "logits", "self-check", "range", "decode")
    session.unless_skipped(_score_traffic, "logits")


def explain(session: Session) -> None:
    manifest, found = session.manifest, session.of(LogitsRecord)
    if EXACT_SUMS in session.info.emulated and found.scores:
        with session.optional("What vLLM's own int8 kernel costs"):
            _measure_int8_kernel(session)
    sequences = [*manifest.sequences, *manifest.picture_sequences]
    sequences += traffic.recorded_sequences(session)
    scores = [*found.scores, *found.traffic_scores]
    found.spellings = detokenize_scores(session.tokenizer, sequences, scores)


def smoke(session: Session) -> None:
    """Score QUANT against itself, for its entropy, perplexity and peak activations."""
    inputs, found = session.inputs, session.of(LogitsRecord)
    answers = session.of(GenerationRecord).answers
    sequences = planning.scored_sequences(inputs.prompts, inputs.prompt_ids, answers)
    with session.attempt("self-check", "range"):
        for batch in session.track("scoring", planning.batched(sequences)):
            scoring.checked_prefill(session, batch, [watch_ranges()]).require(RANGE_HOOKS)
            found.scores += scoring.scores_of(session, batch, None, watch_range=True)
        session.of(RangeRecord).ranges = read_ranges(session)
        session.ran("self-check", "range")
    found.spellings = detokenize_scores(session.tokenizer, sequences, found.scores)


def store_hidden_states(session: Session, sequences: list[Sequence]) -> None:
    """Store the reference's last hidden states on sequences that another model generated."""
    with session.attempt("logits"):
        for number, batch in enumerate(session.track("scoring", planning.batched(sequences))):
            hidden = session.take(scoring.checked_prefill(session, batch, []), ["hidden"])["hidden"]
            scoring.store_hidden(session, hidden, batch, number)


def _record_hidden_states(session: Session, listeners: list[Listener]) -> None:
    """Store the last hidden states and `lm_head`, from which the reference's logits are rebuilt."""
    manifest = session.manifest
    numbers = list(range(len(manifest.batches)))
    # Under disk offload each pass reads all of the weights, so there is only one.
    passes = [numbers] if manifest.streamed else [[number] for number in numbers]
    hooks = [watch_ranges(), *(hook for listener in listeners for hook in listener.hooks)]
    for together in session.track("scoring", passes):
        batches = [[manifest.sequences[index] for index in manifest.batches[n]] for n in together]
        captured = scoring.checked_prefill(session, list(chain(*batches)), hooks)
        hidden = session.take(captured, ["hidden"])["hidden"]
        if not hidden.isfinite().all():
            raise QuantcheckError(
                f"The reference itself gives NaN or infinity in {session.info.dtype}, so it can't "
                "be one. To run it in another dtype, pass --ref-args '--dtype bfloat16'."
            )
        lengths = [sum(len(sequence.token_ids) for sequence in batch) for batch in batches]
        for number, batch, part in zip(together, batches, hidden.split(lengths), strict=True):
            scoring.store_hidden(session, part, batch, number)
        for listener in listeners:
            listener.read(captured, list(chain(*batches)))
        with session.attempt("range"):
            captured.require(RANGE_HOOKS)
    manifest.ranges = read_ranges(session)
    scoring.record_lm_head(session, hidden)


def score_quantized(session: Session) -> None:
    """Measure QUANT's token statistics and peak activations, in the reference's own batches."""
    scoring.send_lm_head(session)
    scores = []
    for number, indices in enumerate(session.track("scoring", session.manifest.batches)):
        batch = [session.manifest.sequences[index] for index in indices]
        scores += scoring.batch_scores(session, batch, number)
    ranges = read_ranges(session)
    session.of(LogitsRecord).scores, session.of(RangeRecord).ranges = scores, ranges
    session.ran("self-check", "logits", "range")


def _score_traffic(session: Session) -> None:
    session.of(LogitsRecord).traffic_scores = traffic.score_quantized(session)


def _measure_int8_kernel(session: Session) -> None:
    """Score the same tokens with exact sums, and in the kernel that a server here would run."""
    exact, native = replay.mean_kl(session, []), replay.mean_kl(session, [capture.native_kernels()])
    if exact is not None and native is not None:
        session.of(LogitsRecord).int8_kernel_kl = exact, native
