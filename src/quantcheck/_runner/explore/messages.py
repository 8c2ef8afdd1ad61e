"""The requests to a model that stays loaded, and their results."""

from pathlib import Path
from typing import Annotated, Literal

from pydantic import Field, TypeAdapter

from quantcheck._prompts.rows import Prompt
from quantcheck._schema.measurements import Record
from quantcheck._schema.report import CurvePoint, Sensitivity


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


class SearchPrecision(Record):
    """Choose the modules to keep in BF16 so that mean KL is at most `max_kl`."""

    kind: Literal["search-precision"] = "search-precision"
    max_kl: float
    # The limit for mean KL on the image prompts alone.
    max_image_kl: float


class Restored(Record):
    """The result of a Restore."""

    modules: list[str]
    added_bytes: int
    kl_before: float
    kl: float


class PrecisionPlan(Record):
    """The result of a SearchPrecision."""

    # By KL recovered per byte added, the best first.
    ranking: list[Sensitivity]
    steps: list[CurvePoint]
    # How many of the ranking are kept in BF16, or None if all of it is not enough.
    count: int | None
    # Mean KL on the images with the most groups that were tried, if there are any images.
    image_kl: float | None = None


ExploreRequest = RecordPrompt | GenerateAhead | ComparePrompt | Restore | SearchPrecision


def parse_request(body_json: str) -> ExploreRequest:
    tagged = Annotated[ExploreRequest, Field(discriminator="kind")]
    return TypeAdapter[ExploreRequest](tagged).validate_json(body_json)
