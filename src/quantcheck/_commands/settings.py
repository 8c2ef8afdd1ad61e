"""A run's settings: the caller's arguments, on top of the policy file."""

import os
import shlex
import time
from dataclasses import dataclass, field, replace
from datetime import UTC, datetime
from importlib.metadata import version
from pathlib import Path
from typing import Generic, TypeVar

from quantcheck._checkpoint.locate import is_recording
from quantcheck._checkpoint.served import with_folders
from quantcheck._checks.evidence import Evidence
from quantcheck._commands.run_info import with_run
from quantcheck._engines.openai import is_url
from quantcheck._errors import QuantcheckError
from quantcheck._judge.judge import judge
from quantcheck._options import roles
from quantcheck._options.declared import (
    EngineOptions,
    Flags,
    PathLike,
    RecordOptions,
    ReferenceOptions,
    ReportOptions,
    TaskOptions,
    VllmVersionOption,
    Workload,
    outputs_of,
)
from quantcheck._options.flags import EngineFlags
from quantcheck._options.gate import Gate, gate_of
from quantcheck._options.option import checked, explicit_options, flag, options_argv
from quantcheck._options.policy import Policy
from quantcheck._options.presets import Preset, preset_named
from quantcheck._options.shell import split_pasted
from quantcheck._options.task_names import task_names
from quantcheck._options.unchecked import unchecked_flags
from quantcheck._outputs import require_safe_outputs
from quantcheck._prompts.rows import Prompt
from quantcheck._prompts.sources import load_prompts
from quantcheck._report.output_files import inputs_of
from quantcheck._report.report import Report, saved_report
from quantcheck._runner.preflight.flags import require_checkable
from quantcheck._runner.preflight.policy import policy_for
from quantcheck._schema.problems import Problem
from quantcheck._schema.report import Model, Run

_Options = TypeVar("_Options", bound=EngineOptions)
_PASTED = ("engine_args", "ref_args")


@dataclass(frozen=True)
class Settings(Generic[_Options]):
    # The command's options, with the policy's values where the caller gave none.
    options: _Options
    gate: Gate
    flags: EngineFlags
    ref_flags: EngineFlags
    # The policy file's name, for the report.
    policy: str | None = None
    started: float = field(default_factory=time.monotonic)

    def new_evidence(self, argv: list[str], source: str, engine: str) -> Evidence:
        """Start the evidence. `argv` is the command, less the options that a policy can set."""
        run = Run(
            quantcheck=version("quantcheck"),
            created="",
            quantized=Model(source=source),
            engine=engine,
            policy=self.policy,
            tasks=task_names(getattr(self.options, "tasks", None)),
            command=["quantcheck", *argv, *self._argv()],
        )
        return Evidence(argv[0], run, self.flags)

    def judge_and_save(self, evidence: Evidence) -> Report:
        """Judge the evidence, and save the report. This is every command's last step."""
        created = datetime.now(UTC).isoformat(timespec="seconds")
        evidence = with_run(
            evidence, created=created, seconds=round(time.monotonic() - self.started, 1)
        )
        evidence = replace(evidence, problems=(*evidence.problems, *_flag_notices(evidence)))
        return saved_report(judge(evidence, self.gate), self.options)

    def _argv(self) -> list[str]:
        """Spell the options as a command line that needs no policy. The judge adds the gate's."""
        values = explicit_options(self.options, Workload) | explicit_options(
            self.options, VllmVersionOption
        )
        if not isinstance(values.get("prompts", ""), str | os.PathLike):
            values["prompts"] = "YOUR-PROMPTS.jsonl"
        if isinstance(self.options, TaskOptions) and self.options.tasks:
            values |= explicit_options(self.options, TaskOptions)
            values["tasks"] = ",".join(task_names(self.options.tasks))
        argv = options_argv(values)
        if isinstance(self.options, ReferenceOptions) and self.options.no_cache:
            argv.append("--no-cache")
        inherited = self.flags.for_reference().shown()
        if isinstance(self.options, ReferenceOptions) and self.ref_flags.shown() != inherited:
            argv.append(f"--ref-args={shlex.join(self.ref_flags.shown())}")
        pasted = EngineFlags(extra=self.flags.extra, environment=self.flags.environment).shown()
        own = options_argv(explicit_options(self.flags, Flags))
        return [*argv, *own, *(["--", *pasted] if pasted else [])]


