"""How many drafted tokens a model accepts."""

from quantcheck._checks.session import Session
from quantcheck._engines.interface import Request
from quantcheck._options.flags import EngineFlags
from quantcheck._options.presets import Preset
from quantcheck._schema.measurements import Measurements, Speculation


def measure_speculation(
    session: Session, prompt_ids: list[list[int]], flags: EngineFlags, preset: Preset
) -> Measurements:
    """Each step gives one token of the model's own, and the drafts that it accepted."""
    requests = [Request(ids, preset.max_new_tokens) for ids in prompt_ids]
    (completions,) = map(session.run, session.through("speculating", [requests]))
    found = Speculation(
        flags=EngineFlags(extra=flags.speculation).shown(),
        draft_tokens=session.info.draft_tokens,
        accepted=[len(it.token_ids) - it.steps for it in completions],
        # The first step is the prefill.
        steps=[it.steps - 1 for it in completions],
    )
    return Measurements(engine=session.info, speculation=found)
