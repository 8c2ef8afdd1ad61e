"""The requests to a model that stays loaded, and their results."""

from pathlib import Path
from typing import Annotated, Literal

from pydantic import Field, TypeAdapter

from quantcheck._prompts.rows import Prompt
from quantcheck._repair.records import SearchPrecision
from quantcheck._schema.measurements import Record


class RecordPrompt(Record):
    """Have the reference answer this prompt, and record that alone in the folder."""

    kind: Literal["record-prompt"] = "record-prompt"
    prompt: Prompt
    folder: Path


class GenerateAhead(Record):
    """Have QUANT answer this prompt now, for the ComparePrompt to come. It has no reply."""

    kind: Literal["generate-ahead"] = "generate-ahead"
    prompt: Prompt


class ComparePrompt(Record):
    """Measure QUANT against the recording that a RecordPrompt left in the folder."""

    kind: Literal["compare-prompt"] = "compare-prompt"
    folder: Path


class Restore(Record):
    """Measure QUANT's KL with the reference's weights in the modules that match these globs."""

    kind: Literal["restore"] = "restore"
    globs: list[str]


ExploreRequest = RecordPrompt | GenerateAhead | ComparePrompt | Restore | SearchPrecision


def parse_request(body_json: str) -> ExploreRequest:
    tagged = Annotated[ExploreRequest, Field(discriminator="kind")]
    return TypeAdapter[ExploreRequest](tagged).validate_json(body_json)
