"""Record the reference's probes: each projection's inputs, and its outputs for them."""

import zlib
from collections.abc import Iterator

import torch
from torch import Tensor

from quantcheck._checks.probes.metrics import NOISE, band_stride, probe_rows
from quantcheck._checks.probes.probe_store import stored_inputs, stored_outputs
from quantcheck._checks.probes.prober import Prober
from quantcheck._checks.probes.wiring import WiringHooks
from quantcheck._errors import UnmeasurableError
from quantcheck._schema import sites
from quantcheck._schema.measurements import ProjectionFacts

_RANDOM_ROWS = 32


def record_probes(
    prober: Prober, wiring: WiringHooks, hidden: Tensor | None
) -> tuple[list[ProjectionFacts], dict[str, Tensor]]:
    """Probe one group of the reference. `hidden`, the last hidden states, is for `lm_head`'s."""
    tensors = {f"norm/{site}": norm.stacked() for site, norm in prober.norms.items()}
    facts: list[ProjectionFacts] = []
    # By the norm that they go through, or else by the first site that reads them.
    drawn: dict[str, Tensor] = {}
    produced: dict[str, Tensor] = {}
    for names, norm, real in _probed(prober, wiring, hidden):
        norm = norm if norm in prober.norms else None
        if (name := norm or names[0]) not in drawn:
            seed = torch.Generator().manual_seed(zlib.crc32(name.encode()))
            drawn[name] = probe_rows(
                prober.norms[norm].undo(real) if norm else real, seed
            ).bfloat16()
        rows = drawn[name]
        inputs = prober.norms[norm](rows) if norm else rows.float()
        try:
            by_site = {
                site: prober.outputs(site, inputs).to(prober.adapter.dtype) for site in names
            }
        except UnmeasurableError:
            # QUANT's side names it as unprobed.
            continue
        crest = real.abs().amax(1) / real.square().mean(1).sqrt().clamp(min=1e-20)
        for site, outputs in by_site.items():
            fact = ProjectionFacts(
                site=site,
                in_features=rows.shape[1],
                out_features=outputs.shape[1],
                norm=norm,
                producer=None,
                input_crest=float(crest.median()),
                probe_rms=float(inputs[NOISE].square().mean().sqrt()),
                # There is only one `lm_head`, and the two models' may be padded differently.
                band_stride=1 if site == sites.LM_HEAD else band_stride(outputs.shape[1]),
            )
            tensors |= stored_inputs(norm or site, rows) | stored_outputs("answer", fact, outputs)
            if norm:
                produced[site] = outputs
            facts.append(fact if norm else _with_producer(prober, fact, produced, tensors))
    return facts, tensors


def _probed(
    prober: Prober, wiring: WiringHooks, hidden: Tensor | None
) -> Iterator[tuple[tuple[str, ...], str | None, Tensor]]:
    """Yield each projection's sites, the norm that it reads, and a sample of its inputs."""
    if hidden is not None:
        yield (sites.LM_HEAD,), sites.FINAL_NORM, hidden.float()
        return
    own = {
        site: fused for site, fused in prober.structure.projections.items() if prober.holds(site)
    }
    read = {
        site: wiring.norm_before(site, prober.norms)
        for site in wiring.norm_of
        if prober.holds(site)
    }
    # A kernel may use a projection's weight and never call it, as latent attention's does.
    for site, projection in ((site, fused) for site, fused in own.items() if site not in read):
        width = projection.linear.in_features
        rows = torch.randn(_RANDOM_ROWS, width, generator=torch.Generator().manual_seed(0))
        unread = [
            name
            for name, norm in prober.norms.items()
            if sites.parent_of(name) == sites.parent_of(site)
            and len(norm.gain) == width
            and name not in read.values()
        ]
        norm = unread[0] if len(unread) == 1 else None
        yield projection.sites, norm, prober.norms[norm](rows) if norm else rows
    yield from (
        (own[site].sites, norm, wiring.inputs(site)) for site, norm in read.items() if site in own
    )


def _with_producer(
    prober: Prober, fact: ProjectionFacts, produced: dict[str, Tensor], tensors: dict[str, Tensor]
) -> ProjectionFacts:
    """Pair a projection with the last sibling before it whose outputs fit its input."""
    for sibling, outputs in reversed(produced.items()):
        if sites.parent_of(sibling) != sites.parent_of(fact.site):
            continue
        fed = prober.spread_over_heads(outputs.float(), fact.in_features)
        if fed is not None:
            # At the size of real inputs, which a static activation scale expects.
            level = fact.probe_rms / fed[NOISE].square().mean().sqrt().clamp(min=1e-20)
            tensors[f"level/{fact.site}"] = level.reshape(1).cpu()
            tensors |= stored_outputs(
                "pair", fact, prober.outputs(fact.site, fed * level).bfloat16()
            )
            return fact.model_copy(update={"producer": sibling})
    return fact
