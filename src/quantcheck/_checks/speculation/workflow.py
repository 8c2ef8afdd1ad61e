"""Run each model again with speculation on, since hooks need every position to be run once."""

from typing import Any

from quantcheck._checks.evidence import Evidence
from quantcheck._checks.speculation.records import SpeculationRecord, SpeculativeRun
from quantcheck._checks.steps import FollowUp, OwnRun, ReferenceEngine
from quantcheck._options.flags import EngineFlags
from quantcheck._options.presets import Preset
from quantcheck._prompts.sources import load_prompts
from quantcheck._schema.engines import Capabilities
from quantcheck._schema.measurements import Measurements


def before_recording(reference: ReferenceEngine) -> dict[str, Any]:
    if not _speculates(reference.flags, reference.capabilities):
        return {}
    measured = reference.run(_on_builtin_chats("reference", reference.preset))
    return {"speculation": measured.of(SpeculationRecord).speculation}


def follow_up(evidence: Evidence, run: FollowUp) -> Evidence:
    has_run = isinstance(evidence.measured, Measurements)
    if not (has_run and _speculates(evidence.flags, evidence.capabilities)):
        return evidence
    measured = run.run_quantized(_on_builtin_chats("speculating", run.preset))
    return evidence.having(SpeculativeRun(quantized=measured))


def _speculates(flags: EngineFlags, capabilities: Capabilities) -> bool:
    return bool(flags.speculation) and "speculative" in capabilities.modes


def _on_builtin_chats(title: str, preset: Preset) -> OwnRun:
    """The built-in chats are enough for a paired test between two models."""
    chats = [prompt for prompt in load_prompts(None, preset) if prompt.messages]
    return OwnRun("speculation", "speculative", title, chats)
