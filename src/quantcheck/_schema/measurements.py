"""What an engine run measured. Figures here may be NaN or infinite; reports turn those to null."""

from typing import Any, Literal

from pydantic import BaseModel, ConfigDict

from quantcheck._schema.report import Status


class Record(BaseModel):
    model_config = ConfigDict(ser_json_inf_nan="constants")


class CheckResult(Record):
    """From the pass that did the work. A check that has none was skipped."""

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
    # How many are drafted at each step, where it speculates.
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
    # [token][rank]: each model's likeliest ids, which `Measurements.spellings` spells.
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
    """One projection's answers against the reference's. Errors are relative; healthy gain is 1."""

    error: float
    gain: float
    # The output row, and the band of input columns, that stray furthest.
    row: int
    row_error: float
    row_gain_shift: float
    band: tuple[int, int]
    band_error: float
    band_gain: float
    # On rows that the reference really saw, outliers and all.
    real_error: float
    real_gain: float
    bias_error: float


class PairProbe(Record):
    """A projection fed by its producer: v into o, up into down."""

    producer: str
    score: ProbeScore
    # The cosine between the two projections' errors: near 0 if independent, -1 if they cancel.
    cancellation: float


class QuietBand(Record):
    """The band of inputs that a projection passes least of, in QUANT's own basis."""

    band: tuple[int, int]
    # Each is against the median band: what it passes, what it is fed, and the least that the
    # reference passes of any band in its own basis.
    passed: float
    fed: float
    least_in_reference: float


class Probe(Record):
    site: str
    # Through QUANT's own norm, which is what smoothing and rotation preserve.
    score: ProbeScore
    # With the reference's norm instead. Measured only where the two norms differ.
    without_norm: ProbeScore | None = None
    pair: PairProbe | None = None
    # Measured only where a change of basis keeps the reference's bands from lining up with QUANT's.
    quiet_band: QuietBand | None = None
    # How much larger rounding error is, relative to the answer, on noise rows and on real rows than
    # on white noise. Rotation raises it: outlier inputs that small weights ignored are spread out.
    amplification: float = 1.0
    real_amplification: float = 1.0


class NormChange(Record):
    site: str
    error: float
    gain: float


class ProjectionFacts(Record):
    """What the reference's run showed about a projection."""

    site: str
    in_features: int
    out_features: int
    norm: str | None
    producer: str | None
    # The median of peak over RMS among real input rows, and the RMS of the probe rows.
    input_crest: float
    probe_rms: float
    # Its answers to the band rows are recorded for one output in so many.
    band_stride: int = 1


class Basis(Record):
    """How QUANT's residual stream relates to the reference's, judged by their embeddings."""

    kind: Literal["same", "rescaled", "rotated"] = "same"
    scale: float = 1.0
    # How much the quantizer changed the embedding, and a head tied to it, by centring its rows.
    centring: float = 0.0
    embedding_error: float = 0.0
    embedding_gain: float = 1.0
    worst_row_error: float = 0.0


class StoredCheck(Record):
    """A projection's tensors, dequantized from the files, with no engine involved."""

    site: str
    # The files' answers against the reference's, or None if they could not be dequantized.
    score: ProbeScore | None
    missing: list[str] = []
    # The same with no input clipped, where it has a static activation scale.
    unclipped: ProbeScore | None = None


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


class Routing(Record):
    layer: int
    experts: int
    agreement: float
    unreached: list[int]


class Speculation(Record):
    """For each built-in chat: the draft tokens that were accepted, and the steps that drafted."""

    flags: list[str]
    draft_tokens: int
    accepted: list[int]
    steps: list[int]


class AuxiliaryScore(Record):
    """A projection that no prompt ran, dequantized from these tensors."""

    tensors: list[str]
    score: ProbeScore


class Trace(Record):
    """One of the worst prompts, followed through the layers."""

    prompt: int
    text: list[str]
    # [layer][token]
    own_error: list[list[float]]
    drift: list[list[float]]
    # For each token: the layer with most own error, and there its worst channels and their shares.
    worst_layers: list[int]
    channels: dict[int, list[tuple[int, float]]] = {}
    # By the position of a badly predicted token, the worst first: the layer where that sets in.
    partings: dict[int, int] = {}


class Measurements(Record):
    """All that was measured on QUANT."""

    engine: EngineInfo
    answers: list[Answer] = []
    # It has no chat template, so it continued its chats as text.
    is_base_model: bool = False
    # Prompts that QUANT's own tokenizer and template encode differently.
    reencoded_prompts: list[int] = []
    scores: list[TokenScores] = []
    spellings: dict[int, str] = {}
    ranges: list[Range] = []
    basis: Basis | None = None
    norms: list[NormChange] = []
    probes: list[Probe] = []
    # site: why a norm or projection that is there could not be probed
    unprobed: dict[str, str] = {}
    expert_probes: dict[str, Deviation] = {}
    # Their projections, from the files. A pair that smoothing has tied goes by its expert's site.
    expert_files: dict[str, ProbeScore] = {}
    side_files: dict[str, AuxiliaryScore] = {}
    stored: list[StoredCheck] = []
    drift: dict[str, Deviation] = {}
    own_error: dict[str, Deviation] = {}
    # Each replayed sequence's tokens, and by layer the errors of those sequences end to end.
    replayed_text: list[list[str]] = []
    token_drift: dict[int, list[float]] = {}
    token_own_error: dict[int, list[float]] = {}
    # By layer: the channels with most of its own error, each with its share.
    worst_channels: dict[int, list[tuple[int, float]]] = {}
    # How far each layer's own error moves the stream, and the KL that goes when it is undone.
    stream_error: dict[int, float] = {}
    kl_effect: dict[int, float] = {}
    traces: list[Trace] = []
    decode: list[DecodeRun] = []
    # Mean KL on the replayed sequences with exact int8 sums, and in vLLM's own kernel.
    int8_kernel_kl: tuple[float, float] | None = None
    routing: list[Routing] = []
    speculation: Speculation | None = None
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
