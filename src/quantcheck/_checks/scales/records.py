"""What each static scale does to the reference's activations."""

from typing import Literal

from quantcheck._schema.measurements import Record

# What a scale is for: a projection's inputs, or the cache's keys or values.
Scaled = Literal["inputs", "keys", "values"]
# It follows an MoE block's site.
WITHIN_EXPERTS = ".experts.down_proj"


class StaticScale(Record):
    """The range that a stored scale gives to one module's activations."""

    site: str
    scaled: Scaled
    low: float
    high: float
    # INT8's steps are even. FP8's grow with the value, as NVFP4's block scales do.
    is_integer: bool

    @property
    def is_within_experts(self) -> bool:
        """Whether it is for the experts' `down_proj`, and not for what their block is given."""
        return self.site.endswith(WITHIN_EXPERTS)


class ScaleErrors(Record):
    scale: StaticScale
    # The largest magnitude among the activations.
    peak: float
    # The mean token's relative error: from clipping, from rounding, and from rounding with a scale
    # that fits `peak`.
    clipping: float
    rounding: float
    fitted_rounding: float
    # The relative error from clipping over all tokens at once, where massive activations count.
    pooled_clipping: float


class ScalesRecord(Record):
    measured: list[ScaleErrors] = []
    # The sites whose kernel does not apply their input scale, as a weight-only one does not.
    unapplied: list[str] = []