def resolve_options(
    args: _Options, models: list[str], *, has_engine: bool = True
) -> Settings[_Options]:
    """Merge the arguments with the policy, and refuse unsafe outputs and unusable flags."""
    policy = policy_for(args, models)
    values = policy.under(args)
    options = replace(args, **values)
    if isinstance(options, TaskOptions):
        options = _with_tasks_checked(options)
    inherited_policy = policy if has_engine else Policy()
    flags = (
        inherited_policy.flags()
        .changed(explicit_options(args, Flags))
        .followed_by(args.engine_args)
    )
    ref_flags = flags.for_reference().followed_by(inherited_policy.values.get("ref_args", ()))
    ref_flags = ref_flags.followed_by(values.get("ref_args", ()))
    if isinstance(args, RecordOptions):
        # There is no QUANT, so every flag that the caller gave is for the reference.
        ref_flags = ref_flags.changed(explicit_options(args, Flags)).followed_by(args.engine_args)
        flags = EngineFlags()
    inputs = [*inputs_of(options, policy), *(("the model", model) for model in models)]
    pasted = (*map(inherited_policy.values.get, _PASTED), *map(values.get, _PASTED))
    argv = [
        *flags.extra,
        *ref_flags.extra,
        *(arg for line in pasted for arg in split_pasted(line or ())),
    ]
    inputs += [("an engine flag's file", arg.rpartition("=")[2]) for arg in argv]
    require_safe_outputs(outputs_of(options), inputs)
    flags, ref_flags = _for_their_models(args, flags, ref_flags)
    return Settings(options, gate_of(values), flags, ref_flags, policy.name)


def _with_tasks_checked(options: _Options) -> _Options:
    """Refuse options that need `--tasks` without it. The tasks become a list of names."""
    assert isinstance(options, TaskOptions)
    given = checked({"tasks_limit": options.tasks_limit}, TaskOptions)
    if options.tasks is not None:
        return replace(options, tasks=task_names(options.tasks), **given)
    for name in ("tasks_limit", "min_recovery"):
        if getattr(options, name, None) is not None:
            raise QuantcheckError(f"{flag(name)} needs --tasks.")
    return options


def _for_their_models(
    args: EngineOptions, flags: EngineFlags, ref_flags: EngineFlags
) -> tuple[EngineFlags, EngineFlags]:
    """Return QUANT's flags and the reference's, each with the folders that they name resolved."""
    sources = [getattr(args, name, None) for name in ("reference", "quantized")]
    models = [model for model in sources if model is not None]
    if not isinstance(args, RecordOptions) and not is_url(os.fspath(quantized := models.pop())):
        flags = _resolved(flags, quantized, has_verdict=isinstance(args, ReportOptions))
    if models and not is_recording(Path(models[0]).expanduser()):
        ref_flags = _resolved(ref_flags, models[0], has_verdict=False)
    return flags, ref_flags


def _resolved(flags: EngineFlags, model: PathLike, *, has_verdict: bool) -> EngineFlags:
    """Validate one model's flags. An unchecked flag is refused where no verdict could report it."""
    require_checkable(flags)
    if not has_verdict and (names := unchecked_flags(flags)):
        raise QuantcheckError(
            f"quantcheck can't run a model with {' and '.join(names)}. Leave that out of the flags."
        )
    return with_folders(flags, model)


def _flag_notices(evidence: Evidence) -> list[Problem]:
    """Return a note for each part of a pasted command that the run did without."""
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


def preset_of(options: Workload) -> Preset:
    return preset_named(options.preset or "standard", options.max_new_tokens)


def prompts_of(options: Workload, preset: Preset) -> list[Prompt]:
    return load_prompts(
        options.prompts,
        preset,
        split=options.prompts_split,
        column=options.prompts_column,
        chat_template_kwargs=options.chat_template_kwargs,
    )
