"""Which positions of which sequences a server can be scored on, by what it offers."""

import itertools
import math
from collections.abc import Callable, Iterator
from pathlib import Path

from quantcheck._engines.server.client import NOT_FINITE, PLAIN, Server
from quantcheck._engines.server.http import RefusedError, ServerFailedError
from quantcheck._engines.server.logprobs import Step
from quantcheck._engines.server.offers import best_scoring
from quantcheck._engines.server.replies import Reply
from quantcheck._errors import UnmeasurableError
from quantcheck._measure.job import OnProgress
from quantcheck._measure.serving.recorded import Rows, hidden_states
from quantcheck._measure.serving.same_prompt import fits, match_prompts
from quantcheck._measure.serving.scoring import Observed, score
from quantcheck._measure.serving.vocabulary import Vocabulary
from quantcheck._recording.manifest import Manifest, Sequence
from quantcheck._recording.store import Recording
from quantcheck._schema.measurements import RAN, skipped

# Has a live reference read these sequences, and gives its hidden states by prompt.
Follow = Callable[[list[Sequence]], dict[int, Rows]]
# The logprobs of more would pass the limit on a reply.
_MOST_TOKENS = 16_000
_TEXT_ONLY = "the server gives no top logprobs, so KL, top-1 and perplexity were not measured"
_OTHER_PIXELS = (
    "no answer to a picture could be scored: the server gave no top logprobs for it, or made "
    "other tokens of it than the reference did"
)


def measure_scores(
    server: Server,
    recording: Recording,
    replies: dict[int, Reply],
    words: Vocabulary,
    follow: Follow | None,
    on_progress: OnProgress,
) -> None:
    manifest, checks = recording.manifest, server.seen.checks
    matched = match_prompts(server, manifest, replies, words)
    if (held := manifest.checks().get("logits", skipped("the recording has none"))) != RAN:
        checks["logits"] = held
        return
    method = best_scoring(server, manifest.sequences[0].token_ids[:4])
    hidden, observed = _recorded_states(recording.folder, manifest), []
    try:
        if method in ("prompt_logprobs", "echo"):
            observed = _forced(server, manifest, hidden, method, on_progress)
        elif method and follow:
            observed = _followed(replies, matched, words, follow)
    except UnmeasurableError as error:
        checks["logits"] = skipped(str(error))
        return
    done = {it.sequence.prompt for it in observed}
    for it in (*manifest.sequences, *manifest.picture_sequences):
        if it.is_answer and it.prompt in replies.keys() & hidden.keys() - done:
            observed += _while_shared(it, hidden[it.prompt], replies[it.prompt], words)
    if server.is_down:
        return
    if observed:
        on_progress("estimating KL", None)
        path = server.chat_path if method == "generated" else PLAIN
        server.note(scoring=method, top_tokens=server.top(path))
        score(observed, recording.folder, manifest, words, server.seen)
    is_scored = any(not manifest.prompts[it.sequence.prompt].pictures for it in observed)
    why = "no answer of the server's could be scored" if method else _TEXT_ONLY
    checks["logits"] = RAN if is_scored else skipped(why)
    if any(manifest.prompts[index].pictures for index in replies):
        is_seen = any(manifest.prompts[it.sequence.prompt].pictures for it in observed)
        checks["images"] = RAN if is_seen else skipped(_OTHER_PIXELS)


def _recorded_states(folder: Path, manifest: Manifest) -> dict[int, Rows]:
    batches = [[manifest.sequences[index] for index in batch] for batch in manifest.batches]
    pictured = [] if "images" in manifest.skipped else manifest.picture_sequences
    return hidden_states(folder, [*batches, *([it] for it in pictured)])


def _forced(
    server: Server,
    manifest: Manifest,
    hidden: dict[int, Rows],
    method: str,
    on_progress: OnProgress,
) -> list[Observed]:
    """The reference's own sequences, as far as the server's context goes."""
    most = min(_MOST_TOKENS, (server.context or _MOST_TOKENS) - 1)
    sequences = [it for it in manifest.sequences if it.first_scored < min(most, len(it.token_ids))]

    async def ask(sequence: Sequence) -> Observed:
        ids = sequence.token_ids[:most]
        try:
            steps = await server.score(ids, method)
        except (RefusedError, ServerFailedError) as error:
            if not NOT_FINITE.search(str(error).removeprefix(server.url)):
                raise
            steps = [Step(it, {it: math.nan}) for it in ids]
        scored = steps[sequence.first_scored :] if len(steps) == len(ids) else []
        return Observed(sequence, hidden[sequence.prompt], scored, is_its_own=False)

    stage = f"scoring, in {len(sequences)} requests"
    observed = server.each(ask, sequences, lambda done: on_progress(stage, done)).values()
    if not all(it.steps and all(step.top for step in it.steps) for it in observed):
        raise UnmeasurableError("the server left positions out of a prompt's logprobs")
    return list(observed)


def _followed(
    replies: dict[int, Reply], matched: dict[int, list[int]], words: Vocabulary, follow: Follow
) -> list[Observed]:
    """The server's own answers, up to the first token that can't be told."""
    sequences, steps = [], {}
    for index, prompt_ids in matched.items():
        known = itertools.takewhile(
            lambda it: len(it.top) > 1 and words.id_of(it.token) is not None, replies[index].steps
        )
        if said := list(known):
            ids, steps[index] = prompt_ids + [words.id_of(it.token) or 0 for it in said], said
            start = len(prompt_ids)
            sequences += [Sequence(prompt=index, token_ids=ids, first_scored=start, is_answer=True)]
    hidden = follow(sequences) if sequences else {}
    return [Observed(it, hidden[it.prompt], steps[it.prompt], is_its_own=True) for it in sequences]


def _while_shared(
    sequence: Sequence, hidden: Rows, reply: Reply, words: Vocabulary
) -> Iterator[Observed]:
    """Up to the first token at which the server's answer leaves the reference's, and with it."""
    steps: list[Step] = []
    if fits(reply, sequence.token_ids[: sequence.first_scored]):
        said = sequence.token_ids[sequence.first_scored :]
        for step, token in zip(reply.steps, said, strict=False):
            steps += [step] * (len(step.top) > 1)
            if len(step.top) < 2 or words.id_of(step.token) != token:
                break
    if steps:
        yield Observed(sequence, hidden, steps, is_its_own=True)
