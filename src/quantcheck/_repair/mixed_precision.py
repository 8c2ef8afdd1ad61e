"""The mixed-precision search: the fewest bytes to keep in 16 bits that meet a KL budget."""

import statistics
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import NamedTuple

from quantcheck._checks import planning
from quantcheck._checks.logits import scoring
from quantcheck._engines.interface import Request
from quantcheck._errors import UnmeasurableError
from quantcheck._lint.module_map import FusedModule
from quantcheck._recording.manifest import Sequence
from quantcheck._repair import UnrepairableError
from quantcheck._repair.aligned_reference import added_bytes
from quantcheck._repair.records import PrecisionPlan, SearchPrecision
from quantcheck._repair.restoring import Restorer, TokenKL, mean_kl
from quantcheck._repair.substitutes import hold_logits, kl_from_held
from quantcheck._schema.report import CurvePoint, Sensitivity

# Of the sample's text tokens, one in this many goes through the lm_head.
_SCORED_EVERY = 2
# No sequence of the sample is truncated to fewer tokens than this.
_MIN_TRUNCATED_TOKENS = 96


class _Sample(NamedTuple):
    """The tokens on which each group's sensitivity is measured."""

    prefill: Callable[[], object]
    # The rows of the batch whose logits are compared.
    scored_rows: list[int]


class _RankedGroup(NamedTuple):
    """Modules that can only be kept in 16 bits together."""

    sensitivity: Sensitivity
    modules: list[FusedModule]


