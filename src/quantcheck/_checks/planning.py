"""Which tokens are scored, in which batches, and which are kept for replay."""

import itertools
from collections.abc import Collection, Mapping

from quantcheck._options.presets import Preset
from quantcheck._prompts.replies import thinking_state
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


def to_sample(asked: Mapping[int, Prompt], preset: Preset) -> list[int]:
    """Return those of the prompts that get a sampled answer as well as a greedy one."""
    return [index for index, one in asked.items() if not one.traffic][: preset.sampled_answers]


def scored_sequences(
    prompts: list[Prompt], prompt_ids: list[list[int]], answers: list[Answer]
) -> list[Sequence]:
    """Return the sequences that mean KL is measured on, for the prompts that have no image."""
    sequences = _sequences(prompts, prompt_ids, answers)
    return [sequence for sequence in sequences if not prompts[sequence.prompt].traffic]


def traffic_sequences(
    prompts: list[Prompt], prompt_ids: list[list[int]], answers: list[Answer]
) -> list[Sequence]:
    """Return the traffic prompts' sequences. A chat that has no answer has nothing to score."""
    return [
        sequence
        for sequence in _sequences(prompts, prompt_ids, answers)
        if (prompt := prompts[sequence.prompt]).traffic
        and (sequence.is_answer or prompt.messages is None)
    ]


def reasoning_limit(prompt: Prompt, preset: Preset) -> int:
    """Return the token limit for running a prompt's reasoning to its end, or 0 if it is not run."""
    asks = prompt.traffic
    if asks is None or not (asks.reasons or asks.json_schema or prompt.tools):
        return 0
    # `cut_to` has been fitted to the memory.
    limit = min(preset.reasoning_tokens, 2 * (prompt.cut_to or 0))
    return limit and max(limit, preset.max_new_tokens)


def to_finish(prompts: Collection[Prompt | None], answers: list[Answer]) -> set[int]:
    """Return the prompts whose reasoning is run to its end, given a model's first answers.

    If it thinks at all, those are the reasoning prompts, and the others that it was still thinking
    about at the limit.
    """
    states = {
        answer.prompt: thinking_state(answer.text, answer.stopped)
        for answer in answers
        if not answer.sampled
    }
    if set(states.values()) <= {"absent"}:
        return set()
    return {
        index
        for index, prompt in enumerate(prompts)
        if index in states and prompt and prompt.traffic
        if prompt.traffic.reasons or states[index] == "cut"
    }


def _sequences(
    prompts: list[Prompt], prompt_ids: list[list[int]], answers: list[Answer]
) -> list[Sequence]:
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


def batched(sequences: list[Sequence]) -> list[list[Sequence]]:
    """Group the sequences themselves into the same batches. With none, there is no batch."""
    return [[sequences[index] for index in batch] for batch in batches(sequences) if batch]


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
