"""Which of the scored sequences the RTN baseline is measured on."""

from collections import defaultdict
from collections.abc import Iterator
from itertools import chain, zip_longest

from quantcheck._recording.manifest import Manifest, Sequence

_LEAST_SHARE, _TIMES_REPLAYED = 0.25, 4
_LEAST_SAMPLE, _LONGEST_SAMPLED = 512, 96


def profiled(manifest: Manifest) -> list[Sequence]:
    """Choose the sequences to run with every weight perturbed: all of them, if they are few.

    The longest of each kind is among them, so each kind and range of positions is measured.
    """
    total = sum(len(sequence.token_ids) for sequence in manifest.sequences)
    left = max(_TIMES_REPLAYED * manifest.preset.replay_tokens, _LEAST_SHARE * total)
    chosen, kinds = [], set()
    for sequence in _across_kinds(manifest, manifest.sequences):
        kind = manifest.prompts[sequence.prompt].kind
        if kind not in kinds or len(sequence.token_ids) <= left:
            chosen.append(sequence)
            kinds.add(kind)
            left -= len(sequence.token_ids)
    return chosen


def sampled(manifest: Manifest, among: list[Sequence]) -> list[Sequence]:
    """Choose the starts of a few sequences, on which each part is rounded alone."""
    left, chosen = max(_LEAST_SAMPLE, manifest.preset.replay_tokens // 2), list[Sequence]()
    for sequence in _across_kinds(manifest, among):
        ids = sequence.token_ids[: sequence.first_scored + _LONGEST_SAMPLED]
        if not chosen or len(ids) <= left:
            chosen.append(sequence.model_copy(update={"token_ids": ids}))
            left -= len(ids)
    return chosen


def _across_kinds(manifest: Manifest, sequences: list[Sequence]) -> Iterator[Sequence]:
    """Yield one sequence of each kind in turn, starting with each kind's longest."""
    by_kind = defaultdict(list)
    for sequence in sequences:
        if sequence.scored > 0:
            by_kind[manifest.prompts[sequence.prompt].kind].append(sequence)
    for own in by_kind.values():
        own.insert(0, own.pop(max(range(len(own)), key=lambda index: len(own[index].token_ids))))
    return filter(None, chain.from_iterable(zip_longest(*by_kind.values())))
