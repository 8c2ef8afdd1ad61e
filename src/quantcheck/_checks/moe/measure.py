"""Routing agreement, and a probe of every expert, reached by a prompt or not."""

import math
from collections import defaultdict
from collections.abc import Iterator
from statistics import median

import torch

from quantcheck._checkpoint.experts import expert_part
from quantcheck._checks import replay
from quantcheck._checks.moe import capture
from quantcheck._checks.moe.capture import ROUTING_HOOKS
from quantcheck._checks.moe.records import MoERecord, Routing
from quantcheck._checks.session import Captured, Listener, Session
from quantcheck._engines.registry import capabilities_of
from quantcheck._errors import UnmeasurableError
from quantcheck._metrics.activations import error_and_gain
from quantcheck._recording.manifest import RecordedMoEBlock, Sequence
from quantcheck._schema import sites
from quantcheck._schema.measurements import Deviation

# Each output is stored as this many random projections, since a model has thousands of experts.
_SKETCH_WIDTH = 64


def during_scoring(session: Session) -> Listener:
    """Note which experts the prompts reach."""

    def note(captured: Captured, _: list[Sequence]) -> None:
        reached = session.shared(_reached_experts)
        for site, chosen in replay.take_routing(session, captured).items():
            reached.setdefault(site, set()).update(chosen.unique().tolist())

    return Listener([capture.watch_routing()], note)


def record(session: Session) -> None:
    # A config may count experts that none of its layers has.
    is_stored = any("expert" in name or expert_part(name) for name in session.checkpoint.tensors)
    session.manifest.has_experts = bool(session.moe_blocks) or (
        session.expert_count > 1 and is_stored
    )
    replayed = replay.of_reference(session)
    if session.manifest.has_experts and replayed and "experts" not in session.skipped:
        with session.attempt("experts"):
            record_experts(session, replayed)


def repeat(session: Session) -> dict[str, dict[str, float]]:
    if not session.manifest.mixtures or "experts" in session.skipped:
        return {}
    by_block = defaultdict(list)
    for site, deviation in _deviations(session):
        by_block[sites.parent_of(site)].append(deviation.median)
    return {"experts": {site: median(errors) for site, errors in by_block.items()}}


def compare(session: Session) -> None:
    if not session.manifest.mixtures:
        return
    if (replayed := replay.of_quantized(session)) and replayed.routing is not None:
        with session.attempt("experts"):
            compare_routing(session, replayed)
    session.unless_skipped(probe_experts, "experts")


def _reached_experts(_: Session) -> dict[str, set[int]]:
    """By MoE block: the experts that the scoring pass has sent a token to."""
    return {}


def record_experts(session: Session, replayed: replay.Replay) -> None:
    """Store the reference's routing, and each expert's outputs on probe inputs."""
    if not session.moe_blocks:
        raise UnmeasurableError("the model's experts could not be found")
    replayed.captured.require(ROUTING_HOOKS)
    routing, reached = replayed.routing or {}, session.shared(_reached_experts)
    sketch = torch.randn(
        session.hidden_size, _SKETCH_WIDTH, generator=torch.Generator().manual_seed(0)
    )
    tensors = {"sketch": sketch}
    for site in session.track("probing experts", session.moe_blocks):
        norm, inputs = session.call(capture.expert_inputs, site=site)
        outputs = session.call(capture.expert_outputs, site=site, inputs=inputs, sketch=sketch)
        if site not in routing or outputs[0].equal(outputs[-1]):
            raise UnmeasurableError("forcing the router does not choose the expert")
        tensors |= {f"rows/{site}": inputs, f"answers/{site}": outputs}
        tensors[f"routing/{site}"] = routing[site]
        unreached = sorted(set(range(session.expert_count)) - reached.get(site, set()))
        session.manifest.mixtures.append(
            RecordedMoEBlock(
                site=site,
                norm=norm,
                experts=session.expert_count,
                unreached=unreached,
                is_weighted=True,
                has_choices=True,
            )
        )
    session.files.write("experts", tensors)


def compare_routing(session: Session, replayed: replay.Replay) -> None:
    """Measure the share of the reference's chosen experts that QUANT chooses too."""
    replayed.captured.require(ROUTING_HOOKS)
    chosen, recorded = replayed.routing or {}, session.files.read("experts")
    for block in session.manifest.mixtures:
        if block.site not in chosen:
            raise UnmeasurableError(f"the router of {block.site} could not be watched")
        shared = recorded[f"routing/{block.site}"][:, :, None] == chosen[block.site][:, None]
        is_known = block.has_choices or _routes_by_top_k(session)
        session.of(MoERecord).routing.append(
            Routing(
                layer=sites.layer_of(block.site) or 0,
                experts=block.experts,
                agreement=float(shared.any(2).float().mean()) if is_known else math.nan,
                unreached=block.unreached if is_known else [],
            )
        )


def _routes_by_top_k(session: Session) -> bool:
    """Whether the router takes its largest logits, with no groups and no bias to choose by."""
    has_groups = (session.manifest.engine.settings.get("n_group") or 1) > 1
    biases = ("correction_bias", "expert_bias")
    return not (has_groups or any(name.endswith(biases) for name in session.checkpoint.tensors))


def probe_experts(session: Session) -> None:
    for site, deviation in _deviations(session):
        session.of(MoERecord).expert_probes[site] = deviation
    session.ran("experts")


def _deviations(session: Session) -> Iterator[tuple[str, Deviation]]:
    """Compare each of this model's experts with the reference's, on the recorded inputs."""
    recorded = session.files.read("experts")
    # Sketching QUANT's outputs with this takes them back to the reference's basis on the way.
    sketch = session.basis.rotate(recorded["sketch"].T).T / session.basis.scale
    for block in session.track("probing experts", session.manifest.mixtures):
        site, norm = block.site, None
        if name := block.norm:
            norm = name, session.files.read(f"probes-{sites.layer_of(site)}")[f"norm/{name}"]
        replies = session.call_all(
            capture.expert_outputs,
            site=site,
            inputs=recorded[f"rows/{site}"],
            sketch=sketch,
            norm=norm,
        )
        expected = recorded[f"answers/{site}"]
        if not replies or replies[0].shape != expected.shape:
            raise UnmeasurableError(f"QUANT has no experts to match the reference's {site}")
        factor = session.manifest.engine.settings.get("routed_scaling_factor")
        recorder = capabilities_of(session.manifest.engine.name)
        if factor and recorder.router_applies_scaling_factor and not block.is_weighted:
            candidates = (expected, expected * factor)
            expected = min(
                candidates, key=lambda candidate: error_and_gain(replies[0], candidate)[0]
            )
        for expert, pair in enumerate(zip(replies[0], expected, strict=True)):
            error, gain = error_and_gain(*pair)
            yield f"{site}.experts.{expert}", Deviation(median=error, gain=gain)
