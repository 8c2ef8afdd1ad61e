"""The vision tower's drift, own error and probes, on one picture."""

import torch

from quantcheck._checks.inputs import ProcessedImages
from quantcheck._checks.layers.records import LayersRecord
from quantcheck._checks.probes import measure as probes
from quantcheck._checks.session import Captured, Session
from quantcheck._checks.vision.capture import TAP
from quantcheck._engines.interface import Request
from quantcheck._errors import UnmeasurableError
from quantcheck._hooks.worker import Instrument, Tap
from quantcheck._metrics.activations import summarize
from quantcheck._recording.manifest import Manifest
from quantcheck._schema import sites


def record_tower(session: Session, processed: ProcessedImages) -> None:
    swept = _look(session, processed, ["record_tower", "tower_wiring"])
    swept.require("wiring")
    names = list(filter(sites.is_auxiliary, swept.names))
    if not any(map(sites.block_of, names)):
        raise UnmeasurableError("the blocks of the model's vision tower could not be found")
    session.files.write("tower", session.take(swept, names, at_once=4))
    session.manifest.tower = session.tower
    for group in session.through("probing the tower", session.manifest.tower):
        probes.record_group(session, group)
    session.manifest.tower_layers = [it for it in names if not it.endswith(sites.INPUT)]


def measure_tower(session: Session, processed: ProcessedImages) -> None:
    manifest = session.manifest
    for group in session.through("probing the tower", manifest.tower):
        probes.measure_group(session, group)
    _send_activations(session)
    passes: list[Tap] = ["compare_tower", "replay_tower"]
    for tap in session.through("replaying the tower", passes):
        swept = _look(session, processed, [tap])
        errors = session.take(swept, [it for it in manifest.tower_layers if it in swept.names])
        if not errors:
            raise UnmeasurableError("QUANT's vision tower has none of the reference's layers")
        found = (
            session.of(LayersRecord).drift
            if tap == "compare_tower"
            else session.of(LayersRecord).own_error
        )
        found |= {site: summarize(values) for site, values in errors.items()}


def _send_activations(session: Session) -> None:
    """An input with no rows is the output before it in the reference, whatever QUANT's order is."""
    manifest, recorded, rows = session.manifest, session.files.read("tower"), torch.empty(0)
    for site in manifest.tower_layers:
        if (given := recorded.get(name := site + sites.INPUT)) is not None:
            session.ask_all(Instrument.hold_stream, site=name, rows=given if len(given) else rows)
        rows = recorded[site]
        # What is as wide as the stream, outside the tower's blocks, is on its way there.
        is_written = rows.shape[1] == manifest.width
        if is_written and not (sites.block_of(site) and _keeps_width(manifest, site)):
            rows = session.basis(rows).to(rows.dtype)
        session.ask_all(Instrument.hold_stream, site=site, rows=rows)


def _keeps_width(manifest: Manifest, block: str) -> bool:
    inside = [it for it in manifest.projections if sites.group_of(it.site) == block]
    return not inside or inside[0].in_features == inside[-1].out_features


def _look(session: Session, processed: ProcessedImages, taps: list[Tap]) -> Captured:
    """At the first built-in picture, which is small."""
    images = next(it for n, it in processed.prepared.items() if session.manifest.prompts[n].cut_to)
    request = Request(images.token_ids, images=images, afresh=True)
    swept = session.sweep([request], taps, followed=False)
    swept.require(TAP)
    return swept
