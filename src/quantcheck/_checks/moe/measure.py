"""Routing agreement, and a probe of every expert, reached by a prompt or not."""

import math

import torch
from torch import Tensor

from quantcheck._checks.session import Captured, Session
from quantcheck._errors import UnmeasurableError
from quantcheck._hooks.worker import Instrument
from quantcheck._metrics.activations import error_and_gain
from quantcheck._recording.manifest import RecordedMoEBlock
from quantcheck._schema import sites
from quantcheck._schema.measurements import Deviation, Routing

# Each answer is stored as this many random projections, since a model has thousands of experts.
_SKETCH_WIDTH = 64


def take_routing(session: Session, swept: Captured) -> dict[str, Tensor]:
    names = [name for name in swept.names if name.startswith("routing/")]
    return {name.removeprefix("routing/"): it for name, it in session.take(swept, names).items()}


def record_experts(session: Session, swept: Captured, reached: dict[str, set[int]]) -> None:
    if not session.manifest.has_experts:
        return
    if not session.mixtures:
        raise UnmeasurableError("the model's experts could not be found")
    swept.require("routing")
    routing = take_routing(session, swept)
    sketch = torch.randn(session.width, _SKETCH_WIDTH, generator=torch.Generator().manual_seed(0))
    tensors = {"sketch": sketch}
    for site in session.through("probing experts", session.mixtures):
        norm, rows = session.ask(Instrument.expert_rows, site=site)
        answers = session.ask(Instrument.expert_answers, site=site, rows=rows, sketch=sketch)
        if site not in routing or answers[0].equal(answers[-1]):
            raise UnmeasurableError("forcing the router does not choose the expert")
        tensors |= {f"rows/{site}": rows, f"answers/{site}": answers}
        tensors[f"routing/{site}"] = routing[site]
        unreached = sorted(set(range(session.experts)) - reached.get(site, set()))
        session.manifest.mixtures.append(
            RecordedMoEBlock(
                site=site,
                norm=norm,
                experts=session.experts,
                unreached=unreached,
                is_weighted=True,
                has_choices=True,
            )
        )
    session.files.write("experts", tensors)


def compare_routing(session: Session, swept: Captured) -> None:
    swept.require("routing")
    chosen, recorded = take_routing(session, swept), session.files.read("experts")
    for mixture in session.manifest.mixtures:
        if mixture.site not in chosen:
            raise UnmeasurableError(f"the router of {mixture.site} could not be watched")
        shared = recorded[f"routing/{mixture.site}"][:, :, None] == chosen[mixture.site][:, None]
        is_known = mixture.has_choices or _routes_by_top_k(session)
        session.found.routing.append(
            Routing(
                layer=sites.layer_of(mixture.site) or 0,
                experts=mixture.experts,
                agreement=float(shared.any(2).float().mean()) if is_known else math.nan,
                unreached=mixture.unreached if is_known else [],
            )
        )


def _routes_by_top_k(session: Session) -> bool:
    """Whether the router takes its largest logits, with no groups and no bias to choose by."""
    has_groups = (session.manifest.engine.settings.get("n_group") or 1) > 1
    biases = ("correction_bias", "expert_bias")
    return not (has_groups or any(name.endswith(biases) for name in session.checkpoint.tensors))


def probe_experts(session: Session) -> None:
    recorded = session.files.read("experts")
    # Sketching QUANT's answers with this takes them back to the reference's basis on the way.
    sketch = session.basis.turn(recorded["sketch"].T).T / session.basis.scale
    for mixture in session.through("probing experts", session.manifest.mixtures):
        site, norm = mixture.site, None
        if name := mixture.norm:
            norm = name, session.files.read(f"probes-{sites.layer_of(site)}")[f"norm/{name}"]
        replies = session.ask_all(
            Instrument.expert_answers,
            site=site,
            rows=recorded[f"rows/{site}"],
            sketch=sketch,
            norm=norm,
        )
        expected = recorded[f"answers/{site}"]
        if not replies or replies[0].shape != expected.shape:
            raise UnmeasurableError(f"QUANT has no experts to match the reference's {site}")
        factor = session.manifest.engine.settings.get("routed_scaling_factor")
        if not mixture.is_weighted and session.manifest.engine.name == "transformers" and factor:
            readings = (expected, expected * factor)
            expected = min(readings, key=lambda it: error_and_gain(replies[0], it)[0])
        for expert, pair in enumerate(zip(replies[0], expected, strict=True)):
            error, gain = error_and_gain(*pair)
            deviation = Deviation(median=error, gain=gain)
            session.found.expert_probes[f"{site}.experts.{expert}"] = deviation
    session.ran("experts")
