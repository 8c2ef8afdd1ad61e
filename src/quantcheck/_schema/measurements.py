"""What an engine run measured. Figures here may be NaN or infinite; reports turn those to null."""

from typing import Any, Literal, Self, TypeVar

from pydantic import BaseModel, ConfigDict

from quantcheck._schema.report import Status


class Record(BaseModel):
    model_config = ConfigDict(ser_json_inf_nan="constants")


class CheckResult(Record):
    """A check's status, from the pass that did the work. A check that has none was skipped."""

    status: Status
    reason: str | None = None


RAN = CheckResult(status="ran")
Checks = dict[str, CheckResult]


def skipped(reason: str) -> CheckResult:
    return CheckResult(status="skipped", reason=reason)


def not_applicable(reason: str) -> CheckResult:
    return CheckResult(status="not-applicable", reason=reason)


# In `EngineInfo.emulated`, where vLLM's own int8 kernel runs and saturates.
EXACT_SUMS = "exact int8 sums"


class EngineInfo(Record):
    name: str
    version: str
    device: str
    dtype: str
    implementation: str
    quantization: str | None = None
    # How many modules its ranks together loaded as quantized. None if it can't say, or if the
    # config has no targets.
    quantized_modules: int | None = None
    kv_cache_dtype: str = "auto"
    kernels: list[str] = []
    emulated: list[str] = []
    notices: list[str] = []
    # Tokens drafted at each step, under speculative decoding.
    draft_tokens: int = 0
    # The model's settings after transformers has filled in defaults and renamed old keys.
    settings: dict[str, Any] = {}


class Answer(Record):
    """One free generation. `surprisal` is the mean of -log p over its own tokens."""

    prompt: int
    sampled: bool
    token_ids: list[int]
    text: str
    stopped: bool
    surprisal: float
    # How many tool calls a server's parser took out of it. None if no parser looked for any.
    parsed_calls: int | None = None


class Range(Record):
    """The largest finite magnitude at a site, and how many values were not finite."""

    site: str
    absmax: float
    non_finite: int


class TokenScores(Record):
    """One prompt's scored positions, a list entry for each."""

    prompt: int
    first_position: int
    kl: list[float]
    agrees: list[bool]
    nll_reference: list[float]
    nll_quantized: list[float]
    entropy_reference: list[float]
    entropy_quantized: list[float]
    logit_error: list[float]
    # [token][rank]: each model's likeliest ids, which `LogitsRecord.spellings` spells.
    choices_reference: list[list[int]] = []
    choices_quantized: list[list[int]] = []
    probabilities_reference: list[list[float]] = []
    probabilities_quantized: list[list[float]] = []
    text: list[str] = []


class Deviation(Record):
    """Per-token relative error against the reference, and how much of the signal came through."""

    median: float
    gain: float


class ProbeScore(Record):
    """One projection's outputs against the reference's. Errors are relative; healthy gain is 1."""

    error: float
    gain: float
    # The output row, and the band of input columns, that stray furthest.
    row: int
    row_error: float
    row_gain_shift: float
    band: tuple[int, int]
    band_error: float
    band_gain: float
    # On inputs that the reference really saw, outliers and all.
    real_error: float
    real_gain: float
    bias_error: float


class ProjectionFacts(Record):
    """What the reference's run showed about a projection."""

    site: str
    in_features: int
    out_features: int
    norm: str | None
    producer: str | None
    # The median of peak over RMS among real inputs, and the RMS of the probe inputs.
    input_crest: float
    probe_rms: float
    # Its outputs for the band probes are recorded for one output channel in this many.
    band_stride: int = 1


class DecodeRun(Record):
    """The same tokens through cached decoding and through prefill, each against the reference."""

    batch: int
    compiled: bool = False
    steps: list[int]
    kl: list[float]
    kl_prefill: list[float] = []
    # [layer][token]
    drift: dict[int, list[float]] = {}
    drift_prefill: dict[int, list[float]] = {}


class Speculation(Record):
    """The accepted draft tokens, and the steps that drafted, for each built-in chat."""

    flags: list[str]
    draft_tokens: int
    accepted: list[int]
    steps: list[int]


class RoundingErrors(Record):
    """The squared relative error in a projection's outputs on real inputs, from each rounding."""

    # With its weights rounded to one mantissa bit, as in the passes of `Sensitivities`.
    perturbed: float
    # By number format.
    weights: dict[str, float]
    activations: dict[str, float]


class Sensitivities(Record):
    """The KL that rounding costs a reference, from which any scheme's RTN baseline is composed."""

    # By prompt: each scored token's KL, with the weights of all layers perturbed.
    profile: dict[int, list[float]]
    # The rest are means over one sample of those tokens. First the profile's own.
    together: float
    # By part of the model: with its weights alone perturbed.
    weights: dict[str, float]
    # With the dense projections' weights, or their inputs, rounded to integers.
    int4_weights: float
    int8_inputs: float
    # None if the keys and values could not be reached.
    fp8_cache: float | None
    # By site. One expert stands for its block's.
    errors: dict[str, RoundingErrors]


_Kind = TypeVar("_Kind", bound=Record)


class Records(Record):
    """The checks' own records, one of each class, so that no shared type has to name a check."""

    # By class name. One that was read from JSON stays a dict until it is asked for.
    records: dict[str, Any] = {}

    def of(self, kind: type[_Kind]) -> _Kind:
        """Return the record of this class, which is empty if nothing was measured for it."""
        held = self.records.get(kind.__name__, {})
        if not isinstance(held, kind):
            held = self.records[kind.__name__] = kind.model_validate(held)
        return held

    def having(self, *records: Record) -> Self:
        """Return a copy that holds these records in place of any of their classes."""
        added = {type(record).__name__: record for record in records}
        return self.model_copy(update={"records": self.records | added})


class Measurements(Records):
    """All that one engine run measured."""

    engine: EngineInfo
    checks: Checks = {}
    # What could not be measured that no verdict rests on.
    notes: list[str] = []


# Only `crash` is evidence against the checkpoint.
CrashKind = Literal[
    "crash", "unexplained", "unmeasurable", "out-of-memory", "no-kernel", "hang", "machine"
]


class Crash(Record):
    """Why an engine run ended without a result."""

    kind: CrashKind
    stage: str
    error: str
    log: str
    # What the root error calls for, where that is known.
    advice: str | None = None
