"""A server's answer as the reference's token ids."""

from dataclasses import dataclass
from itertools import takewhile

from quantcheck._checks.generation.metrics import visible
from quantcheck._checks.serving.measure.vocabulary import REPLACEMENT, Vocabulary
from quantcheck._engines.openai.logprobs import Step
from quantcheck._engines.openai.replies import Reply
from quantcheck._prompts.markers import CALL, END_THINK, unmarked
from quantcheck._recording.manifest import Sequence

# The token limit may cut a character in two, which leaves this many of its bytes unknown.
_CUT_CHARACTER = 3


@dataclass(frozen=True, slots=True)
class OwnAnswer:
    """A greedy answer of the server's, after the prompt that its model was given."""

    sequence: Sequence
    # For its first tokens, as far as the server gave top logprobs.
    steps: list[Step]
    # It ended before the limit. Its last token is then a stop token, which may have been added.
    has_stop: bool
    # If false, only its first tokens could be identified.
    is_whole: bool

    @property
    def token_ids(self) -> list[int]:
        return self.sequence.token_ids[self.sequence.first_scored :]


def own_answer(
    reply: Reply, prompt_ids: list[int], limit: int, stop_ids: list[int], vocabulary: Vocabulary
) -> OwnAnswer:
    """Convert a reply to the reference's token ids.

    The text is what a user gets, so token ids that don't decode to it are not believed.
    """
    answer = reply.answer
    generated = list(takewhile(vocabulary.has, answer.token_ids))
    generated = generated or _identified(
        reply.steps, unmarked(answer.text), answer.stopped, vocabulary
    )
    decoded = _letters(vocabulary.decode(generated, skip_special_tokens=True))
    token_ids, is_whole = generated, True
    is_early = answer.stopped and max(len(generated), len(answer.token_ids)) < limit
    if reply.is_parsed:
        token_ids, is_whole = _parsed_token_ids(reply, generated, decoded)
    # A parser may have taken a header off its start, but nothing off its end.
    elif not decoded.endswith(_letters(answer.text)):
        intact, _, rest = answer.text.partition(REPLACEMENT)
        token_ids = vocabulary.encode(intact, add_special_tokens=False)
        # Nothing says which bytes were broken, but the limit may cut the last character in two.
        is_whole = not rest.strip(REPLACEMENT)
        # Encoded again, an answer that reached the limit may come out a little shorter.
        is_early = 2 * len(token_ids) < limit or (is_early and bool(answer.token_ids))
    steps = []
    for step, token_id, generated_id in zip(reply.steps, token_ids, generated, strict=False):
        if token_id != generated_id or not (step.listed and step.top):
            break
        steps.append(step.identified(token_id))
    has_stop = bool(is_early and is_whole and stop_ids)
    if has_stop and not (token_ids and _is_stop(token_ids[-1], stop_ids, vocabulary)):
        token_ids = [*token_ids, stop_ids[0]]
    sequence = Sequence(
        prompt=answer.prompt,
        token_ids=prompt_ids + token_ids[:limit],
        first_scored=len(prompt_ids),
        is_answer=True,
    )
    return OwnAnswer(sequence, steps[:limit], has_stop and len(token_ids) <= limit, is_whole)


def _parsed_token_ids(reply: Reply, generated: list[int], decoded: str) -> tuple[list[int], bool]:
    """Return the ids of an answer that a server's parser rewrote, and whether that is all."""
    answer, count = reply.answer, len(reply.answer.token_ids)
    if max(len(generated), len(reply.steps)) + 1 < count:
        # Its reasoning is hidden, and no token can be scored without that.
        return [], False
    if not answer.stopped:
        return generated, len(generated) + _CUT_CHARACTER >= count > 0
    # A tool call is written anew. What follows the reasoning is not.
    ending = "" if CALL in answer.text else answer.text.rpartition(END_THINK)[2]
    return generated, len(generated) + 1 >= count > 0 and decoded.endswith(_letters(ending))


def _letters(text: str) -> str:
    """What a server's parsers and its decoding leave of a text."""
    return visible(unmarked(text)).replace(REPLACEMENT, "")


def _is_stop(token_id: int, stop_ids: list[int], vocabulary: Vocabulary) -> bool:
    """Whether a token ends an answer. A server may be told to stop on any special token."""
    return token_id in stop_ids or not vocabulary.decode([token_id], skip_special_tokens=True)


def _identified(steps: list[Step], text: str, stopped: bool, vocabulary: Vocabulary) -> list[int]:
    """The ids of the steps' own tokens, as far as they can be told.

    Of several tokens that are spelled alike, it is the one whose bytes go on with the text.
    """
    data, intact = text.replace(REPLACEMENT, "").encode(), text.partition(REPLACEMENT)[0].encode()
    # By the number of the text's bytes that they account for.
    paths: dict[int, list[int]] = {0: []}
    # Where bytes are lost, a text can be split in several ways. The usual one is likeliest.
    canonical = vocabulary.encode(intact.decode(), add_special_tokens=False)
    if len(canonical) <= len(steps) and all(
        token_id in vocabulary.candidates(steps[index].token, canonical[:index])
        for index, token_id in enumerate(canonical)
    ):
        paths, steps = {len(intact): canonical}, steps[len(canonical) :]
    for step in steps:
        longer: dict[int, list[int]] = {}
        for offset, path in paths.items():
            candidates = list(filter(vocabulary.has, vocabulary.candidates(step.token, path)))
            fragments = list(filter(vocabulary.is_fragment, candidates))
            # If both the spelling and the text have lost a byte, nothing says what it was.
            known = intact if len(fragments) > 1 else data
            found = _continuations(candidates, known, offset, vocabulary)
            # A special token, a marker or a broken byte is not in the text.
            stops = [token_id for token_id in vocabulary.stop_ids if token_id in candidates]
            if not found and stops and stopped and step is steps[-1]:
                found = [(stops[0], offset)]
            if not found and 1 in (len(candidates), len(fragments)):
                found = [((fragments or candidates)[0], offset)]
            for token_id, end in found:
                longer.setdefault(end, [*path, token_id])
        if not longer:
            break
        paths = longer
    return paths[max(paths)]


def _continuations(
    candidates: list[int], data: bytes, offset: int, vocabulary: Vocabulary
) -> list[tuple[int, int]]:
    """Each candidate that the text can go on with, and the offset after it, longest first."""
    pieces = {token_id: vocabulary.bytes_of(token_id) for token_id in candidates}
    found = [
        (token_id, offset + len(raw))
        for token_id, raw in pieces.items()
        if data.startswith(raw, offset)
    ]
    # Servers trim the white space around an answer's parts.
    start = offset + len(data[offset:]) - len(data[offset:].lstrip())
    found = found or [
        (token_id, start + len(raw.strip()))
        for token_id, raw in pieces.items()
        if raw.strip() and data.startswith(raw.strip(), start)
    ]
    return sorted(found, key=lambda pair: -pair[1])
