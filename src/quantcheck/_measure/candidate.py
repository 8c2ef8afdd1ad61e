"""QUANT's passes, against a recording."""

from collections.abc import Callable

from quantcheck._capture.instrument import Instrument, Tap
from quantcheck._checkpoint.files import Checkpoint
from quantcheck._errors import UnmeasurableError
from quantcheck._measure import experts, layers, logits, pictures, probes
from quantcheck._measure.albums import Album
from quantcheck._measure.conventions import find_conventions
from quantcheck._measure.decode import measure_decode
from quantcheck._measure.expert_files import compare_profiles
from quantcheck._measure.generation import generate
from quantcheck._measure.session import Session
from quantcheck._measure.side_files import compare_side_files
from quantcheck._measure.spelling import spell_all
from quantcheck._measure.stored import check_stored
from quantcheck._measure.tower import measure_tower
from quantcheck._measure.tracing import trace_worst
from quantcheck._metrics.alignment import StreamMap
from quantcheck._prompts.encode import encode
from quantcheck._recording.manifest import Manifest
from quantcheck._recording.tensors import TensorFiles
from quantcheck._schema.measurements import RAN, Measurements


def measure_candidate(
    session: Session,
    manifest: Manifest,
    files: TensorFiles,
    checkpoint: Checkpoint,
    own: Album,
    references: Album,
) -> Measurements:
    """The albums have the pictures as each model's processor prepares them."""
    found = Measurements(engine=session.info)
    passes = _Passes(session, manifest, files, found)
    session.checks |= {name: it for name, it in manifest.checks().items() if it != RAN}
    if not references:
        session.checks.pop("images", None)
    # First and unhooked, so that a crash is plainly the model's.
    answer_as_users_ask(session, manifest, found)
    find_conventions(session)
    with session.attempt():
        session.ask_all(Instrument.spell_as, projections=[it.site for it in manifest.projections])
    passes.unless_skipped(passes.score, "logits", "self-check", "range", "decode")
    passes.unless_skipped(passes.probe, "probes", "layers", "experts")
    if references:
        passes.unless_skipped(lambda: passes.look(own, references), "images")
    compare_side_files(session, manifest, files, checkpoint, found)
    # This only says whose fault a defect is, so a verdict doesn't depend on it.
    with session.attempt():
        check_stored(session, manifest, files, checkpoint, passes.basis, found)
    passes.unless_skipped(passes.send_streams, "layers")
    with session.attempt("layers", "decode", "experts"):
        passes.prefill_replayed()
    passes.unless_skipped(lambda: passes.probe_experts(checkpoint), "experts")
    passes.unless_skipped(passes.replay, "layers")
    passes.unless_skipped(passes.decode, "decode")
    # Last, since it replaces the streams that the workers hold. It is only for the reader.
    with session.attempt():
        if "layers" not in session.skipped:
            trace_worst(session, manifest, files, passes.basis, found)
    sequences = [*manifest.sequences, *manifest.picture_sequences]
    spell_all(session.tokenizer, sequences, manifest.replayed_ids(), found)
    found.checks = session.checks
    return found


def answer_as_users_ask(session: Session, manifest: Manifest, into: Measurements) -> None:
    """With QUANT's own tokenizer and template."""
    prompt_ids = list(manifest.prompt_ids)
    for index, prompt in enumerate(manifest.prompts):
        own = prompt_ids[index] if prompt.pictures else encode(prompt, session.tokenizer)
        if prompt.messages is None:
            own = own[: len(prompt_ids[index])]
        if own != prompt_ids[index]:
            into.reencoded_prompts.append(index)
            prompt_ids[index] = own[-(session.context - 2) :] or prompt_ids[index]
    into.answers = generate(session, manifest.prompts, prompt_ids, manifest.preset)


def measure_compiled(session: Session, manifest: Manifest, files: TensorFiles) -> Measurements:
    found = Measurements(engine=session.info)
    with session.attempt("compiled"):
        logits.send_head(session, files)
        found.decode = measure_decode(session, manifest, files, None)
    found.checks = session.checks
    return found


class _Passes:
    def __init__(
        self, session: Session, manifest: Manifest, files: TensorFiles, found: Measurements
    ) -> None:
        self._session, self._manifest, self._files, self._found = session, manifest, files, found
        self._run = (session, manifest, files)
        self.basis = StreamMap()
        self._prefilled = layers.Prefilled()

    def unless_skipped(self, step: Callable[[], None], check: str, *dependents: str) -> None:
        """Run a check's step. The checks that depend on it are skipped if it is."""
        with self._session.attempt(check, *dependents):
            if check in self._session.skipped:
                raise UnmeasurableError(self._session.skipped[check])
            step()

    def score(self) -> None:
        logits.measure_scores(*self._run, self._found)

    def look(self, own: Album, references: Album) -> None:
        """It answers from its own pixels, and is measured on the reference's."""
        session, found = self._session, self._found
        references.require_whole()
        for index, theirs in references.prepared.items():
            ours = own.prepared.get(index)
            if ours is None or ours.token_ids != theirs.token_ids:
                found.reencoded_prompts.append(index)
        found.answers += pictures.answer(session, own, self._manifest.preset)[0]
        found.scores += pictures.score(*self._run, references)
        found.ranges = session.ranges()
        measure_tower(*self._run, references, self.basis, found)
        session.ran("images")

    def probe(self) -> None:
        self.basis, self._found.basis = probes.find_basis(*self._run)
        probes.measure_probes(*self._run, self.basis.scale, self._found)

    def probe_experts(self, checkpoint: Checkpoint) -> None:
        if self._manifest.mixtures:
            experts.probe_experts(*self._run, self.basis, self._found)
            compare_profiles(*self._run, checkpoint, self.basis, self._found)

    def send_streams(self) -> None:
        layers.send_streams(self._session, self._files, self.basis)

    def prefill_replayed(self) -> None:
        """One pass gives drift, routing, and the prefill that decoding is held against."""
        session, manifest, files = self._run
        wanted = {"layers", "decode", "experts"} - set(session.skipped)
        if not wanted:
            return
        taps: list[Tap] = ["routing", "compare"] if "layers" in wanted else ["routing"]
        swept = session.prefill(manifest.replayed_ids(), taps)
        if "layers" in wanted:
            with session.attempt("layers"):
                self._prefilled.drift = layers.measure_drift(*self._run, swept, self._found)
        if "experts" in wanted and manifest.mixtures:
            with session.attempt("experts"):
                experts.compare_routing(*self._run, swept, self._found)
        if "decode" in wanted:
            hidden = files.read("replayed")["hidden"]
            rows = list(range(len(hidden)))
            scored = logits.score(session, manifest, hidden, [0] * len(rows), rows=rows)
            self._prefilled.kl = scored["kl"]

    def replay(self) -> None:
        layers.measure_own_error(self._session, self._manifest, self._found)
        if self._manifest.preset.measures_layer_effects and self._found.scores:
            layers.measure_effects(*self._run, self._found)

    def decode(self) -> None:
        self._found.decode = measure_decode(*self._run, self._prefilled)
