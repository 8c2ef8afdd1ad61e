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
    """Return the ids to generate from, by prompt, for the prompts that have no image."""
    text_only = {
        index: prompt_ids[index] for index, prompt in enumerate(prompts) if not prompt.images
    }
    chats = {index: ids for index, ids in text_only.items() if prompts[index].messages is not None}
    return chats or {
        index: ids[: min(_CONTINUED_TOKENS, len(ids) - 1)]
        for index, ids in list(text_only.items())[:_CONTINUED_TEXTS]
        if not prompts[index].is_known_prose
    }


def scored_sequences(
    prompts: list[Prompt], prompt_ids: list[list[int]], answers: list[Answer]
) -> list[Sequence]:
    """Return the sequences to score, for the prompts that have no image."""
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
    """Group the sequences' indices into batches, in order."""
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
    """Choose the longest sequences to replay, each from position 0, as attention needs."""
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
    """Return where each sequence starts when they are laid end to end."""
    return list(itertools.accumulate(lengths, initial=0))[:-1]


def scored_rows(sequences: list[Sequence]) -> tuple[list[int], list[int]]:
    """Return the rows whose next token is scored, with the sequences end to end, and its id."""
    rows: list[int] = []
    targets: list[int] = []
    starts = offsets([len(sequence.token_ids) for sequence in sequences])
    for start, sequence in zip(starts, sequences, strict=True):
        rows += range(start + sequence.first_scored - 1, start + len(sequence.token_ids) - 1)
        targets += sequence.token_ids[sequence.first_scored :]
    return rows, targets
