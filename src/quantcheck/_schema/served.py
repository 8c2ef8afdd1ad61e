"""What came of the requests to a server."""

from typing import Literal

from pydantic import Field, SecretStr

from quantcheck._schema.measurements import Answer, Checks, Record, Records, TokenScores
from quantcheck._schema.report import ServerSummary


class Contrast(Record):
    """One request under a condition, such as a warm cache, and its control without."""

    plain: Answer
    tested: Answer
    # At each position up to the first where they diverge. Empty if the server gives only text.
    kl: list[float] = []
    # The length of the tested request's prompt, if the server gives it.
    prompt_tokens: int | None = None


class ScoredToken(Record):
    """One token of a server's own answer, against the distribution of a scorer."""

    # From the scorer's distribution to the one that the server generated from, if it gave that.
    kl: float | None
    # By how many nats the token trails the scorer's likeliest, less what sampling would cost.
    regret: float
    # From the reference to the server's prompt logprobs at this position, if both are known.
    prompt_kl: float | None = None


class ScoredAnswer(Record):
    """A server's greedy answer, read by the reference or by the server's own prompt logprobs."""

    prompt: int
    scorer: Literal["reference", "server"]
    tokens: list[ScoredToken]
    # Where it ended before the limit, if the scorer read that far: for the likeliest stop token.
    stop: ScoredToken | None = None


class Tools(Record):
    """What a server does with the built-in prompts' tools."""

    # Its error, if it takes no tools or no tool results.
    refusal: str | None = None
    # The prompt is as long without them, or with longer ones.
    drops_tools: bool = False
    drops_results: bool = False
    # The traffic prompts with tools or template arguments that it renders unlike the reference.
    reencoded: list[int] = []


class Served(Records):
    """All that a server's replies showed."""

    server: ServerSummary = ServerSummary()
    # Answers are judged as they came, and the key is masked in what the judge says of them.
    api_key: SecretStr = Field(SecretStr(""), exclude=True)
    # The server has no chat route, so it continued each chat as a text.
    is_base_model: bool = False
    asked: int = 0
    answers: list[Answer] = []
    # For each answer that the server withheld, as a content filter does: its finish reason.
    withheld: list[str] = []
    # For each request that the server took, and failed on twice.
    errors: list[str] = []
    # Why the rest got no answer.
    silence: str | None = None
    # These requests were answered only when sent again without asking for logprobs.
    refused_logprobs: list[str] = []
    # These failed, and then worked.
    passing_errors: list[str] = []
    tools: Tools = Tools()
    # Why some of the traffic prompts were refused.
    refused_traffic: list[str] = []
    # Its answers to prompts with a JSON schema were asked for with `response_format`.
    took_schemas: bool = False
    # The most tokens that it takes, if it says.
    context: int | None = None
    # If a long prompt goes wrong: the longest that did not, and the shortest that did.
    long_prompt_onset: tuple[int, int] | None = None
    # By the name of the check.
    contrasts: dict[str, list[Contrast]] = {}
    # Against a reference, as in Measurements.
    reencoded_prompts: list[int] = []
    scores: list[TokenScores] = []
    traffic_scores: list[TokenScores] = []
    spellings: dict[int, str] = {}
    scored_answers: list[ScoredAnswer] = []
    # What the mean of the scores' estimated KL can't be below.
    kl_lower_bound: float | None = None
    checks: Checks = {}
