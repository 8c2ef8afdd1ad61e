"""A run's options: what the caller gave, on top of the policy file."""

import os
import shlex
import time
from dataclasses import dataclass, field, replace
from datetime import UTC, datetime
from importlib.metadata import version
from pathlib import Path
from typing import Any, Generic, TypeVar

from quantcheck._checkpoint.files import Checkpoint
from quantcheck._checkpoint.locate import is_recording
from quantcheck._checkpoint.served import with_folders
from quantcheck._checks.evidence import Evidence
from quantcheck._engines.openai import is_url
from quantcheck._errors import QuantcheckError
from quantcheck._judge.judge import judge
from quantcheck._options import roles
from quantcheck._options.declared import (
    Flags,
    Linting,
    OnEngines,
    OnReference,
    PathLike,
    RecordOptions,
    Reported,
    Workload,
    outputs_of,
)
from quantcheck._options.flags import EngineFlags
from quantcheck._options.gate import Gate, gate_of
from quantcheck._options.option import spelled, stated
from quantcheck._options.policy import Policy
from quantcheck._options.presets import Preset, preset_named
from quantcheck._options.shell import argv_of
from quantcheck._options.unchecked import unchecked_flags
from quantcheck._outputs import require_safe_outputs
from quantcheck._prompts.rows import Prompt
from quantcheck._prompts.sources import load_prompts
from quantcheck._report.output_files import inputs_of
from quantcheck._report.report import Report, saved
from quantcheck._runner.preflight.flags import require_checkable
from quantcheck._runner.preflight.policy import policy_for
from quantcheck._schema.problems import Problem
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
    # The policy file's name, for the report.
    policy: str | None = None
    started: float = field(default_factory=time.monotonic)

    def opening(self, words: list[str], source: str, engine: str) -> Evidence:
        """`words` is the command and its arguments, less the options that a policy can set."""
        run = Run(
            quantcheck=version("quantcheck"),
            created="",
            quantized=Model(source=source),
            engine=engine,
            policy=self.policy,
            command=["quantcheck", *words, *self._words()],
        )
        return Evidence(words[0], run, self.flags)

    def report(self, evidence: Evidence) -> Report:
        """Judge, and save."""
        created = datetime.now(UTC).isoformat(timespec="seconds")
        evidence = noting(
            evidence, created=created, seconds=round(time.monotonic() - self.started, 1)
        )
        evidence = replace(evidence, problems=(*evidence.problems, *_flag_notices(evidence)))
        return saved(judge(evidence, self.gate), self.chosen)

    def _words(self) -> list[str]:
        """As a command line that needs no policy file. The judge adds the gate's."""
        values = stated(self.chosen, Workload) | stated(self.chosen, Linting)
        if not isinstance(values.get("prompts", ""), str | os.PathLike):
            values["prompts"] = "YOUR-PROMPTS.jsonl"
        words = spelled(values)
        if isinstance(self.chosen, OnReference) and self.chosen.no_cache:
            words.append("--no-cache")
        inherited = self.flags.for_reference().shown()
        if isinstance(self.chosen, OnReference) and self.ref_flags.shown() != inherited:
            words.append(f"--ref-args={shlex.join(self.ref_flags.shown())}")
        pasted = EngineFlags(extra=self.flags.extra, environment=self.flags.environment).shown()
        own = spelled(stated(self.flags, Flags))
        return [*words, *own, *(["--", *pasted] if pasted else [])]


def resolve_options(
    given: _Options, models: list[str], *, has_engine: bool = True
) -> Settings[_Options]:
    policy = policy_for(given, models)
    values = policy.under(given)
    chosen = replace(given, **values)
    below = policy if has_engine else Policy()
    flags = below.flags().changed(stated(given, Flags)).followed_by(given.engine_args)
    ref_flags = flags.for_reference().followed_by(below.values.get("ref_args", ()))
    ref_flags = ref_flags.followed_by(values.get("ref_args", ()))
    if isinstance(given, RecordOptions):
        # There is no QUANT, so every flag that the caller gave is for the reference.
        ref_flags = ref_flags.changed(stated(given, Flags)).followed_by(given.engine_args)
        flags = EngineFlags()
    inputs = [*inputs_of(chosen, policy), *(("the model", it) for it in models)]
    pasted = (*map(below.values.get, _PASTED), *map(values.get, _PASTED))
    words = [*flags.extra, *ref_flags.extra, *(w for line in pasted for w in argv_of(line or ()))]
    inputs += [("an engine flag's file", word.rpartition("=")[2]) for word in words]
    require_safe_outputs(outputs_of(chosen), inputs)
    flags, ref_flags = _for_their_models(given, flags, ref_flags)
    return Settings(chosen, gate_of(values), flags, ref_flags, policy.name)


def _for_their_models(
    given: OnEngines, flags: EngineFlags, ref_flags: EngineFlags
) -> tuple[EngineFlags, EngineFlags]:
    """QUANT's flags and the reference's, each with the folders that it names."""
    named = [getattr(given, name, None) for name in ("reference", "quantized")]
    models = [model for model in named if model is not None]
    if not isinstance(given, RecordOptions) and not is_url(os.fspath(quantized := models.pop())):
        flags = _resolved(flags, quantized, has_verdict=isinstance(given, Reported))
    if models and not is_recording(Path(models[0]).expanduser()):
        ref_flags = _resolved(ref_flags, models[0], has_verdict=False)
    return flags, ref_flags


def _resolved(flags: EngineFlags, model: PathLike, *, has_verdict: bool) -> EngineFlags:
    """With no verdict to say that a flag went unchecked, that flag is refused."""
    require_checkable(flags)
    if not has_verdict and (names := unchecked_flags(flags)):
        raise QuantcheckError(
            f"quantcheck can't run a model with {' and '.join(names)}. Leave that out of the flags."
        )
    return with_folders(flags, model)


def _flag_notices(evidence: Evidence) -> list[Problem]:
    """What a pasted command holds that the run did without."""
    flags, notices = evidence.flags, []
    if flags.pasted_model not in (None, evidence.run.quantized.source):
        shown = EngineFlags(extra=("--model", flags.pasted_model or "")).shown()[-1]
        notices.append(f"The pasted command names {shown}. QUANT was checked in its place.")
    if evidence.measured and (names := list(filter(roles.is_deployment, flags.names))):
        notices.append(f"Run without these flags of a deployment: {', '.join(names)}.")
    if evidence.measured and (names := flags.only(roles.GENERATION).names):
        notices.append(
            f"Answers were sampled with quantcheck's own settings, and not with the defaults of "
            f"{' and '.join(names)}. To try those, check the server."
        )
    return [Problem("engine-notice", notice, "", severity="info") for notice in notices]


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
