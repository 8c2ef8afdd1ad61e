"""What lm-eval's tasks ask of a model, its replies, and their scores."""

import hashlib
from functools import cached_property

from quantcheck._schema.measurements import Record


class Sampling(Record):
    temperature: float
    top_p: float = 1.0
    # 0 keeps every token.
    top_k: int = 0
    seed: int = 0


class TaskRequest(Record):
    """A continuation to score, or a context to generate from."""

    token_ids: list[int]
    # How many of the last tokens are scored. None of them are if it generates.
    scored: int = 0
    max_tokens: int = 0
    stop: list[str] = []
    # None is greedy.
    sampling: Sampling | None = None

    @property
    def length(self) -> int:
        """The context that it needs. An engine writes one token even for a prefill."""
        return len(self.token_ids) + max(self.max_tokens, 1)

    @cached_property
    def digest(self) -> str:
        """What a recording keeps its reply under."""
        return hashlib.sha256(self.model_dump_json(exclude_defaults=True).encode()).hexdigest()[:24]


class TaskReply(Record):
    logprob: float = 0.0
    # Each scored token was the model's likeliest.
    is_greedy: bool = False
    text: str = ""


# By each request's digest.
TaskReplies = dict[str, TaskReply]
