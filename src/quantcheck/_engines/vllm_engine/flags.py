"""Engine flags, read by vLLM's own parser."""

import argparse
import contextlib
import dataclasses
import importlib
import io
from typing import Any

from vllm.engine.arg_utils import AsyncEngineArgs, EngineArgs
from vllm.model_executor.layers.quantization import QUANTIZATION_METHODS
from vllm.utils.argparse_utils import FlexibleArgumentParser

from quantcheck._errors import QuantcheckError, describe
from quantcheck._options.declared import Flags
from quantcheck._options.flags import EngineFlags
from quantcheck._options.option import stated

# The serve command's parser moves from release to release.
_SERVE_PARSERS = (
    "vllm.entrypoints.launchers.cli_args",
    "vllm.entrypoints.common.cli_args",
    "vllm.entrypoints.openai.cli_args",
)
_ENGINE_FIELDS = {field.name for field in dataclasses.fields(EngineArgs)}
_MODEL_NAMES = ("model", "model_tag", "served_model_name", "revision")


def engine_settings(flags: EngineFlags) -> tuple[dict[str, Any], list[str]]:
    """The EngineArgs that the flags set, and the flags that only a server uses."""
    if flags.quantization and flags.quantization not in QUANTIZATION_METHODS:
        raise QuantcheckError(
            f"--quantization {flags.quantization}: vLLM knows {', '.join(QUANTIZATION_METHODS)}."
        )
    if not flags.extra and flags.kv_cache_dtype is None:
        return stated(flags, Flags), []
    parser = _serve_parser()
    given, defaults = vars(_parse(parser, flags.argv())), vars(_parse(parser, []))
    changed = {
        name: value
        for name, value in given.items()
        if value != defaults.get(name) and name not in _MODEL_NAMES
    }
    dropped = ["--" + name.replace("_", "-") for name in changed if name not in _ENGINE_FIELDS]
    return {name: value for name, value in changed.items() if name in _ENGINE_FIELDS}, dropped


def _serve_parser() -> argparse.ArgumentParser:
    parser = FlexibleArgumentParser(add_help=False)
    for name in _SERVE_PARSERS:
        with contextlib.suppress(ImportError, AttributeError):
            return importlib.import_module(name).make_arg_parser(parser)
    return AsyncEngineArgs.add_cli_args(parser)


def _parse(parser: argparse.ArgumentParser, argv: list[str]) -> argparse.Namespace:
    complaint = io.StringIO()
    try:
        with contextlib.redirect_stderr(complaint):
            return parser.parse_args(argv)
    except SystemExit:
        reason = complaint.getvalue().rpartition("error: ")[2].strip()
    except Exception as error:  # Its type converters raise what they like.
        reason = describe(error)
    raise QuantcheckError(f"vLLM refuses the engine flags: {reason}")
