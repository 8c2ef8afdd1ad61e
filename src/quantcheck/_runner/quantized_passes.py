"""QUANT's passes, against a recording."""

from collections.abc import Callable
from functools import partial

from quantcheck._checks.decode.measure import measure_decode
from quantcheck._checks.detokenizer import Detokenizer, spell
from quantcheck._checks.generation.measure import answer_as_users_ask
from quantcheck._checks.layers import measure as layers
from quantcheck._checks.layers.conventions import find_conventions
from quantcheck._checks.layers.tracing import trace_worst
from quantcheck._checks.logits import measure as logits
from quantcheck._checks.moe import measure as experts
from quantcheck._checks.probes import measure as probes
from quantcheck._checks.probes.from_files import check_stored
from quantcheck._checks.session import Session
from quantcheck._checks.vision import measure as images
from quantcheck._checks.vision.processed_images import ProcessedImages
from quantcheck._checks.vision.tower import measure_tower
from quantcheck._checks.weights.expert_profiles import compare_profiles
from quantcheck._checks.weights.measure import compare_side_files
from quantcheck._errors import UnmeasurableError
from quantcheck._hooks.worker import Instrument, Tap
from quantcheck._schema.measurements import EXACT_SUMS, RAN, Measurements


def measure_candidate(
    session: Session, own: ProcessedImages, references: ProcessedImages
) -> Measurements:
    """The albums have the pictures as each model's processor prepares them."""
    manifest, found, prefilled = session.manifest, session.found, layers.Prefilled()
    found.checks |= {name: it for name, it in manifest.checks().items() if it != RAN}
    if not references:
        found.checks.pop("images", None)

    def unless_skipped(step: Callable[[Session], None], check: str, *dependents: str) -> None:
        """Run a check's step. The checks that depend on it are skipped if it is."""
        with session.attempt(check, *dependents):
            if check in session.skipped:
                raise UnmeasurableError(session.skipped[check])
            step(session)

    # First and unhooked, so that a crash is plainly the model's.
    answer_as_users_ask(session)
    find_conventions(session)
    with session.attempt("probes", "layers", "experts"):
        session.ask_all(Instrument.spell_as, projections=[it.site for it in manifest.projections])
    unless_skipped(logits.measure_scores, "logits", "self-check", "range", "decode")
    unless_skipped(probes.measure_probes, "probes", "layers", "experts")
    if references:
        unless_skipped(partial(_look, own=own, references=references), "images")
    compare_side_files(session)
    with session.optional("Whether a fault lies in the files or in the engine"):
        check_stored(session)
    unless_skipped(layers.send_streams, "layers")
    with session.attempt("layers", "decode", "experts"):
        _prefill_replayed(session, prefilled)
    if manifest.mixtures:
        unless_skipped(experts.probe_experts, "experts")
        unless_skipped(compare_profiles, "experts")
    unless_skipped(layers.measure_own_error, "layers")
    if manifest.preset.measures_layer_effects and found.scores:
        unless_skipped(layers.measure_effects, "layers")
    unless_skipped(partial(measure_decode, prefilled=prefilled), "decode")
    if EXACT_SUMS in session.info.emulated and found.scores:
        with session.optional("What vLLM's own int8 kernel costs"):
            _measure_int8_kernel(session)
    # Last, since it replaces the streams that the workers hold. It is only for the reader.
    with session.optional("The worst prompts' error by layer"):
        if "layers" not in session.skipped:
            trace_worst(session)
    sequences = [*manifest.sequences, *manifest.picture_sequences]
    found.spellings = spell(session.tokenizer, sequences, found.scores)
    found.replayed_text = list(map(Detokenizer(session.tokenizer).running, manifest.replayed_ids()))
    return found


def measure_compiled(session: Session) -> Measurements:
    with session.attempt("compiled"):
        logits.send_head(session)
        measure_decode(session, None)
    return session.found


def _look(session: Session, own: ProcessedImages, references: ProcessedImages) -> None:
    """It answers from its own pixels, and is measured on the reference's."""
    found = session.found
    references.require_whole()
    for index, theirs in references.prepared.items():
        ours = own.prepared.get(index)
        if ours is None or ours.token_ids != theirs.token_ids:
            found.reencoded_prompts.append(index)
    found.answers += images.answer(session, own, session.manifest.preset)[0]
    found.scores += images.score(session, references)
    found.ranges = session.ranges()
    measure_tower(session, references)
    session.ran("images")


def _measure_int8_kernel(session: Session) -> None:
    """The same tokens with exact sums, and in the kernel that a server here would run."""
    exact, native = layers.replayed_kl(session, []), layers.replayed_kl(session, ["native_kernels"])
    if exact is not None and native is not None:
        session.found.int8_kernel_kl = exact, native


def _prefill_replayed(session: Session, prefilled: layers.Prefilled) -> None:
    """One pass gives drift, routing, and the prefill that decoding is held against."""
    wanted = {"layers", "decode", "experts"} - set(session.skipped)
    if not wanted:
        return
    taps: list[Tap] = ["routing", "compare"] if "layers" in wanted else ["routing"]
    swept = session.prefill(session.manifest.replayed_ids(), taps)
    if "layers" in wanted:
        with session.attempt("layers"):
            prefilled.drift = layers.measure_drift(session, swept)
    if "experts" in wanted and session.manifest.mixtures:
        with session.attempt("experts"):
            experts.compare_routing(session, swept)
    if "decode" in wanted:
        hidden = session.files.read("replayed")["hidden"]
        rows = list(range(len(hidden)))
        prefilled.kl = logits.score(session, hidden, [0] * len(rows), rows=rows)["kl"]
