"""Probe the least healthy projections again, dequantized from the files alone.

If the files give the right outputs where the engine gives wrong ones, the fault is the engine's.
"""

import math
from collections import Counter
from dataclasses import replace
from functools import partial

from quantcheck import _thresholds as thresholds
from quantcheck._checkpoint.formats import read_format
from quantcheck._checkpoint.formats.layouts import CODE_LEAVES, has_input_scale
from quantcheck._checkpoint.naming import Naming
from quantcheck._checkpoint.stored import read_projection
from quantcheck._checks.probes import capture
from quantcheck._checks.probes.comparison import band_outputs
from quantcheck._checks.probes.metrics import score_outputs
from quantcheck._checks.probes.records import Probe, ProbesRecord, StoredCheck
from quantcheck._checks.session import Session
from quantcheck._recording.manifest import Manifest
from quantcheck._schema import sites
from quantcheck._schema.measurements import ProbeScore

_WORST_OF_EACH = 3


def check_stored(session: Session) -> None:
    manifest, found = session.manifest, session.of(ProbesRecord)
    naming, format = Naming(session.checkpoint), read_format(session.checkpoint)
    chosen = dict.fromkeys(
        [
            *_least_healthy(found.probes),
            *_maybe_clipped(found.probes, naming),
        ]
    )
    facts = {fact.site: fact for fact in manifest.projections}
    for group in session.track("reading the files", sorted(set(map(sites.group_of, chosen)))):
        own = [site for site in chosen if sites.group_of(site) == group]
        probed = session.call(
            capture.inputs_and_outputs,
            group=group,
            facts=[facts[site] for site in own],
            recorded=session.files.read(manifest.probes_file(group)),
            scale=session.basis.scale,
        )
        for site, (inputs, expected) in zip(own, probed, strict=True):
            start, outputs = _place_in_tensor(manifest, naming, site)
            tensors, shape = naming.tensors(site), (outputs, inputs.shape[1])
            check = StoredCheck(site=site, score=None, missing=_missing(naming, site, found.probes))
            if stored := read_projection(naming.module(site), tensors, shape, format):
                own_outputs = slice(start, start + expected.shape[1])
                known = band_outputs(facts[site], session.basis.rotation)
                score = partial(
                    score_outputs, expected=expected, in_features=inputs.shape[1], known=known
                )
                check.score = score(stored(inputs)[:, own_outputs])
                if stored.input_limit is not None:
                    check.unclipped = score(
                        replace(stored, input_limit=None)(inputs)[:, own_outputs]
                    )
            found.stored.append(check)


def _place_in_tensor(manifest: Manifest, naming: Naming, site: str) -> tuple[int, int]:
    """Return a projection's first row in its stored, perhaps fused, tensor, and the row count."""
    whole = naming.whole(site)
    parts = {
        fact.site: fact.out_features
        for fact in manifest.projections
        if naming.whole(fact.site) == whole
    }
    return sum(list(parts.values())[: list(parts).index(site)]), sum(parts.values())


def _least_healthy(probes: list[Probe]) -> list[str]:
    """Return the sites that are worst by each of a probe's figures."""

    def deviations(score: ProbeScore) -> list[float]:
        gains = (score.gain, score.band_gain, score.real_gain)
        figures = (
            score.error,
            score.row_error,
            score.bias_error,
            *(abs(gain - 1) for gain in gains),
        )
        return [math.inf if math.isnan(figure) else figure for figure in figures]

    # A pair whose errors cancel has only changed basis, and would crowd out the real faults.
    pairs = [(probe, probe.pair) for probe in probes if probe.pair]
    rebased = [(probe, pair) for probe, pair in pairs if pair.score.error < 0.5 * probe.score.error]
    left_out = {site for probe, pair in rebased for site in (probe.site, pair.producer)}
    table = {probe.site: deviations(probe.score) for probe in probes if probe.site not in left_out}
    chosen: dict[str, None] = {}
    for column in zip(*table.values(), strict=True):
        ranked = sorted(zip(table, column, strict=True), key=lambda entry: -entry[1])
        # Rounding alone gives less than this, in any format.
        chosen |= {site: None for site, figure in ranked[:_WORST_OF_EACH] if figure > 0.02}
    return list(chosen)


def _maybe_clipped(probes: list[Probe], naming: Naming) -> list[str]:
    """Return the sites with a static activation scale whose gain fell, as clipping makes it."""
    return [
        probe.site
        for probe in probes
        if probe.score.gain < 1 - thresholds.CLIPPED_GAIN_SHIFT
        and has_input_scale(naming.tensors(probe.site))
    ]


def _missing(naming: Naming, site: str, probes: list[Probe]) -> list[str]:
    """Return the tensors that this projection lacks, and most of those stored the same way have."""
    own = naming.tensors(site)
    kind = next(((name, own[name].dtype) for name in CODE_LEAVES if name in own), None)
    same_path = (probe.site for probe in probes if sites.path_of(probe.site) == sites.path_of(site))
    peers = [
        tensors
        for tensors in map(naming.tensors, same_path)
        if kind is None or (kind[0] in tensors and tensors[kind[0]].dtype == kind[1])
    ]
    counts = Counter(name for tensors in peers for name in tensors)
    return sorted(
        name for name, count in counts.items() if 2 * count >= len(peers) and name not in own
    )
