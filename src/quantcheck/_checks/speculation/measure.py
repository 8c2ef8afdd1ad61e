"""The speculative run's one pass: count the draft tokens that the model accepts."""

from quantcheck._checks.session import Session
from quantcheck._checks.speculation.records import SpeculationRecord
from quantcheck._engines.interface import Request
from quantcheck._options.flags import EngineFlags
from quantcheck._schema.measurements import Speculation


def run_alone(session: Session) -> None:
    """Generate greedily. Each step gives one token of the model's own, and the accepted drafts."""
    inputs = session.inputs
    requests = [Request(ids, inputs.preset.max_new_tokens) for ids in inputs.prompt_ids]
    (completions,) = map(session.run, session.track("speculating", [requests]))
    session.of(SpeculationRecord).speculation = Speculation(
        flags=EngineFlags(extra=session.flags.speculation).shown(),
        draft_tokens=session.info.draft_tokens,
        accepted=[len(completion.token_ids) - completion.steps for completion in completions],
        # The first step is the prefill.
        steps=[completion.steps - 1 for completion in completions],
    )
