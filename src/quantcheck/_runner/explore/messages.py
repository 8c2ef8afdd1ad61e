"""What a loaded engine can be asked, and what it says."""

from pathlib import Path
from typing import Annotated, Literal

from pydantic import Field

from quantcheck._prompts.rows import Prompt
from quantcheck._schema.measurements import Record
from quantcheck._schema.report import CurvePoint, Sensitivity


class Lead(Record):
    """Of the reference: answer this prompt, and leave a recording of that alone in the folder."""

    kind: Literal["answer"] = "answer"
    prompt: Prompt
    folder: Path


class Begin(Record):
    """Of QUANT, which says nothing back: answer this prompt now, as a Follow is to come."""

    kind: Literal["begin"] = "begin"
    prompt: Prompt


class Follow(Record):
    """Of QUANT: Measurements against such a recording."""

    kind: Literal["follow"] = "follow"
    folder: Path


class Restore(Record):
    """Of QUANT: what is Restored if these modules are the reference's."""

    kind: Literal["restore"] = "restore"
    globs: list[str]


class SearchPrecision(Record):
    """Of QUANT: what is Bought to bring mean KL down to this."""

    kind: Literal["buy-back"] = "buy-back"
    max_kl: float
    # The images are held to this by themselves.
    max_image_kl: float


class Restored(Record):
    modules: list[str]
    added_bytes: int
    kl_before: float
    kl: float


class PrecisionPlan(Record):
    # The best buy first.
    ranking: list[Sensitivity]
    steps: list[CurvePoint]
    # How many of the ranking are kept, or None if all of it is not enough.
    count: int | None
    # Mean KL on the images with the most groups that were tried, if there are any images.
    image_kl: float | None = None


Message = Annotated[Lead | Begin | Follow | Restore | SearchPrecision, Field(discriminator="kind")]
