"""What a command writes into the evidence about its own run: the models and the prompts."""

from dataclasses import replace
from typing import Any

from quantcheck._checkpoint.files import Checkpoint
from quantcheck._checks.evidence import Evidence
from quantcheck._options.flags import EngineFlags
from quantcheck._options.presets import Preset
from quantcheck._prompts.rows import Prompt
from quantcheck._schema.report import Model


def with_run(evidence: Evidence, **facts: Any) -> Evidence:
    """Return the evidence with these `run` fields set."""
    return replace(evidence, run=evidence.run.model_copy(update=facts))


def with_prompts(
    evidence: Evidence, source: str, prompts: list[Prompt], preset: Preset
) -> Evidence:
    asked = {"source": source, "count": len(prompts), "preset": preset.name}
    asked["max_new_tokens"] = preset.max_new_tokens
    return replace(with_run(evidence, prompts=asked), prompts=prompts)


def describe_model(
    checkpoint: Checkpoint, flags: EngineFlags, files: dict[str, str] | None = None
) -> Model:
    """Describe a checkpoint for the report. `files` has the hashes, if they were read."""
    return Model(
        source=checkpoint.source,
        revision=checkpoint.revision,
        files=files or {},
        weight_bytes=checkpoint.weight_bytes,
        flags=flags.shown(),
    )
