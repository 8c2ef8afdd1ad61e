"""Each format's config, read as vLLM reads it."""

from typing import Any

from pydantic import ValidationError

from quantcheck._checkpoint.files import Checkpoint, read_json_object
from quantcheck._checkpoint.formats.auto_round import AutoRound
from quantcheck._checkpoint.formats.awq import Awq
from quantcheck._checkpoint.formats.base import Format, RejectedError, Unknown, UnknownSchemeError
from quantcheck._checkpoint.formats.compressed import CompressedTensors
from quantcheck._checkpoint.formats.fp8 import Fp8
from quantcheck._checkpoint.formats.gptq import Gptq
from quantcheck._checkpoint.formats.modelopt import ModelOpt, Mxfp8
from quantcheck._checkpoint.formats.mxfp4 import Mxfp4
from quantcheck._checkpoint.formats.quark import Quark
from quantcheck._checkpoint.formats.torchao import TorchAo
from quantcheck._schema.problems import NEWEST, Problem, Release

_FORMATS: tuple[type[Format], ...] = (
    CompressedTensors,
    Awq,
    Gptq,
    AutoRound,
    Fp8,
    ModelOpt,
    Mxfp4,
    Mxfp8,
    Quark,
    TorchAo,
)


def read_format(
    checkpoint: Checkpoint, release: Release = NEWEST, forced: str | None = None
) -> Format:
    """Parse a checkpoint's quantization config. `forced` is the value of `--quantization`."""
    file, config = _find_config(checkpoint)
    if not config:
        return Format(file)
    method = str(config.get("quant_method") or "").lower()
    if file != "config.json" and not method:
        by_file = "awq" if "zero_point" in config else "gptq"
        method = "modelopt" if file == "hf_quant_config.json" else by_file
    reader = _reader(method)
    if reader is None:
        return Unknown(
            file, f"quantcheck does not know the format {method or 'with no quant_method'}"
        )
    found = reader(file)
    try:
        found.read(config, checkpoint, release)
    except UnknownSchemeError as error:
        return Unknown(file, f"quantcheck does not know {error}")
    except ValidationError as error:
        # A value that fits no member of a union gives an error for each.
        reasons = {
            _place(config, problem["loc"]): problem["msg"].lower()
            for problem in reversed(error.errors())
        }
        return unreadable(found, *(f"{where}: {why}" for where, why in reversed(reasons.items())))
    except RejectedError as error:
        return unreadable(found, str(error), fix=error.fix)
    found.problems += _flag_problems(found, forced)
    return found


def unreadable(format: Format, *reasons: str, fix: str | None = None) -> Format:
    """An Unknown format, with a problem for each reason and those that `format` found before."""
    file = format.file
    found = Unknown(file, f"the quantization config in {file} can't be read")
    fix = fix or f"Correct that entry in {file}, or export again."
    found.problems += format.problems
    for reason in reasons:
        message = f"vLLM can't use the quantization config in {file}: {reason}."
        found.problems.append(Problem("config-rejected", message, fix, effect="crash"))
    return found


def _place(config: Any, path: tuple[int | str, ...]) -> str:
    """The dotted key of a pydantic error, less the names of types that it puts after a key."""
    for depth, key in enumerate(path):
        if not isinstance(config, list | dict):
            return ".".join(map(str, path[:depth]))
        config = (config if isinstance(config, dict) else dict(enumerate(config))).get(key)
    return ".".join(map(str, path))


def _find_config(checkpoint: Checkpoint) -> tuple[str, dict[str, Any]]:
    """The name of the file that vLLM takes the quantization config from, and that config."""
    for config in (checkpoint.config, checkpoint.text_config):
        for key in ("quantization_config", "compression_config"):
            if isinstance(config.get(key), dict):
                return "config.json", dict(config[key])
    for name in ("hf_quant_config.json", "quantize_config.json", "quant_config.json"):
        if (checkpoint.folder / name).is_file():
            config = read_json_object(checkpoint.folder / name)
            nested = config.get("quantization")
            return name, nested if isinstance(nested, dict) and nested else config
    return "config.json", {}


def _reader(method: str) -> type[Format] | None:
    return next((reader for reader in _FORMATS if method in reader.methods), None)


def _flag_problems(found: Format, flag: str | None) -> list[Problem]:
    if flag is None and found.file not in ("config.json", "hf_quant_config.json"):
        message = f"The quantization config is only in {found.file}, which vLLM does not look for."
        fix = (
            'Copy it into config.json as "quantization_config", with "quant_method": '
            f'"{found.methods[0]}".'
        )
        return [Problem("config-rejected", message, fix, effect="crash")]
    return found.flag_problems(flag) if flag and _reader(flag) else []
