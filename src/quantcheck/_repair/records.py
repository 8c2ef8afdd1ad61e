"""What a loaded engine is asked in a mixed-precision search or a what-if, and what it replies."""

from typing import Literal

from quantcheck._schema.measurements import Record
from quantcheck._schema.report import CurvePoint, Sensitivity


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
