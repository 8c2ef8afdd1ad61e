"""The vision tower's drift, own error and probes, on one image."""

import torch

from quantcheck._checkpoint.auxiliary import INDEXED, VISION, auxiliary_part
from quantcheck._checks.inputs import ProcessedImages
from quantcheck._checks.layers.records import LayersRecord
from quantcheck._checks.probes import measure as probes
from quantcheck._checks.probes.wiring import WIRING_HOOKS
from quantcheck._checks.session import Captured, Session
from quantcheck._checks.vision import capture
from quantcheck._checks.vision.capture import TOWER_HOOKS
from quantcheck._engines.interface import Request
from quantcheck._errors import UnmeasurableError
from quantcheck._hooks.rpc import Hook
from quantcheck._metrics.activations import summarize
from quantcheck._recording.manifest import Manifest
from quantcheck._schema import sites
from quantcheck._schema.measurements import Deviation


def record_tower(session: Session, processed: ProcessedImages) -> None:
    captured = _run_on_one_image(
        session, processed, [capture.trace_tower_wiring(), capture.record_tower()]
    )
    captured.require(WIRING_HOOKS)
    names = list(filter(sites.is_auxiliary, captured.names))
    # An encoder-free model embeds patches with a projection or two, and has no blocks.
    stored = (name for name in session.checkpoint.tensors if auxiliary_part(name) == VISION)
    if not names or (any(map(INDEXED.match, stored)) and not any(map(sites.block_of, names))):
        raise UnmeasurableError("the blocks of the model's vision tower could not be found")
    session.files.write("tower", session.take(captured, names, at_once=4))
    session.manifest.tower = session.tower
    for group in session.track("probing the tower", session.manifest.tower):
        probes.record_group(session, group)
    session.manifest.tower_layers = [name for name in names if not name.endswith(sites.INPUT)]


def measure_tower(session: Session, processed: ProcessedImages) -> None:
    manifest = session.manifest
    for group in session.track("probing the tower", manifest.tower):
        probes.measure_group(session, group)
    _send_activations(session)
    layers = session.of(LayersRecord)
    passes = [(capture.compare_tower(), layers.drift), (capture.replay_tower(), layers.own_error)]
    for hook, found in session.track("replaying the tower", passes):
        found.update(_deviations(session, processed, hook))


def repeat_tower(session: Session, processed: ProcessedImages) -> dict[str, float]:
    """Return the reference's own error in each of its tower's layers, against its recording."""
    _send_activations(session)
    deviations = _deviations(session, processed, capture.replay_tower())
    return {site: deviation.median for site, deviation in deviations.items()}


def _deviations(session: Session, processed: ProcessedImages, hook: Hook) -> dict[str, Deviation]:
    captured = _run_on_one_image(session, processed, [hook])
    if not (names := [site for site in session.manifest.tower_layers if site in captured.names]):
        raise UnmeasurableError("QUANT's vision tower has none of the reference's layers")
    return {site: summarize(values) for site, values in session.take(captured, names).items()}


def _send_activations(session: Session) -> None:
    """Send the workers the activations of the reference's tower.

    A stored input with no rows is the output before it in the reference, whatever QUANT's order is.
    """
    manifest, recorded, rows = session.manifest, session.files.read("tower"), torch.empty(0)
    for site in manifest.tower_layers:
        if (given := recorded.get(name := site + sites.INPUT)) is not None:
            session.call_all(
                capture.hold_tower_activations, name=name, rows=given if len(given) else rows
            )
        rows = recorded[site]
        # An output of `hidden_size`, outside the tower's blocks, goes into the residual stream.
        is_written = rows.shape[1] == manifest.width
        if is_written and not (sites.block_of(site) and _keeps_width(manifest, site)):
            rows = session.basis(rows).to(rows.dtype)
        session.call_all(capture.hold_tower_activations, name=site, rows=rows)


def _keeps_width(manifest: Manifest, block: str) -> bool:
    """Whether a block's output is as wide as its input, which a connector's is not."""
    inside = [facts for facts in manifest.projections if sites.group_of(facts.site) == block]
    return not inside or inside[0].in_features == inside[-1].out_features


def _run_on_one_image(session: Session, processed: ProcessedImages, hooks: list[Hook]) -> Captured:
    """Run the first built-in image, which is small, with these hooks."""
    images = next(
        prompt
        for index, prompt in processed.prepared.items()
        if session.manifest.prompts[index].is_builtin
    )
    request = Request(images.token_ids, images=images, skips_encoder_cache=True)
    captured = session.run_hooked([request], hooks, followed=False)
    captured.require(TOWER_HOOKS)
    return captured
