"""generation_config.json, which gives vLLM its stop tokens and its sampling defaults."""

from typing import Annotated, Any

from pydantic import BaseModel, Field, NonNegativeInt, PositiveInt, ValidationError

from quantcheck._checkpoint.files import Checkpoint, read_json_object
from quantcheck._errors import DamagedFileError, describe
from quantcheck._lint.meta_model import quietly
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


class _UsedByVllm(BaseModel, strict=True, allow_inf_nan=False, defer_build=True):
    """The settings that vLLM uses, and the values it can take. transformers does not check them."""

    temperature: Annotated[float, Field(ge=0)] | None = None
    top_p: Annotated[float, Field(gt=0, le=1)] | None = None
    top_k: Annotated[int, Field(ge=-1)] | None = None
    min_p: Annotated[float, Field(ge=0, le=1)] | None = None
    repetition_penalty: Annotated[float, Field(gt=0)] | None = None
    max_new_tokens: PositiveInt | None = None
    eos_token_id: NonNegativeInt | list[NonNegativeInt] | None = None


def generation_config(checkpoint: Checkpoint) -> dict[str, Any]:
    """Read the file, or else config.json's stop tokens. Raises DamagedFileError."""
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
    if not (checkpoint.folder / _FILE).exists():
        return []
    fix = f"Correct that setting in {_FILE}."
    return [
        Problem("config-rejected", f"{_FILE} is refused: {reason}", fix, effect="likely-crash")
        for reason in _refusals(checkpoint, settings)
    ]


def _refusals(checkpoint: Checkpoint, settings: dict[str, Any]) -> list[str]:
    """The reasons why vLLM or transformers would refuse these settings."""
    import transformers

    try:
        _UsedByVllm.model_validate(settings)
    except ValidationError as error:
        refused = {detail["loc"][0] for detail in error.errors()}
        keys = (key for key in _UsedByVllm.model_fields if key in refused)
        return [f"vLLM can't use {settings[key]!r:.80} as {key}." for key in keys]
    try:
        with quietly():
            transformers.GenerationConfig.from_pretrained(checkpoint.folder)
    except Exception as error:  # Its checks raise what they like.
        return [f"{describe(error):.400}"]
    return []
