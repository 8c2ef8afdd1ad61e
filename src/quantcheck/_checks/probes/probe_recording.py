"""The reference's side of the probes: the rows, and its answers to them."""

import zlib
from collections.abc import Iterator

import torch
from torch import Tensor

from quantcheck._checks.probes.metrics import NOISE, band_stride, probe_rows
from quantcheck._checks.probes.probe_store import kept_answers, kept_rows
from quantcheck._checks.probes.prober import Prober
from quantcheck._checks.probes.wiring import WiringHooks
from quantcheck._errors import UnmeasurableError
from quantcheck._schema import sites
from quantcheck._schema.measurements import ProjectionFacts

_MADE_UP_ROWS = 32


def record_probes(
    prober: Prober, wiring: WiringHooks, final_rows: Tensor | None
) -> tuple[list[ProjectionFacts], dict[str, Tensor]]:
    """The reference's side. `final_rows` are last hidden states, given for the head's group."""
    tensors = {f"norm/{site}": norm.stacked() for site, norm in prober.norms.items()}
    facts: list[ProjectionFacts] = []
    # By the norm that they go through, or else by the first site that reads them.
    drawn: dict[str, Tensor] = {}
    produced: dict[str, Tensor] = {}
    for names, norm, real in _probed(prober, wiring, final_rows):
        norm = norm if norm in prober.norms else None
        if (name := norm or names[0]) not in drawn:
            seed = torch.Generator().manual_seed(zlib.crc32(name.encode()))
            drawn[name] = probe_rows(
                prober.norms[norm].undo(real) if norm else real, seed
            ).bfloat16()
        rows = drawn[name]
        inputs = prober.norms[norm](rows) if norm else rows.float()
        try:
            answers = {site: prober.answer(site, inputs).to(prober.adapter.dtype) for site in names}
        except UnmeasurableError:
            # QUANT's side names it as unprobed.
            continue
        crest = real.abs().amax(1) / real.square().mean(1).sqrt().clamp(min=1e-20)
        for site, answer in answers.items():
            fact = ProjectionFacts(
                site=site,
                in_features=rows.shape[1],
                out_features=answer.shape[1],
                norm=norm,
                producer=None,
                input_crest=float(crest.median()),
                probe_rms=float(inputs[NOISE].square().mean().sqrt()),
                # There is only one head, and the two models' may be padded differently.
                band_stride=1 if site == sites.LM_HEAD else band_stride(answer.shape[1]),
            )
            tensors |= kept_rows(norm or site, rows) | kept_answers("answer", fact, answer)
            if norm:
                produced[site] = answer
            facts.append(fact if norm else _with_producer(prober, fact, produced, tensors))
    return facts, tensors


def _probed(
    prober: Prober, wiring: WiringHooks, final_rows: Tensor | None
) -> Iterator[tuple[tuple[str, ...], str | None, Tensor]]:
    """Each projection's sites, the norm that it reads, and a sample of its inputs."""
    if final_rows is not None:
        yield (sites.LM_HEAD,), sites.FINAL_NORM, final_rows.float()
        return
    own = {site: it for site, it in prober.structure.projections.items() if prober.holds(site)}
    read = {it: wiring.norm_before(it, prober.norms) for it in wiring.norm_of if prober.holds(it)}
    # A kernel may use a projection's weight and never call it, as latent attention's does.
    for site, projection in ((site, it) for site, it in own.items() if site not in read):
        width = projection.linear.in_features
        rows = torch.randn(_MADE_UP_ROWS, width, generator=torch.Generator().manual_seed(0))
        unread = [
            name
            for name, norm in prober.norms.items()
            if sites.parent_of(name) == sites.parent_of(site)
            and len(norm.gain) == width
            and name not in read.values()
        ]
        norm = unread[0] if len(unread) == 1 else None
        yield projection.sites, norm, prober.norms[norm](rows) if norm else rows
    yield from ((own[it].sites, norm, wiring.inputs(it)) for it, norm in read.items() if it in own)


def _with_producer(
    prober: Prober, fact: ProjectionFacts, produced: dict[str, Tensor], tensors: dict[str, Tensor]
) -> ProjectionFacts:
    """Pair a projection with the last sibling before it whose answer fits its input."""
    for sibling, answer in reversed(produced.items()):
        if sites.parent_of(sibling) != sites.parent_of(fact.site):
            continue
        fed = prober.spread_over_heads(answer.float(), fact.in_features)
        if fed is not None:
            # At the size of real inputs, which a static activation scale expects.
            level = fact.probe_rms / fed[NOISE].square().mean().sqrt().clamp(min=1e-20)
            tensors[f"level/{fact.site}"] = level.reshape(1).cpu()
            tensors |= kept_answers("pair", fact, prober.answer(fact.site, fed * level).bfloat16())
            return fact.model_copy(update={"producer": sibling})
    return fact
