"""generation_config.json, which gives vLLM its stop tokens and its sampling defaults."""

from typing import Any

from pydantic import ValidationError

from quantcheck._checkpoint.files import Checkpoint, read_json_object
from quantcheck._errors import DamagedFileError, describe
from quantcheck._lint.loading.ordinary import GenerationConfig, fits
from quantcheck._lint.skeleton import quietly
from quantcheck._schema.problems import Problem

# What vLLM takes as a request's defaults, and uses without it.
SAMPLING = {
    "temperature": 1.0,
    "top_p": 1.0,
    "top_k": None,
    "min_p": 0.0,
    "repetition_penalty": 1.0,
    "max_new_tokens": None,
}
_FILE = "generation_config.json"


def generation_config(checkpoint: Checkpoint) -> dict[str, Any]:
    """Raises DamagedFileError."""
    if (checkpoint.folder / _FILE).exists():
        return read_json_object(checkpoint.folder / _FILE)
    named = checkpoint.config.get("eos_token_id")
    return {"eos_token_id": checkpoint.text_config.get("eos_token_id") if named is None else named}


def generation_problems(checkpoint: Checkpoint) -> list[Problem]:
    try:
        settings = generation_config(checkpoint)
    except DamagedFileError as error:
        message = f"{error} Its stop tokens and sampling defaults are lost."
        return [Problem("damaged-file", message, f"Copy {_FILE} from the reference.")]
    if fits(GenerationConfig, settings) or not (checkpoint.folder / _FILE).exists():
        return []
    fix = f"Correct that setting in {_FILE}."
    return [
        Problem("config-rejected", f"{_FILE} is refused: {it}", fix, effect="likely-crash")
        for it in _refusals(checkpoint, settings)
    ]


def _refusals(checkpoint: Checkpoint, settings: dict[str, Any]) -> list[str]:
    import transformers

    used = {key: settings[key] for key in (*SAMPLING, "eos_token_id") if key in settings}
    try:
        GenerationConfig.model_validate(used)
    except ValidationError as error:
        keys = dict.fromkeys(str(it["loc"][0]) for it in error.errors())
        return [f"vLLM can't use {used[key]!r:.80} as {key}." for key in keys]
    try:
        with quietly():
            transformers.GenerationConfig.from_pretrained(checkpoint.folder)
    except Exception as error:  # Its checks raise what they like.
        return [f"{describe(error):.400}"]
    return []