def search_precision(restorer: Restorer, request: SearchPrecision) -> PrecisionPlan:
    """Choose the modules to keep in 16 bits so that mean KL is at most `request.max_kl`.

    Every other prompt ranks the groups. The rest are held out, and the fall in their KL must be
    enough too. Mean KL over the image prompts alone is held to `request.max_image_kl`.
    """
    manifest, images_before = restorer.manifest, restorer.image_kl()
    before = restorer.initial_kl | images_before
    images = [
        sequence for sequence in manifest.picture_sequences if sequence.prompt in images_before
    ]
    if len(before) < 2:
        raise UnmeasurableError("it takes one prompt to choose by, and another to confirm")
    # The groups are ranked on text or on images, whichever is further over its budget.
    ranks_on_images = bool(images) and (
        not manifest.sequences
        or mean_kl(images_before) * request.max_kl > mean_kl(before) * request.max_image_kl
    )
    choosing = [sequence.prompt for sequence in (*manifest.sequences[::2], *images[::2])]
    confirming = [prompt for prompt in before if prompt not in choosing]
    if ranks_on_images:
        ranked = _rank_groups(restorer, _image_sample(restorer, images[::2]))
    else:
        ranked = _rank_groups(restorer, _text_sample(restorer, manifest.sequences[::2]))
    curve: dict[int, CurvePoint] = {}
    image_kl: dict[int, float] = {}

    def is_within(after: TokenKL, prompts: list[int], max_kl: float) -> bool:
        held_out = [prompt for prompt in prompts if prompt in confirming] or prompts
        share = mean_kl(after, held_out) / (mean_kl(before, held_out) or 1)
        return mean_kl(after, prompts) <= max_kl and share * mean_kl(before, prompts) <= max_kl

    def is_enough(count: int) -> bool:
        """Measure with the first `count` groups restored, and add that point to the curve."""
        modules = [fused for group in ranked[:count] for fused in group.modules]
        restorer.restore_only(modules)
        after = restorer.text_kl() | restorer.image_kl() if count else before
        curve[count] = CurvePoint(
            groups=count,
            added_bytes=added_bytes(modules),
            kl=mean_kl(after),
            kl_choosing=mean_kl(after, choosing),
            kl_confirming=mean_kl(after, confirming),
        )
        if images:
            image_kl[count] = mean_kl(after, list(images_before))
            if not is_within(after, list(images_before), request.max_image_kl):
                return False
        return is_within(after, list(before), request.max_kl)

    try:
        low = high = 0
        while not (found := is_enough(high)) and high < len(ranked):
            low, high = high, min(max(2, 2 * high), len(ranked))
        # Bisect to within a tenth of the count.
        while found and high - low > max(1, high // 10):
            middle = (low + high) // 2
            low, high = (low, middle) if is_enough(middle) else (middle, high)
    finally:
        restorer.restore_only([])
    return PrecisionPlan(
        ranking=[group.sensitivity for group in ranked],
        steps=[curve[count] for count in sorted(curve)],
        count=high if found else None,
        image_kl=image_kl.get(max(curve)),
    )


def _rank_groups(restorer: Restorer, sample: _Sample) -> list[_RankedGroup]:
    """Rank the groups of quantized modules by their effect for each byte that they add.

    A group's effect is the KL between QUANT with and without it restored. The fall in KL from the
    reference would be the same on average, but takes far more tokens to measure.
    """
    session = restorer.session
    sample.prefill()
    session.call_all(hold_logits, rows=sample.scored_rows)
    effects, seen = [], set[str]()
    quantized = [
        fused
        for fused in restorer.restorable
        if any(projection.is_quantized for projection in fused.projections)
    ]
    for fused in session.track("measuring each group's sensitivity", quantized):
        # A module that can't be restored stays as it is.
        with suppress(UnrepairableError, UnmeasurableError):
            if fused.name not in seen:
                modules = restorer.aligned.group(fused.projections[0].name)
                seen.update(module.name for module in modules)
                restorer.restore_only(modules)
                sample.prefill()
                effects.append((session.call(kl_from_held, rows=sample.scored_rows), modules))
    # Any change makes all that follows round another way, which is no effect of its own.
    noise_floor = 0.0
    if len(effects) > 1:
        noise_floor = statistics.quantiles([effect for effect, _ in effects], n=20)[0] / 2
    groups = [
        _RankedGroup(
            Sensitivity(
                modules=[name for fused in modules for name in fused.listed_names],
                added_bytes=added_bytes(modules),
                effect=max(effect - noise_floor, 0.0),
            ),
            modules,
        )
        for effect, modules in effects
    ]
    return sorted(groups, key=lambda group: -_effect_per_byte(group.sensitivity))


def _effect_per_byte(sensitivity: Sensitivity) -> float:
    return (sensitivity.effect or 0) / max(sensitivity.added_bytes, 1)


def _text_sample(restorer: Restorer, sequences: list[Sequence]) -> _Sample:
    chosen = _choose_sequences(sequences, restorer.manifest.preset.replay_tokens * 3 // 4)
    prefill = partial(restorer.prefill, "sample", [sequence.token_ids for sequence in chosen])
    return _Sample(prefill, planning.scored_rows(chosen)[0][::_SCORED_EVERY])


def _image_sample(restorer: Restorer, sequences: list[Sequence]) -> _Sample:
    """Take the one image prompt with the longest answer for its length: images run one by one."""
    sequence = min(sequences, key=_unscored_share)
    images = restorer.images.prepared[sequence.prompt]
    request = Request(images.token_ids + sequence.token_ids[sequence.first_scored :], images=images)
    prefill = partial(scoring.checked_prefill, restorer.session, [sequence], [], [request])
    return _Sample(prefill, planning.scored_rows([sequence])[0])


def _choose_sequences(sequences: list[Sequence], tokens: int) -> list[Sequence]:
    """Take about this many tokens, from the sequences that have most of theirs scored."""
    max_length, chosen = max(_MIN_TRUNCATED_TOKENS, tokens // 4), []
    truncated = (
        sequence.model_copy(
            update={"token_ids": sequence.token_ids[: max(max_length, sequence.first_scored + 32)]}
        )
        for sequence in sequences
    )
    for sequence in sorted(truncated, key=_unscored_share):
        if tokens > 0:
            chosen.append(sequence)
            tokens -= len(sequence.token_ids)
    return chosen


def _unscored_share(sequence: Sequence) -> float:
    return sequence.first_scored / len(sequence.token_ids)
