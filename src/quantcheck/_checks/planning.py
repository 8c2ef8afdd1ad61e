"""Which tokens are scored, in which batches, and which are kept for replay."""

import itertools

from quantcheck._prompts.rows import Prompt
from quantcheck._recording.manifest import Replayed, Sequence
from quantcheck._schema.measurements import Answer

_BATCH_TOKENS, _BATCH_SEQUENCES = 4096, 48
_REPLAY_BYTES = 2**31
# The first of the replayed sequences are also decoded together, as an odd batch.
ODD_BATCH = 3
# With nothing to answer, a model continues the first tokens of some texts instead.
_CONTINUED_TEXTS, _CONTINUED_TOKENS = 12, 32


def to_answer(prompts: list[Prompt], prompt_ids: list[list[int]]) -> dict[int, list[int]]:
    """By prompt, of those that have no picture."""
    plain = {index: prompt_ids[index] for index, it in enumerate(prompts) if not it.images}
    asked = {index: ids for index, ids in plain.items() if prompts[index].messages is not None}
    return asked or {
        index: ids[: min(_CONTINUED_TOKENS, len(ids) - 1)]
        for index, ids in list(plain.items())[:_CONTINUED_TEXTS]
        if not prompts[index].is_known_prose
    }


def scored_sequences(
    prompts: list[Prompt], prompt_ids: list[list[int]], answers: list[Answer]
) -> list[Sequence]:
    """Of the prompts that have no picture."""
    greedy = {answer.prompt: answer.token_ids for answer in answers if not answer.sampled}
    sequences = []
    for index, (prompt, ids) in enumerate(zip(prompts, prompt_ids, strict=True)):
        if prompt.images:
            continue
        answered = prompt.messages is not None and index in greedy
        sequences.append(
            Sequence(
                prompt=index,
                token_ids=ids + greedy[index] if answered else ids,
                first_scored=len(ids) if answered else 1,
                is_answer=answered,
            )
        )
    return sequences


def batches(sequences: list[Sequence]) -> list[list[int]]:
    found: list[list[int]] = [[]]
    tokens = 0
    for index, sequence in enumerate(sequences):
        tokens += len(sequence.token_ids)
        if found[-1] and (tokens > _BATCH_TOKENS or len(found[-1]) == _BATCH_SEQUENCES):
            found.append([])
            tokens = len(sequence.token_ids)
        found[-1].append(index)
    return found


def replayed(sequences: list[Sequence], tokens: int, bytes_per_token: int) -> list[Replayed]:
    """The longest sequences, each from position 0, since attention needs every earlier token."""
    left = max(16 * ODD_BATCH, min(tokens, _REPLAY_BYTES // max(bytes_per_token, 1)))
    longest = left // min(ODD_BATCH, len(sequences))
    chosen: list[Replayed] = []
    for index in sorted(range(len(sequences)), key=lambda i: -len(sequences[i].token_ids)):
        length = min(len(sequences[index].token_ids), longest)
        if length <= left and len(chosen) < _BATCH_SEQUENCES:
            chosen.append(Replayed(sequence=index, length=length))
            left -= length
    return chosen


def offsets(lengths: list[int]) -> list[int]:
    """Where each sequence starts when they are laid end to end."""
    return list(itertools.accumulate(lengths, initial=0))[:-1]


def scored_rows(sequences: list[Sequence]) -> tuple[list[int], list[int]]:
    """The rows whose next token is scored, with the sequences end to end, and those tokens."""
    rows: list[int] = []
    targets: list[int] = []
    for start, it in zip(offsets([len(it.token_ids) for it in sequences]), sequences, strict=True):
        rows += range(start + it.first_scored - 1, start + len(it.token_ids) - 1)
        targets += it.token_ids[it.first_scored :]
    return rows, targets
