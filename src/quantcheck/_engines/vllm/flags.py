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
from quantcheck._options import roles
from quantcheck._options.declared import Flags
from quantcheck._options.flags import EngineFlags
from quantcheck._options.option import explicit_options, flag
from quantcheck._options.unchecked import withheld_flags

# The serve command's parser moves from release to release.
_SERVE_PARSERS = (
    "vllm.entrypoints.launchers.cli_args",
    "vllm.entrypoints.common.cli_args",
    "vllm.entrypoints.openai.cli_args",
)
_ENGINE_FIELDS = {field.name for field in dataclasses.fields(EngineArgs)}
# The engine is given folders, which were fetched at these revisions.
_APPLIED = ("--served-model-name", "--revision", "--tokenizer-revision")


def engine_settings(flags: EngineFlags) -> tuple[dict[str, Any], list[str]]:
    """The EngineArgs that the flags set, and the flags that only a server uses."""
    if flags.quantization and flags.quantization not in QUANTIZATION_METHODS:
        raise QuantcheckError(
            f"--quantization {flags.quantization}: vLLM knows {', '.join(QUANTIZATION_METHODS)}."
        )
    folders = {name[2:].replace("-", "_"): folder for name, folder in flags.folders}
    if not flags.extra and flags.kv_cache_dtype is None:
        return explicit_options(flags, Flags) | folders, []
    parser = _serve_parser()
    given, defaults = vars(_parse(parser, flags)), vars(_parse(parser, EngineFlags()))
    # A flag that repeats vLLM's default still replaces ours.
    named = {*flags.names, *map(flag, explicit_options(flags, Flags))}
    left_out = {*_APPLIED, *withheld_flags(flags)}
    asked = {
        name: value
        for name, value in given.items()
        if (flag(name) in named or value != defaults.get(name)) and flag(name) not in left_out
    }
    served = (flag(name) for name in asked if name not in _ENGINE_FIELDS)
    settings = {name: value for name, value in asked.items() if name in _ENGINE_FIELDS}
    used = (*roles.CHAT, *roles.PARSING)
    return settings | folders, [name for name in served if name not in used]


def _serve_parser() -> argparse.ArgumentParser:
    parser = FlexibleArgumentParser(add_help=False)
    for name in _SERVE_PARSERS:
        with contextlib.suppress(ImportError, AttributeError):
            return importlib.import_module(name).make_arg_parser(parser)
    return AsyncEngineArgs.add_cli_args(parser)


def _parse(parser: argparse.ArgumentParser, flags: EngineFlags) -> argparse.Namespace:
    stderr = io.StringIO()
    try:
        with contextlib.redirect_stderr(stderr):
            return parser.parse_args(flags.argv())
    except SystemExit:
        reason = stderr.getvalue().rpartition("error: ")[2].strip()
    except Exception as error:  # Its type converters raise what they like.
        reason = describe(error)
    raise QuantcheckError(f"vLLM refuses the engine flags: {flags.scrubbed(reason)}")
