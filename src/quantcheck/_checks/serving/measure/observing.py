"""Score a server on whichever positions its logprobs allow."""

from collections.abc import Callable
from pathlib import Path

import numpy as np

from quantcheck._checks import planning
from quantcheck._checks.serving.measure.own_scores import AnswerScorer
from quantcheck._checks.serving.measure.own_tokens import OwnAnswer, own_answer
from quantcheck._checks.serving.measure.recorded import (
    Rows,
    hidden_states,
    logprobs,
    traffic_states,
)
from quantcheck._checks.serving.measure.scoring import Observed, score
from quantcheck._checks.serving.measure.vocabulary import Vocabulary
from quantcheck._engines.openai.client import COMPLETIONS, Server
from quantcheck._engines.openai.features import best_scoring
from quantcheck._engines.openai.http import RefusedError
from quantcheck._engines.openai.logprobs import Step
from quantcheck._engines.openai.replies import Reply
from quantcheck._errors import NoReferenceError, UnmeasurableError
from quantcheck._progress import OnProgress
from quantcheck._recording.manifest import Manifest, Sequence
from quantcheck._recording.store import Recording
from quantcheck._schema.measurements import RAN, CheckResult, Checks, not_applicable, skipped

# Teacher-forces a live reference on these sequences, and returns its hidden states by prompt.
Follow = Callable[[list[Sequence]], dict[int, Rows]]
# The logprobs of more would pass the limit on a reply.
_MOST_TOKENS = 16_000
_TEXT_ONLY = "the server gives no top logprobs, so KL, top-1 and perplexity were not measured"
_OTHER_PIXELS = (
    "no answer to an image could be scored: the server gave no top logprobs for it, or made "
    "other tokens of it than the reference did"
)
_NEEDS_THE_WEIGHTS = (
    "they leave the recorded answers, and the server gives no prompt logprobs for them. Give the "
    "reference itself in place of its recording"
)


def measure_scores(
    server: Server,
    recording: Recording,
    replies: dict[int, Reply],
    prompt_ids: dict[int, list[int]],
    vocabulary: Vocabulary,
    follow: Follow | None,
    on_progress: OnProgress,
) -> None:
    """Score the server on the reference's text, and then its own answers.

    `prompt_ids` are what its model was given, for each of its greedy `replies` where that is known.
    """
    manifest, seen = recording.manifest, server.seen
    if (held := manifest.checks().get("logits", skipped("the recording has none"))) != RAN:
        seen.checks["logits"] = seen.checks["answers"] = held
        return
    method = best_scoring(server, manifest.sequences[0].token_ids[:4])
    recorded = _recorded_states(recording.folder, manifest)
    ends = [answer.token_ids[-1] for answer in manifest.answers if answer.stopped]
    stop_ids = list(dict.fromkeys([*ends, *vocabulary.stop_ids]))
    answers = {
        index: own_answer(replies[index], ids, manifest.preset.max_new_tokens, stop_ids, vocabulary)
        for index, ids in prompt_ids.items()
    }
    text_answers = {
        index: answer for index, answer in answers.items() if not manifest.prompts[index].images
    }
    forced, rescored, unscored = {}, {}, _NEEDS_THE_WEIGHTS
    traffic: list[Observed] = []
    if method in ("prompt_logprobs", "echo"):
        forced = _prompt_steps(server, manifest.sequences, method, "scoring", on_progress)
        traffic = _observed_traffic(server, recording, method, on_progress)
        own = [answer.sequence for answer in text_answers.values()]
        rescored = _prompt_steps(server, own, method, "scoring its own answers", on_progress)
    if server.is_down:
        return
    hidden = _shared_states(answers, manifest, recorded)
    diverged = [
        answer.sequence
        for index, answer in text_answers.items()
        if len(hidden[index]) < len(answer.token_ids)
    ]
    if follow and diverged:
        try:
            hidden |= follow(diverged)
        except (NoReferenceError, UnmeasurableError) as error:
            # The server may hold the GPUs. Its own prompt logprobs may still cover its answers.
            unscored = str(error)

    on_progress("estimating KL", None)
    observed = [
        Observed(sequence, recorded[sequence.prompt], steps, is_generated=False)
        for sequence in manifest.sequences
        if (steps := forced.get(sequence.prompt))
    ]
    observed += [
        Observed(answer.sequence, hidden[index], steps, is_generated=True)
        for index, answer in answers.items()
        if method and not forced.get(index) and (steps := answer.steps[: len(hidden[index])])
    ]
    if observed:
        path = server.chat_path if method == "generated" else COMPLETIONS
        server.note(scoring=method, top_tokens=server.top(path))
        score([*observed, *traffic], recording.folder, manifest, vocabulary, seen)
    scorer = AnswerScorer(vocabulary, stop_ids, server.is_greedy)
    _score_answers(server, recording, scorer, text_answers, hidden, rescored)

    seen.checks |= _score_checks(manifest, replies, observed, method)
    if not all(forced.values()):
        seen.checks["logits"] = skipped("the server left positions out of a prompt's logprobs")
    read = {index: max(len(hidden[index]), len(rescored.get(index, ()))) for index in text_answers}
    asked = [index for index in replies if not manifest.prompts[index].images]
    if asked or not seen.withheld:
        seen.checks["answers"] = _answers_check(asked, text_answers, read, unscored)


