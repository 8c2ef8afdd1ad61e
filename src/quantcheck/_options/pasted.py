"""A pasted `vllm serve` command, spelled out as vLLM's parser would read it."""

import json
import re
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path

from quantcheck._errors import QuantcheckError
from quantcheck._files import MB, read_text, require_shallow
from quantcheck._options.arguments import Argument, aliases, arguments_of
from quantcheck._options.declared import Pasted
from quantcheck._options.shell import command_of, refusal
from quantcheck._options.vllm_names import known
from quantcheck._wording import did_you_mean

# With no value, this flag means the token that `hf auth login` stored.
_VALUE_IS_OPTIONAL = "--hf-token"
# A stray dash, a JSON list, another program, a setting, or flags inside a model's quotes.
_NO_MODEL = re.compile(r"^[-\[{]|^python[\d.]*$|^[^/]*=|\s--?[a-z]")


@dataclass(frozen=True, slots=True, repr=False)
class ServeCommand:
    environment: dict[str, str]
    # The model that it names, whose place QUANT takes.
    model: str | None
    # Each flag by its full name, and those of `--config` first.
    arguments: list[Argument]
    config_file: str | None


def serve_command(pasted: Pasted) -> ServeCommand:
    """Parse a pasted command, with its short flags and its `--config` file expanded."""
    command = command_of(pasted)
    arguments, model = arguments_of(command.argv), None
    if not command.has_launcher:
        # HF_TOKEN is a variable as well as a flag.
        for name in sorted(command.environment.keys() - {"HF_TOKEN"}):
            _require_no_flag(name, is_suspect=not name.isupper())
    if arguments and not arguments[0].name:
        model, *stray = arguments.pop(0).values
        is_only_arg = not (command.has_launcher or arguments or "/" in model)
        name = model.rstrip("0123456789") if is_only_arg else model
        _require_no_flag(name.partition("=")[0], is_suspect=False)
        if stray or is_only_arg or _NO_MODEL.search(model):
            raise refusal(
                "they must start with `vllm serve`, NAME=value or a flag, and name only one model"
            )
    files = [argument for argument in arguments if _with_full_name(argument).name == "--config"]
    config_file = None
    if files:
        if len(files) > 1 or files[0].is_joined or not files[0].values:
            raise refusal("vLLM reads one `--config FILE`, with no = sign")
        config_file = files[0].values[0]
        arguments = [*arguments_of(_from_file(Path(config_file).expanduser())), *arguments]
    read = []
    for argument in map(_with_full_name, arguments):
        argument, stray = _with_its_values(argument)
        # vLLM takes the model's name after a flag too. A number or "true" was meant as a value.
        if stray and command.has_launcher and model is None and "/" in stray[0]:
            model = stray.pop(0)
        if stray:
            takes = "no value" if argument.kind == "switch" else "one value"
            raise refusal(
                f"{argument.name} takes {takes}, and another word follows. Quote a value that has "
                "spaces, and start each flag with --"
            )
        read.append(argument)
    named = [argument.values[0] for argument in read if argument.name == "--model"]
    flags = [argument for argument in read if argument.name not in ("--config", "--model")]
    return ServeCommand(
        command.environment, model or next(reversed(named), None), flags, config_file
    )


@cache
def every_flag() -> frozenset[str]:
    """The flags of `vllm serve` in any known release."""
    return frozenset({*known("engine_flags"), *known("server_flags")})


def _require_no_flag(arg: str, *, is_suspect: bool) -> None:
    """Refuse a flag that has lost its dashes, and would pass for a model or a variable."""
    name = arg.lower().replace("_", "-")
    meant = aliases().get(f"-{name}") or f"--{name}"
    is_flag = {meant, meant.replace("--no-", "--")} & every_flag() and meant != "--model"
    if is_flag:
        raise refusal(f"{arg} has no dashes. Write {meant}")
    if is_suspect:
        raise refusal(f"{arg}= sets a variable, and no command follows. A flag starts with --")


