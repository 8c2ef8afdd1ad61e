"""A server's own answers, scored by the reference and by the server's prompt logprobs."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal

from quantcheck._checks.serving.measure.own_tokens import OwnAnswer
from quantcheck._checks.serving.measure.recorded import Rows
from quantcheck._checks.serving.measure.scoring import (
    Position,
    candidate_logprobs,
    estimate_at,
    positions,
)
from quantcheck._checks.serving.measure.vocabulary import Vocabulary
from quantcheck._checks.serving.metrics import kl_between
from quantcheck._engines.openai.logprobs import Step
from quantcheck._schema.served import ScoredAnswer, ScoredToken


@dataclass(frozen=True, slots=True)
class AnswerScorer:
    vocabulary: Vocabulary
    stop_ids: list[int]
    # If false, the server samples, and its tokens trail the likeliest by as much as samples do.
    is_greedy: bool

    def by_reference(
        self, answer: OwnAnswer, count: int, rows: Iterator[Rows], prompt_steps: list[Step]
    ) -> ScoredAnswer:
        """Score an answer's first `count` tokens against the next `rows` of reference logprobs."""
        tokens = []
        for index, position in enumerate(positions(answer.sequence, count, rows)):
            row = position.logprobs
            chosen = [token_id for token_id in self._chosen(answer, index) if token_id < len(row)]
            expected = float(row.max()) if self.is_greedy else -position.entropy
            tokens.append(
                ScoredToken(
                    kl=self._kl(answer.steps[index : index + 1], position),
                    regret=expected - float(row[chosen].max(initial=row.min())),
                    prompt_kl=self._kl(prompt_steps[index : index + 1], position),
                )
            )
        return _scored(answer, "reference", tokens)

    def by_server(self, answer: OwnAnswer, prompt_steps: list[Step]) -> ScoredAnswer:
        """Score an answer against the server's prompt logprobs for the same tokens."""
        tokens, sequence = [], answer.sequence
        for index, step in enumerate(prompt_steps):
            before = sequence.token_ids[: sequence.first_scored + index][-4:]
            listed = candidate_logprobs(step, before, self.vocabulary)
            chosen, least = set(self._chosen(answer, index)), min(step.top.values())
            own = max(
                (logprob for ids, logprob in listed if not chosen.isdisjoint(ids)), default=least
            )
            expected = max(step.top.values()) if self.is_greedy else _mean_logprob(step)
            kl = None
            if index < len(answer.steps):
                kl = self._kl_between(step, answer.steps[index], before)
            tokens.append(ScoredToken(kl=kl, regret=expected - own))
        return _scored(answer, "server", tokens)

    def _chosen(self, answer: OwnAnswer, index: int) -> list[int]:
        """Return the token at this position, or every stop token where the answer stops."""
        token_ids = answer.token_ids
        is_stop = answer.has_stop and index == len(token_ids) - 1
        return [token_ids[index], *self.stop_ids] if is_stop else [token_ids[index]]

    def _kl(self, steps: list[Step], position: Position) -> float | None:
        return estimate_at(steps[0], position, self.vocabulary)[0].kl if steps else None

    def _kl_between(self, prompt: Step, generated: Step, before: list[int]) -> float | None:
        """Return KL over the tokens whose text maps to one id on each side."""
        sides = [candidate_logprobs(step, before, self.vocabulary) for step in (prompt, generated)]
        alike = [ids for side in sides for ids, _ in side]
        alike += [
            self.vocabulary.candidates(step.spelling, before)
            for step in (prompt, generated)
            if step.spelling is not None
        ]
        doubtful = {token_id for ids in alike if len(ids) > 1 for token_id in ids}
        ours, theirs = (
            {ids[0]: value for ids, value in side if len(ids) == 1 and ids[0] not in doubtful}
            for side in sides
        )
        if not (ours and theirs):
            return None
        if prompt.is_from_logits != generated.is_from_logits and (shared := ours.keys() & theirs):
            # Logits don't say how much the listed tokens hold together, so the other side says it.
            logits, exact = (ours, theirs) if prompt.is_from_logits else (theirs, ours)
            masses = [
                sum(math.exp(side[token_id]) for token_id in shared) + 1e-30
                for side in (exact, logits)
            ]
            shift = min(math.log(masses[0] / masses[1]), -math.log(_mass(logits) + 1e-30))
            logits.update({token_id: value + shift for token_id, value in logits.items()})
        return kl_between(ours, theirs)


def _scored(
    answer: OwnAnswer, scorer: Literal["reference", "server"], tokens: list[ScoredToken]
) -> ScoredAnswer:
    stop = tokens.pop() if answer.has_stop and len(tokens) == len(answer.token_ids) else None
    return ScoredAnswer(prompt=answer.sequence.prompt, scorer=scorer, tokens=tokens, stop=stop)


def _mass(logprobs: dict[int, float]) -> float:
    return sum(map(math.exp, logprobs.values()))


def _mean_logprob(step: Step) -> float:
    """Return a sample's expected logprob, with unlisted tokens as likely as the last listed."""
    values = step.top.values()
    rest = max(0.0, 1 - sum(map(math.exp, values)))
    return sum(math.exp(value) * value for value in values) + rest * min(values)
