"""A run's options: what the caller gave, on top of the policy file."""

import os
import shlex
import time
from dataclasses import dataclass, field, replace
from datetime import UTC, datetime
from importlib.metadata import version
from typing import Any, Generic, TypeVar

from quantcheck._checkpoint.files import Checkpoint
from quantcheck._diagnosis.evidence import Evidence
from quantcheck._diagnosis.judge import judge
from quantcheck._options.declared import (
    Flags,
    Linting,
    OnEngines,
    OnReference,
    Workload,
    outputs_of,
)
from quantcheck._options.flags import EngineFlags
from quantcheck._options.gate import Gate, gate_of
from quantcheck._options.option import spelled, stated
from quantcheck._options.pasted import words_of
from quantcheck._options.presets import Preset, preset_named
from quantcheck._outputs import require_safe_outputs
from quantcheck._policy import Policy, load_policy, require_users_own
from quantcheck._prompts.rows import Prompt
from quantcheck._prompts.sources import load_prompts
from quantcheck._report import Report, inputs_of, saved
from quantcheck._schema.report import Model, Run

_Options = TypeVar("_Options", bound=OnEngines)
_PASTED = ("engine_args", "ref_args")


@dataclass(frozen=True)
class Settings(Generic[_Options]):
    # The command's options, with the policy's values where the caller gave none.
    chosen: _Options
    gate: Gate
    flags: EngineFlags
    ref_flags: EngineFlags
    started: float = field(default_factory=time.monotonic)

    def opening(self, words: list[str], source: str, engine: str) -> Evidence:
        """`words` is the command and its arguments, less the options that a policy can set."""
        run = Run(
            quantcheck=version("quantcheck"),
            created="",
            quantized=Model(source=source),
            engine=engine,
            command=["quantcheck", *words, *self._words()],
        )
        return Evidence(words[0], run, self.flags)

    def report(self, evidence: Evidence) -> Report:
        """Judge, and save."""
        created = datetime.now(UTC).isoformat(timespec="seconds")
        evidence = noting(
            evidence, created=created, seconds=round(time.monotonic() - self.started, 1)
        )
        return saved(judge(evidence, self.gate), self.chosen)

    def _words(self) -> list[str]:
        """As a command line that needs no policy file. The judge adds the gate's."""
        values = stated(self.chosen, Workload) | stated(self.chosen, Linting)
        if not isinstance(values.get("prompts", ""), str | os.PathLike):
            values["prompts"] = "YOUR-PROMPTS.jsonl"
        words = spelled(values)
        if isinstance(self.chosen, OnReference) and self.ref_flags != self.flags.for_reference():
            words.append(f"--ref-args={shlex.join(self.ref_flags.shown())}")
        shown, named = self.flags.shown(), len(self.flags.argv()) - len(self.flags.extra)
        return [*words, *shown[:named], *(["--", *shown[named:]] if self.flags.extra else [])]


def settle(given: _Options, models: list[str], *, has_engine: bool = True) -> Settings[_Options]:
    policy = load_policy(given.config)
    if given.config is None and policy.path is not None:
        require_users_own(policy.path, models, "--config")
    values = policy.under(given)
    chosen = replace(given, **values)
    below = policy if has_engine else Policy()
    flags = below.flags().changed(stated(given, Flags)).followed_by(given.engine_args)
    ref_flags = flags.for_reference().followed_by(below.values.get("ref_args", ()))
    ref_flags = ref_flags.followed_by(values.get("ref_args", ()))
    inputs = [*inputs_of(chosen, policy), *(("the model", it) for it in models)]
    for pasted in (*map(below.values.get, _PASTED), *map(values.get, _PASTED)):
        inputs += [
            ("an engine flag's file", it.rpartition("=")[2]) for it in words_of(pasted or ())
        ]
    require_safe_outputs(outputs_of(chosen), inputs)
    return Settings(chosen, gate_of(values), flags, ref_flags)


def noting(evidence: Evidence, **facts: Any) -> Evidence:
    """With more known of the run."""
    return replace(evidence, run=evidence.run.model_copy(update=facts))


def preset_of(chosen: Workload) -> Preset:
    return preset_named(chosen.preset or "standard", chosen.max_new_tokens)


def prompts_of(chosen: Workload, preset: Preset) -> list[Prompt]:
    return load_prompts(
        chosen.prompts,
        preset,
        split=chosen.prompts_split,
        column=chosen.prompts_column,
        chat_template_kwargs=chosen.chat_template_kwargs,
    )


def asking(evidence: Evidence, source: str, prompts: list[Prompt], preset: Preset) -> Evidence:
    asked = {"source": source, "count": len(prompts), "preset": preset.name}
    asked["max_new_tokens"] = preset.max_new_tokens
    return replace(noting(evidence, prompts=asked), prompts=prompts)


def identity(
    checkpoint: Checkpoint, flags: EngineFlags, files: dict[str, str] | None = None
) -> Model:
    """`files` has their hashes, if they were read."""
    return Model(
        source=checkpoint.source,
        revision=checkpoint.revision,
        files=files or {},
        weight_bytes=checkpoint.weight_bytes,
        flags=flags.shown(),
    )
