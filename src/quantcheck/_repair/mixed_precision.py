"""Which fused groups to keep in 16 bits, for the least size that meets a budget."""

import statistics
from collections.abc import Callable
from contextlib import suppress
from functools import partial

from quantcheck._checks import planning
from quantcheck._checks.logits import measure as logits
from quantcheck._engines.interface import Request
from quantcheck._errors import UnmeasurableError
from quantcheck._hooks.worker import Instrument
from quantcheck._lint.module_map import FusedModule
from quantcheck._recording.manifest import Sequence
from quantcheck._repair import UnrepairableError
from quantcheck._repair.aligned_reference import added_bytes
from quantcheck._repair.restoring import Losses, Restorer, pooled
from quantcheck._runner.explore.messages import PrecisionPlan, SearchPrecision
from quantcheck._schema.report import CurvePoint, Sensitivity

_Group = list[FusedModule]
# What runs the tokens that each group is tried on, and their rows that are scored.
_Sample = tuple[Callable[[], object], list[int]]
# Of the tokens that each group is tried on, one in so many goes through the head.
_SCORED_EVERY = 2
_SHORTEST_SAMPLE = 96


def search_precision(restorer: Restorer, asked: SearchPrecision) -> PrecisionPlan:
    """Every other prompt chooses. The rest confirm: their share of the gain must be enough too.

    Mean KL over all prompts is held to the budget, and so is that over the images alone.
    """
    manifest, images_before = restorer.manifest, restorer.image_losses()
    before = restorer.at_first | images_before
    images = [it for it in manifest.picture_sequences if it.prompt in images_before]
    if len(before) < 2:
        raise UnmeasurableError("it takes one prompt to choose by, and another to confirm")
    # The groups are weighed on whichever is further over its budget.
    is_for_images = bool(images) and (
        not manifest.sequences
        or pooled(images_before) * asked.max_kl > pooled(before) * asked.max_image_kl
    )
    choosing = [*manifest.sequences[::2], *images[::2]]
    confirming = [prompt for prompt in before if prompt not in {it.prompt for it in choosing}]
    if is_for_images:
        ranked = _ranked(restorer, *_image_sample(restorer, images[::2]))
    else:
        ranked = _ranked(restorer, *_text_sample(restorer, manifest.sequences[::2]))
    steps: dict[int, CurvePoint] = {}
    image_kl: dict[int, float] = {}

    def is_within(losses: Losses, prompts: list[int], max_kl: float) -> bool:
        held_out = [prompt for prompt in prompts if prompt in confirming] or prompts
        share = pooled(losses, held_out) / (pooled(before, held_out) or 1)
        return pooled(losses, prompts) <= max_kl and share * pooled(before, prompts) <= max_kl

    def is_enough(count: int) -> bool:
        units = [unit for _, group in ranked[:count] for unit in group]
        restorer.hold(units)
        losses = restorer.losses() | restorer.image_losses() if count else before
        steps[count] = CurvePoint(
            groups=count,
            added_bytes=added_bytes(units),
            kl=pooled(losses),
            kl_choosing=pooled(losses, [it.prompt for it in choosing]),
            kl_confirming=pooled(losses, confirming),
        )
        if images:
            image_kl[count] = pooled(losses, list(images_before))
            if not is_within(losses, list(images_before), asked.max_image_kl):
                return False
        return is_within(losses, list(before), asked.max_kl)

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
    return PrecisionPlan(
        ranking=[purchase for purchase, _ in ranked],
        steps=curve,
        count=high if found else None,
        image_kl=image_kl.get(max(steps)),
    )


def _ranked(
    restorer: Restorer, prefill: Callable[[], object], rows: list[int]
) -> list[tuple[Sensitivity, _Group]]:
    """By effect for each byte.

    A group's effect is the KL between QUANT with and without it restored. The fall in KL from the
    reference would be the same on average, but takes far more tokens to measure.
    """
    session = restorer.session
    prefill()
    session.ask_all(Instrument.hold_logits, rows=rows)
    effects, seen = [], set[str]()
    quantized = [it for it in restorer.units if any(member.is_quantized for member in it.members)]
    for unit in session.through("weighing each group", quantized):
        # One that can't be restored stays as it is.
        with suppress(UnrepairableError, UnmeasurableError):
            if unit.name not in seen:
                group = restorer.aligned.group(unit.members[0].name)
                seen.update(it.name for it in group)
                restorer.hold(group)
                prefill()
                effects.append((session.ask(Instrument.moved, rows=rows), group))
    # Any change makes all that follows round another way, which is no effect of its own.
    floor = statistics.quantiles([it for it, _ in effects], n=20)[0] / 2 if effects[1:] else 0.0
    plan = [
        (
            Sensitivity(
                modules=[name for it in group for name in it.listed_names],
                added_bytes=added_bytes(group),
                effect=max(effect - floor, 0.0),
            ),
            group,
        )
        for effect, group in effects
    ]
    return sorted(plan, key=lambda it: -(it[0].effect or 0) / max(it[0].added_bytes, 1))


def _text_sample(restorer: Restorer, sequences: list[Sequence]) -> _Sample:
    sample = _sample(sequences, restorer.manifest.preset.replay_tokens * 3 // 4)
    prefill = partial(restorer.prefill, "sample", [sequence.token_ids for sequence in sample])
    return prefill, planning.scored_rows(sample)[0][::_SCORED_EVERY]


def _image_sample(restorer: Restorer, sequences: list[Sequence]) -> _Sample:
    """The prompt that has the longest answer for its length. Images are run one at a time."""
    sequence = min(sequences, key=lambda own: own.first_scored / len(own.token_ids))
    images = restorer.images.prepared[sequence.prompt]
    request = Request(images.token_ids + sequence.token_ids[sequence.first_scored :], images=images)
    prefill = partial(logits.checked_prefill, restorer.session, [sequence], [], [request])
    return prefill, planning.scored_rows([sequence])[0]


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