def _with_full_name(argument: Argument) -> Argument:
    """Expand a flag as vLLM does: -tp, --tensor_parallel_size and --tensor-par are one flag."""
    name = argument.name.replace("_", "-")
    if name.startswith("-O"):
        values = (name[2:], *argument.values) if name[2:] else argument.values
        is_level = not argument.key and not "".join(values).startswith("{")
        whole = "--optimization-level" if is_level else "--compilation-config"
        return Argument(whole, argument.key, values)
    name = aliases().get(name, name)
    if not name.startswith("--"):
        raise refusal(_short_flag_advice(name))
    negation = "--no-" if name.startswith("--no-") else "--"
    start = "--" + name.removeprefix(negation)
    if {name, start} & every_flag():
        return replace(argument, name=name)
    verb, _, switch = name[2:].partition("-")
    # From vLLM 0.33, --disable-x is --no-enable-x, and --enable-x is --no-disable-x.
    opposite = {"enable": f"--disable-{switch}", "disable": f"--enable-{switch}"}.get(verb, "")
    if opposite in every_flag():
        return replace(argument, name=f"--no-{opposite[2:]}")
    if name[1:] in aliases():
        raise refusal(f"vLLM has no {name}. Write {name[1:]}")
    meant = sorted(negation + flag[2:] for flag in every_flag() if flag.startswith(start))
    if len(meant) > 1:
        raise refusal(f"{name} could be {' or '.join(meant[:6])}")
    return replace(argument, name=aliases().get(meant[0], meant[0]) if meant else name)


def _short_flag_advice(name: str) -> str:
    if not name:
        return "a value follows no flag"
    if f"-{name}" in every_flag():
        return f"{name} needs two dashes"
    joined = re.fullmatch(r"(-q)([a-z][a-z\d-]{1,24})|(-[a-z]+)(\d{1,4})", name)
    if joined and (flag := joined[1] or joined[3]) in aliases():
        return f"{name} needs a space. Write {flag} {joined[2] or joined[4]}"
    if hint := did_you_mean(name, [*aliases(), *every_flag()], cutoff=0.75):
        return f"vLLM has no {name}.{hint.removesuffix('?')}"
    return "a word starts with one dash, and is none of vLLM's short flags"


def _with_its_values(argument: Argument) -> tuple[Argument, list[str]]:
    """The flag with the values that it takes, and the arguments that are left over."""
    if argument.kind is None:
        return argument, []
    if argument.key and argument.kind not in ("settings", "private"):
        raise refusal(f"{argument.name} takes no JSON object, and so no dotted key")
    if argument.name != argument.positive_name and argument.kind != "switch":
        raise refusal(f"vLLM has no {argument.name}")
    if argument.kind == "switch":
        if argument.is_joined:
            raise refusal(f"{argument.name} takes no value. Give it, or leave it out")
        return replace(argument, values=()), list(argument.values)
    if not argument.values and argument.name != _VALUE_IS_OPTIONAL:
        raise refusal(f"{argument.name} needs a value")
    if argument.takes_a_list and not argument.is_joined:
        # A plain word, such as `seed`, may well be a value.
        for value in filter(re.compile(r"[\w-]+(-\w+|=\d+)").fullmatch, argument.values[1:]):
            _require_no_flag(value.partition("=")[0], is_suspect=False)
        return argument, []
    return replace(argument, values=argument.values[:1]), list(argument.values[1:])


def _from_file(path: Path) -> Iterator[str]:
    """The arguments that a `vllm serve --config` YAML file stands for."""
    import yaml

    if path.suffix not in (".yaml", ".yml"):
        raise QuantcheckError(f"--config {path}: vLLM reads only a .yaml or .yml file.")
    text = read_text(path, MB)
    try:
        settings = yaml.safe_load(text)
    except (yaml.YAMLError, ValueError, RecursionError) as error:
        # PyYAML's own message quotes the line, which may hold a key.
        mark = getattr(error, "problem_mark", None)
        place = f" at line {mark.line + 1}, column {mark.column + 1}" if mark else ""
        raise QuantcheckError(f"{path} is not YAML{place}.") from None
    if not isinstance(settings, dict):
        raise QuantcheckError(f"{path} holds no flags. Write lines such as `dtype: bfloat16`.")
    require_shallow(settings, str(path))
    for number, (key, value) in enumerate(settings.items(), 1):
        if not re.fullmatch(r"[a-zA-Z][\w.-]*", str(key), re.ASCII):
            raise QuantcheckError(
                f"{path}: key {number} is no flag's name. Write lines such as `dtype: bfloat16`."
            )
        if isinstance(value, bool):
            name = f"--{key}".replace("_", "-")
            if value or (name in every_flag() and name not in known("flags_with_no_opposite")):
                yield name if value else f"--no-{key}"
        elif isinstance(value, list):
            yield from (f"--{key}", *map(str, value)) if value else ()
        elif value is not None:
            yield f"--{key}"
            yield json.dumps(value, default=str) if isinstance(value, dict) else str(value)
