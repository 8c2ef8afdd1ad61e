"""What teacher-forced scoring measured."""

from quantcheck._schema.measurements import Record, TokenScores

# The recording's file of the reference's hidden states on the traffic prompts, by prompt.
TRAFFIC_FILE = "check-logits"


class LogitsRecord(Record):
    scores: list[TokenScores] = []
    # Those of the traffic prompts, which are in no pooled figure.
    traffic_scores: list[TokenScores] = []
    # The text of each token id among the scores' top choices.
    spellings: dict[int, str] = {}
    # Mean KL on the replayed sequences with exact int8 sums, and in vLLM's own kernel.
    int8_kernel_kl: tuple[float, float] | None = None
