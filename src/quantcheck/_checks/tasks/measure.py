"""Run the tasks' requests in an engine that is already loaded."""

from collections import defaultdict
from functools import partial

from quantcheck._checks import planning
from quantcheck._checks.detokenizer import Detokenizer
from quantcheck._checks.logits.scoring import checked_prefill
from quantcheck._checks.session import Session
from quantcheck._checks.tasks import capture
from quantcheck._checks.tasks.records import TaskRepliesRecord
from quantcheck._engines.interface import Request
from quantcheck._errors import UnmeasurableError
from quantcheck._recording.manifest import Sequence
from quantcheck._schema.tasks import TaskReplies, TaskReply, TaskRequest


def record(session: Session) -> None:
    if session.inputs.task_requests:
        with session.attempt("tasks"):
            session.manifest.task_replies = _replies(session)


def compare(session: Session) -> None:
    if not session.inputs.task_requests:
        # What the reference made of tasks that were not asked for has no bearing.
        session.found.checks.pop("tasks", None)
    elif "tasks" not in session.skipped:
        with session.attempt("tasks"):
            session.of(TaskRepliesRecord).replies = _replies(session)


def _replies(session: Session) -> TaskReplies:
    requests = session.inputs.task_requests
    if (longest := max(one.length for one in requests)) > session.context:
        raise UnmeasurableError(
            f"an item needs {longest:,} tokens, and the context is {session.context:,}"
        )
    scored = _score(session, [request for request in requests if request.scored])
    return scored | _generate(session, [request for request in requests if not request.scored])


def _score(session: Session, requests: list[TaskRequest]) -> TaskReplies:
    """Score each continuation. Choices of one token share a prefill."""
    if not requests:
        return {}
    by_input = defaultdict(list)
    for request in requests:
        by_input[tuple(request.token_ids[:-1])].append(request)
    inputs = [
        Sequence(prompt=0, token_ids=ids, first_scored=1, is_answer=False) for ids in by_input
    ]
    replies = {}
    for indices in session.track("scoring tasks", planning.batches(inputs)):
        batch = [inputs[index] for index in indices]
        checked_prefill(session, batch, [])
        rows, targets, asked, end = list[int](), list[int](), list[TaskRequest](), 0
        for sequence in batch:
            end += len(sequence.token_ids)
            for request in by_input[tuple(sequence.token_ids)]:
                rows += range(end - request.scored, end)
                targets += request.token_ids[-request.scored :]
                asked.append(request)
        logprobs = session.call(capture.target_logprobs, rows=rows, targets=targets).double()
        for request, own in zip(asked, logprobs.split([one.scored for one in asked]), strict=True):
            replies[request.digest] = TaskReply(
                logprob=float(own[:, 0].sum()), is_greedy=bool((own[:, 0] >= own[:, 1]).all())
            )
    return replies


def _generate(session: Session, requests: list[TaskRequest]) -> TaskReplies:
    if not requests:
        return {}
    decode = Detokenizer(session.tokenizer).continuation

    def has_stop(stop: list[str], token_ids: list[int]) -> bool:
        # A token has at least one byte.
        text = decode(token_ids[-max(len(text.encode()) for text in stop) - 1 :])
        return any(one in text for one in stop)

    sent = [
        Request(
            request.token_ids,
            request.max_tokens,
            sampling=request.sampling,
            ends_after=partial(has_stop, request.stop) if request.stop else None,
        )
        for request in requests
    ]
    (completions,) = map(session.run, session.track("generating for tasks", [sent]))
    # The stop token is no part of the text.
    return {
        request.digest: TaskReply(text=decode(done.token_ids[: -1 if done.stopped else None]))
        for request, done in zip(requests, completions, strict=True)
    }
