"""The self-check counts as run if the captured states were scored against the engine's logprobs."""

from quantcheck._checks.case import Case
from quantcheck._checks.logits.records import LogitsRecord


def was_measured(case: Case) -> bool:
    return bool(case.of(LogitsRecord).scores)
