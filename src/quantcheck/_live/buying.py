"""Which fused groups to keep in 16 bits, for the least size that meets a budget."""

import statistics
from contextlib import suppress

from quantcheck._capture.instrument import Instrument
from quantcheck._errors import UnmeasurableError
from quantcheck._lint.survey import Unit
from quantcheck._live.messages import Bought
from quantcheck._live.restoring import Restorer, pooled
from quantcheck._measure import planning
from quantcheck._mending import UnmendableError
from quantcheck._mending.donor import added_bytes
from quantcheck._recording.manifest import Sequence
from quantcheck._schema.report import CurvePoint, Purchase

_Group = list[Unit]
# Of the tokens that each group is tried on, one in so many goes through the head.
_SCORED_EVERY = 2
_SHORTEST_SAMPLE = 96


def buy_back(restorer: Restorer, max_kl: float) -> Bought:
    """Every other prompt chooses. The rest confirm: their share of the gain must be enough too."""
    sequences, before = restorer.manifest.sequences, restorer.at_first
    if len(sequences) < 2:
        raise UnmeasurableError("it takes one prompt to choose by, and another to confirm")
    choosing, confirming = sequences[::2], [it.prompt for it in sequences[1::2]]
    ranked = _ranked(restorer, choosing)
    steps: dict[int, CurvePoint] = {}

    def is_enough(count: int) -> bool:
        units = [unit for _, group in ranked[:count] for unit in group]
        restorer.hold(units)
        losses = restorer.losses() if count else before
        steps[count] = step = CurvePoint(
            groups=count,
            added_bytes=added_bytes(units),
            kl=pooled(losses),
            kl_choosing=pooled(losses, [it.prompt for it in choosing]),
            kl_confirming=pooled(losses, confirming),
        )
        share = (step.kl_confirming or 0) / (pooled(before, confirming) or 1)
        return pooled(losses) <= max_kl and share * pooled(before) <= max_kl

    try:
        low = high = 0
        while not (found := is_enough(high)) and high < len(ranked):
            low, high = high, min(max(2, 2 * high), len(ranked))
        # To within a tenth of the count.
        while found and high - low > max(1, high // 10):
            middle = (low + high) // 2
            low, high = (low, middle) if is_enough(middle) else (middle, high)
    finally:
        restorer.hold([])
    curve = [steps[count] for count in sorted(steps)]
    return Bought(ranking=[it for it, _ in ranked], steps=curve, count=high if found else None)


def _ranked(restorer: Restorer, sequences: list[Sequence]) -> list[tuple[Purchase, _Group]]:
    """By effect for each byte.

    A group's effect is the KL between QUANT with and without it restored. The fall in KL from the
    reference would be the same on average, but takes far more tokens to measure.
    """
    session, sample = (
        restorer.session,
        _sample(sequences, restorer.manifest.preset.replay_tokens * 3 // 4),
    )
    ids, rows = [it.token_ids for it in sample], planning.scored_rows(sample)[0][::_SCORED_EVERY]
    restorer.prefill("sample", ids)
    session.ask_all(Instrument.hold_logits, rows=rows)
    effects, seen = [], set[str]()
    quantized = [it for it in restorer.units if any(member.is_quantized for member in it.members)]
    for unit in session.through("weighing each group", quantized):
        # One that can't be restored stays as it is.
        with suppress(UnmendableError, UnmeasurableError):
            if unit.name not in seen:
                group = restorer.donor.group(unit.members[0].name)
                seen.update(it.name for it in group)
                restorer.hold(group)
                restorer.prefill("sample", ids)
                effects.append((session.ask(Instrument.moved, rows=rows), group))
    # Any change makes all that follows round another way, which is no effect of its own.
    floor = statistics.quantiles([it for it, _ in effects], n=20)[0] / 2 if effects[1:] else 0.0
    bought = [
        (
            Purchase(
                modules=[name for it in group for name in it.listed_names],
                added_bytes=added_bytes(group),
                effect=max(effect - floor, 0.0),
            ),
            group,
        )
        for effect, group in effects
    ]
    return sorted(bought, key=lambda it: -(it[0].effect or 0) / max(it[0].added_bytes, 1))


def _sample(sequences: list[Sequence], tokens: int) -> list[Sequence]:
    """About this many tokens, from those that have most of theirs scored."""
    longest, found = max(_SHORTEST_SAMPLE, tokens // 4), []
    cut = (
        it.model_copy(update={"token_ids": it.token_ids[: max(longest, it.first_scored + 32)]})
        for it in sequences
    )
    for it in sorted(cut, key=lambda it: it.first_scored / len(it.token_ids)):
        if tokens > 0:
            found.append(it)
            tokens -= len(it.token_ids)
    return found
