"""Lint's rules on the engine flags. A flag that lint can't take into account is reported."""

from collections.abc import Iterator
from dataclasses import replace
from fnmatch import fnmatch

from quantcheck._checkpoint.files import Checkpoint
from quantcheck._checkpoint.hub import Remote
from quantcheck._checkpoint.served import hub_access
from quantcheck._errors import QuantcheckError
from quantcheck._lint.problems import Target
from quantcheck._options import roles
from quantcheck._options.flags import EngineFlags
from quantcheck._options.option import flag
from quantcheck._options.pasted import every_flag
from quantcheck._options.vllm_names import Kind, known
from quantcheck._schema.problems import NEWEST, Problem, release_name
from quantcheck._wording import did_you_mean, some

_VALUED: tuple[Kind, ...] = ("quantization", "kv_cache_dtype")
_UNDERSTOOD = (
    *(*roles.ENGINE_INDEPENDENT, *roles.CONFIG, *roles.GENERATION, *roles.DATA_PARALLEL),
    *("--served-model-name", "--enforce-eager", "--ignore-patterns", "--quantization-config"),
)


def require_known(target: Target) -> None:
    """Refuse unknown flags and values, as an engine would. A later release may know more."""
    if target.release > NEWEST:
        return
    for kind in _VALUED:
        if (value := getattr(target.flags, kind)) and value not in known(kind):
            ours = (name for name, scope in known(kind).items() if target.is_in(scope))
            raise QuantcheckError(f"{flag(kind)} {value}: vLLM knows {', '.join(sorted(ours))}.")
    for name in target.flags.names:
        if name not in every_flag():
            hint = did_you_mean(name, every_flag())
            raise QuantcheckError(f"Bad engine flags: vLLM has no {name}.{hint}")


def flag_problems(target: Target, *, is_alone: bool) -> Iterator[Problem]:
    """Flags that the target release lacks, and those with no rule if no engine will try them."""
    flags, names = target.flags, target.flags.names
    spans = {
        f"{flag(kind)} {getattr(flags, kind)}": [known(kind).get(getattr(flags, kind))]
        for kind in _VALUED
    }
    spans |= {
        name: [known("engine_flags").get(name), known("server_flags").get(name)] for name in names
    }
    for written, listed in spans.items():
        if (scopes := [scope for scope in listed if scope]) and not any(map(target.is_in, scopes)):
            message = (
                f"vLLM {release_name(target.release)} has no {written}: that is in {scopes[0]}."
            )
            fix = f"Serve without {written}, or with a release that has it."
            yield Problem("config-rejected", message, fix, effect="likely-crash")
    left = [name for name in names if name not in (*_UNDERSTOOD, *known("server_flags"))]
    left += [name for name, _ in flags.environment if not roles.is_placement(name)]
    if is_alone and left:
        message = f"Lint has no rules for what these flags change: {some(left)}."
        yield Problem("not-checked", message, "Run `quantcheck smoke` with them.", severity="info")


def other_weights(checkpoint: Checkpoint, flags: EngineFlags) -> str | None:
    """Why a server would load other files than those that were checked, if it would."""
    read = {tensor.file.name for tensor in checkpoint.tensors.values()}
    patterns = flags.extra_values("--ignore-patterns")
    if ignored := [name for name in read if any(fnmatch(name, glob) for glob in patterns)]:
        return f"--ignore-patterns keeps vLLM from fetching {min(ignored)}, which was checked"
    chosen = (flags.extra_value(name) for name in ("--load-format", "--config-format"))
    if not {None, "auto"}.intersection(chosen):
        return None
    names = [path.name for path in checkpoint.folder.glob("consolidated*.safetensors")]
    if checkpoint.revision and (checkpoint.folder / "params.json").exists():
        repository = checkpoint.source.partition("@")[0]
        names = Remote(repository, checkpoint.revision, hub_access(flags)).files()
    names = [
        name for name in names if name.startswith("consolidated") and name.endswith(".safetensors")
    ]
    if not set(names) - read:
        return None
    return (
        f"vLLM would read {min(names)} or its params.json, in Mistral's own format, which was not "
        "checked. Remove them, or serve with --load-format safetensors --config-format hf"
    )


def blamed_on_flags(problem: Problem, flags: EngineFlags) -> Problem:
    """Blame these flags for a problem that the checkpoint does not have without them."""
    names = " and ".join(flags.names)
    return replace(
        problem,
        message=f"With {names}: {flags.scrubbed(problem.message)}",
        fix=f"Correct what {names} gives, or serve without it.",
        blame="flags",
        evidence=problem.evidence | {"flag": flags.names[0]},
    )
