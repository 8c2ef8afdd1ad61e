"""The reference's passes for the RTN baseline."""

from torch import Tensor

from quantcheck._checks import planning
from quantcheck._checks.logits import scoring, traffic
from quantcheck._checks.logits.stored_lm_head import StoredLMHead
from quantcheck._checks.rtn import capture, from_files, sampling
from quantcheck._checks.rtn.formats import EXPERTS, LM_HEAD
from quantcheck._checks.session import Session
from quantcheck._checks.tables import rounded
from quantcheck._checks.vision.measure import requests_for
from quantcheck._checks.weights.matrices import Weights
from quantcheck._errors import UnmeasurableError
from quantcheck._hooks.rpc import Hook
from quantcheck._recording.manifest import Sequence
from quantcheck._schema import sites
from quantcheck._schema.measurements import RoundingErrors, Sensitivities

_IMAGE_SEQUENCES = 2


def record(session: Session) -> None:
    manifest = session.manifest
    # Under disk offload, each pass would read all of the weights again.
    if manifest.streamed or "logits" in session.skipped:
        return
    with session.attempt("self-check"):
        try:
            manifest.sensitivities = _measure(session)
        except UnmeasurableError as error:
            if error.is_bug:
                raise
            manifest.no_sensitivities = session.flags.scrubbed(str(error))


def _measure(session: Session) -> Sensitivities:
    manifest = session.manifest
    parts = sorted(set().union(*session.call_all(capture.perturbable_parts)))
    sequences = sampling.profiled(manifest)
    if not (parts and sequences):
        raise UnmeasurableError("no projection's weights could be reached")
    images = [] if "images" in session.skipped else manifest.picture_sequences
    images = sorted(images, key=lambda sequence: len(sequence.token_ids))[:_IMAGE_SEQUENCES]
    answers = [sequence for sequence in traffic.recorded_sequences(session) if sequence.is_answer]
    batches = [*planning.batched(sequences), *planning.batched(answers), *([one] for one in images)]
    profile: dict[int, list[float]] = {}
    for batch in session.track("rounding all weights", batches):
        source = traffic if batch[0] in answers else scoring
        hidden = source.recorded_hidden(session, batch)
        profile |= _kl(session, batch, hidden, capture.perturb_weights(parts=parts))

    sample = sampling.sampled(manifest, sequences)
    hidden = scoring.recorded_hidden(session, sample)
    hooks = {part: capture.perturb_weights(parts=[part], measures_errors=True) for part in parts}
    hooks |= {"int4": capture.round_weights(), "int8": capture.round_inputs()}
    hooks |= {"cache": capture.round_cache()}
    means = {}
    for name in session.track("rounding each part", list(hooks)):
        kl = _kl(session, sample, hidden, hooks[name])
        means[name] = sum(map(sum, kl.values())) / sum(map(len, kl.values()))
    together = [value for prompt, own in kl.items() for value in profile[prompt][: len(own)]]

    errors = _errors(session)
    head = session.files.read("head")
    lm_head = StoredLMHead.of(head, manifest.head_finish)
    means[LM_HEAD], errors[sites.LM_HEAD] = from_files.lm_head_sensitivity(lm_head, hidden)
    int4, int8, cache = map(means.pop, ("int4", "int8", "cache"))
    if EXPERTS in means and not any(map(sites.expert_of, errors)):
        raise UnmeasurableError("the experts' weights could not be read from the files")
    return Sensitivities(
        profile={prompt: rounded(kl) for prompt, kl in profile.items()},
        together=sum(together) / len(together),
        weights=means,
        int4_weights=int4,
        int8_inputs=int8,
        fp8_cache=cache if any(session.call_all(capture.has_rounded_cache)) else None,
        errors=errors,
    )


def _kl(
    session: Session, batch: list[Sequence], hidden: Tensor, hook: Hook
) -> dict[int, list[float]]:
    """Prefill a batch with a hook, and return its KL from the recorded `hidden`, by prompt."""
    if session.manifest.prompts[batch[0].prompt].images:
        requests = requests_for(session.inputs.images, batch[0])
        captured = session.run_hooked(requests, [hook], lengths=[len(batch[0].token_ids)])
    else:
        captured = session.prefill([sequence.token_ids for sequence in batch], [hook])
    captured.require(capture.RTN_HOOKS)
    rows, targets = planning.scored_rows(batch)
    kl: Tensor = scoring.score(session, hidden, targets, rows)["kl"]
    if not kl.isfinite().all():
        raise UnmeasurableError("the reference gives NaN once it is rounded")
    parts = kl.split([sequence.scored for sequence in batch])
    return {sequence.prompt: part.tolist() for sequence, part in zip(batch, parts, strict=True)}


def _errors(session: Session) -> dict[str, RoundingErrors]:
    """Return each dense projection's errors, and those of one expert of each block."""
    errors, expert_inputs = dict[str, RoundingErrors](), dict[str, Tensor]()
    for dense, inputs in session.call_all(capture.measured_errors):
        errors |= dense
        expert_inputs |= inputs
    if expert_inputs:
        weights = Weights(session.checkpoint)
        for site in session.track("rounding the experts", list(expert_inputs)):
            errors |= from_files.expert_errors(weights, site, expert_inputs[site])
    return errors
