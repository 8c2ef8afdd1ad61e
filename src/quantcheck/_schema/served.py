"""What came of the requests to a server."""

from quantcheck._schema.measurements import Answer, Checks, Record, TokenScores
from quantcheck._schema.report import ServerSummary


class Contrast(Record):
    """One request under a condition, such as a warm cache, and its like without."""

    plain: Answer
    tested: Answer
    # At each position up to the first where the two part. Empty if the server gives only text.
    kl: list[float] = []


class Served(Record):
    server: ServerSummary = ServerSummary()
    asked: int = 0
    answers: list[Answer] = []
    # For each request that the server took and failed on.
    errors: list[str] = []
    # Why the rest got no answer.
    silence: str | None = None
    # These requests were answered only when sent again without asking for logprobs.
    refused_logprobs: list[str] = []
    passing_errors: list[str] = []
    # By the name of the check.
    contrasts: dict[str, list[Contrast]] = {}
    # Against a reference, as in Measurements.
    reencoded_prompts: list[int] = []
    scores: list[TokenScores] = []
    spellings: dict[int, str] = {}
    # What the mean of the scores' estimated KL can't be below.
    kl_lower_bound: float | None = None
    checks: Checks = {}