def _observed_traffic(
    server: Server, recording: Recording, method: str, on_progress: OnProgress
) -> list[Observed]:
    """Return the server's prompt logprobs on the reference's answers to the traffic prompts."""
    manifest, states = recording.manifest, traffic_states(recording.folder)
    sequences = planning.traffic_sequences(manifest.prompts, manifest.prompt_ids, manifest.answers)
    sequences = [sequence for sequence in sequences if sequence.prompt in states]
    if not sequences:
        return []
    forced = _prompt_steps(server, sequences, method, "scoring traffic", on_progress)
    return [
        Observed(sequence, states[sequence.prompt], steps, is_generated=False)
        for sequence in sequences
        if (steps := forced.get(sequence.prompt))
    ]


def _recorded_states(folder: Path, manifest: Manifest) -> dict[int, Rows]:
    batches = [[manifest.sequences[index] for index in batch] for batch in manifest.batches]
    with_images = [] if "images" in manifest.skipped else manifest.picture_sequences
    return hidden_states(folder, [*batches, *([sequence] for sequence in with_images)])


def _prompt_steps(
    server: Server, sequences: list[Sequence], method: str, stage: str, on_progress: OnProgress
) -> dict[int, list[Step]]:
    """Return the server's prompt logprobs for the scored tokens, as far as its context goes.

    A sequence that it refused, or gave only a part of, has none.
    """
    most = min(_MOST_TOKENS, (server.context or _MOST_TOKENS) - 1)
    asked = [
        sequence
        for sequence in sequences
        if sequence.first_scored < min(most, len(sequence.token_ids))
    ]

    async def ask(sequence: Sequence) -> tuple[int, list[Step]]:
        try:
            steps = await server.score(sequence.token_ids[:most], method)
        except RefusedError:
            steps = []
        return sequence.prompt, steps[sequence.first_scored :]

    stage = f"{stage}, in {len(asked)} requests"
    return dict(server.each(ask, asked, lambda done: on_progress(stage, done)).values())


def _shared_states(
    answers: dict[int, OwnAnswer], manifest: Manifest, recorded: dict[int, Rows]
) -> dict[int, Rows]:
    """Return the recorded hidden states for each answer, up to where it leaves the reference's."""
    found = dict.fromkeys(answers, np.empty((0, 0), np.float32))
    for theirs in (*manifest.sequences, *manifest.picture_sequences):
        if theirs.prompt in answers and theirs.prompt in recorded:
            ours = answers[theirs.prompt].sequence
            length = min(len(ours.token_ids), len(theirs.token_ids))
            differing = (
                index for index in range(length) if ours.token_ids[index] != theirs.token_ids[index]
            )
            # A state predicts the token after it, so it holds for the first that differs too.
            end = min(next(differing, length) + 1, length)
            if theirs.first_scored <= ours.first_scored < end:
                rows = slice(ours.first_scored - theirs.first_scored, end - theirs.first_scored)
                found[theirs.prompt] = recorded[theirs.prompt][rows]
    return found


def _score_answers(
    server: Server,
    recording: Recording,
    scorer: AnswerScorer,
    answers: dict[int, OwnAnswer],
    hidden: dict[int, Rows],
    rescored: dict[int, list[Step]],
) -> None:
    scored = server.seen.scored_answers
    scored += [
        scorer.by_server(answers[index], steps) for index, steps in rescored.items() if steps
    ]
    if read := [index for index in answers if len(hidden[index])]:
        states = np.concatenate([hidden[index] for index in read])
        rows = logprobs(recording.folder, states, recording.manifest.head_finish)
        scored += [
            scorer.by_reference(answers[index], len(hidden[index]), rows, rescored.get(index, []))
            for index in read
        ]


def _score_checks(
    manifest: Manifest, replies: dict[int, Reply], observed: list[Observed], method: str | None
) -> Checks:
    """The checks `logits` and `images`, each of which ran if a prompt of its kind was scored."""
    scored = [manifest.prompts[observation.sequence.prompt] for observation in observed]
    why = "no answer of the server's could be scored" if method else _TEXT_ONLY
    checks = {"logits": RAN if any(not prompt.images for prompt in scored) else skipped(why)}
    if any(manifest.prompts[index].images for index in replies):
        is_seen = any(prompt.images for prompt in scored)
        checks["images"] = RAN if is_seen else skipped(_OTHER_PIXELS)
    return checks


def _answers_check(
    asked: list[int], answers: dict[int, OwnAnswer], read: dict[int, int], unscored: str
) -> CheckResult:
    """Return the status of `answers`, which ran only if every greedy answer was scored in full.

    `read` is how many tokens of each were scored.
    """
    if not asked:
        return not_applicable("no prompt is answered")
    if missed := [index for index in asked if index not in answers]:
        why = "the tokens of their prompts are not known"
    elif missed := [index for index in asked if not answers[index].is_whole]:
        why = "the server's parsers changed their text, and it does not give all of their tokens"
    else:
        missed = [index for index in asked if read[index] < len(answers[index].token_ids)]
        why = unscored
    count = f"{len(missed)} of the server's {len(asked)} answers"
    return skipped(f"{count} were not scored to their end: {why}") if missed else RAN
