"""Probe every dense projection, in whichever basis QUANT keeps its residual stream."""

from functools import partial
from typing import Literal

import torch
from torch import Tensor

from quantcheck._checks import replay
from quantcheck._checks.probes import capture
from quantcheck._checks.probes.capture import Probed
from quantcheck._checks.probes.from_files import check_stored
from quantcheck._checks.probes.records import Basis, ProbesRecord
from quantcheck._checks.probes.wiring import WIRING_HOOKS
from quantcheck._checks.session import Session
from quantcheck._errors import UnmeasurableError
from quantcheck._metrics.activations import error_and_gain
from quantcheck._metrics.alignment import Fit, ResidualMap, embedding_sample_size, find_residual_map
from quantcheck._schema import sites
from quantcheck._schema.measurements import ProjectionFacts

_MOST_PROMPT_TOKENS = 4096
# Enough that one broken layer is outvoted.
_LEAST_LAYERS = 5


def record(session: Session) -> None:
    # The workers still hold the replay's wiring and last hidden states, which the probes read.
    if replayed := replay.of_reference(session):
        with session.attempt("probes", "experts"):
            replayed.captured.require(WIRING_HOOKS)
            record_probes(session)


def repeat(session: Session) -> dict[str, dict[str, float]]:
    if "probes" in session.skipped:
        return {}
    manifest, errors = session.manifest, dict[str, float]()
    groups = [*manifest.layers, sites.LM_HEAD, *(manifest.tower if manifest.tower_layers else [])]
    for group in session.track("probing again", groups):
        for probe in probe_group(session, group, 1.0).probes:
            errors[probe.site] = probe.score.error
            # A pair may be judged in place of its members.
            if pair := probe.pair:
                for site in (probe.site, pair.producer):
                    errors[site] = max(errors[site], pair.score.error)
    return {"probes": errors}


def compare(session: Session) -> None:
    session.unless_skipped(measure_probes, "probes", "layers", "experts")


def explain(session: Session) -> None:
    with session.optional("Whether a fault lies in the files or in the engine"):
        check_stored(session)


def record_probes(session: Session) -> None:
    manifest, files = session.manifest, session.files
    if not session.layers:
        raise UnmeasurableError("the model's layers could not be found")
    for group in session.track("probing", [*session.layers, sites.LM_HEAD]):
        record_group(session, group)
    count = embedding_sample_size(session.hidden_size)
    vocabulary = min(len(session.tokenizer), manifest.projections[-1].out_features)
    spread = torch.linspace(0, vocabulary - 1, count).long().tolist()
    used = sorted({token for sequence in manifest.sequences for token in sequence.token_ids})
    manifest.embedding_ids = sorted({*spread, *used[:_MOST_PROMPT_TOKENS]})
    files.write(
        "embedding",
        {"rows": session.call(capture.embed, token_ids=manifest.embedding_ids)},
    )


def record_group(session: Session, group: str) -> None:
    facts, tensors = session.call(capture.record_group, group=group)
    session.manifest.projections += facts
    session.files.write(session.manifest.probes_file(group), tensors)


def find_basis(session: Session) -> None:
    """Find the rotation and scale of QUANT's residual stream, and tell the workers.

    The embeddings suggest a map, and it is taken only if the projections bear it out.
    """
    expected = session.files.read("embedding")["rows"].float()
    actual = session.call(capture.embed, token_ids=session.manifest.embedding_ids).float()
    if actual.shape != expected.shape:
        raise UnmeasurableError("the two embeddings have different widths")
    chosen, source = find_residual_map(
        actual,
        expected,
        more_rows=partial(_residual_writes, session),
        projection_errors=partial(_probe_errors, session),
    )
    session.call_all(capture.hold_rotation, rotation=chosen.rotation)
    error, gain = error_and_gain(actual, chosen(source))
    sizes = chosen(source).norm(dim=1)
    worst = ((actual - chosen(source)).norm(dim=1) / sizes.clamp(min=sizes.median())).max()
    rescaled: Literal["same", "rescaled"] = "same" if chosen.scale == 1 else "rescaled"
    session.basis = chosen
    session.of(ProbesRecord).basis = Basis(
        kind="rotated" if chosen.rotation is not None else rescaled,
        scale=chosen.scale,
        centring=error_and_gain(source, expected)[0],
        embedding_error=error,
        embedding_gain=gain,
        worst_row_error=float(worst),
    )


def measure_probes(session: Session) -> None:
    find_basis(session)
    for group in session.track("probing", [*session.manifest.layers, sites.LM_HEAD]):
        # One layer that can't be probed doesn't keep a fault in another from being found.
        with session.attempt("probes"):
            measure_group(session, group)
    session.ran("probes")


def measure_group(session: Session, group: str) -> None:
    probed = probe_group(session, group, session.basis.scale)
    session.of(ProbesRecord).norms += probed.norms
    session.of(ProbesRecord).probes += probed.probes
    session.of(ProbesRecord).unprobed |= probed.unprobed


def probe_group(
    session: Session, group: str, scale: float, only: list[ProjectionFacts] | None = None
) -> Probed:
    """Probe a group's recorded projections on QUANT, or `only` these."""
    facts = only or [
        fact for fact in session.manifest.projections if sites.group_of(fact.site) == group
    ]
    recorded = session.files.read(session.manifest.probes_file(group))
    if group not in (*session.layers, *session.manifest.tower, sites.LM_HEAD):
        raise UnmeasurableError(f"QUANT has no layer {group}")
    return session.call(capture.probe, group=group, facts=facts, recorded=recorded, scale=scale)


def _residual_writes(session: Session, fit: Fit) -> list[tuple[Tensor, Tensor]]:
    """Return both models' outputs of some projections, for the directions `fit` leaves open."""
    manifest, count = session.manifest, fit.open_from.shape[1]
    session.call_all(capture.hold_rotation, rotation=fit.map.rotation)
    rows = []
    for group in manifest.layers[:: max(1, len(manifest.layers) // (_LEAST_LAYERS + count // 8))]:
        facts = [fact for fact in manifest.projections if sites.is_within(fact.site, group)]
        recorded = session.files.read(f"probes-{group}")
        rows += session.call(capture.residual_writes, group=group, facts=facts, recorded=recorded)
    if not rows:
        raise UnmeasurableError("QUANT is rotated, and no projection shows all of how")
    return rows


def _probe_errors(session: Session, basis: ResidualMap) -> list[float]:
    """Return the probes' errors under a basis, in the first, middle and last layers."""
    manifest = session.manifest
    session.call_all(capture.hold_rotation, rotation=basis.rotation)
    groups = {manifest.layers[index] for index in (0, len(manifest.layers) // 2, -1)}
    replies = (probe_group(session, group, basis.scale) for group in groups)
    return [probe.score.error for reply in replies for probe in reply.probes]
