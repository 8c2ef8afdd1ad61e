"""The JSON report. docs/report.md describes it; keys may be added, never changed or removed."""

import math
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, BaseModel, ConfigDict, Field, model_validator

from quantcheck._engines.registry import capabilities_of

FORMAT_VERSION = 1

Verdict = Literal["pass", "warn", "inconclusive", "fail"]
Severity = Literal["info", "warn", "fail"]
Status = Literal["ran", "skipped", "not-applicable"]
Scoring = Literal["prompt_logprobs", "echo", "generated"]


def _strict(value: Any) -> Any:
    """Strict JSON has no NaN or infinity: they become null."""
    if isinstance(value, dict):
        return {key: _strict(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_strict(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value


def _strict_series(values: list[float | None]) -> list[float | None]:
    return [value if value is not None and math.isfinite(value) else None for value in values]


Series = Annotated[list[float | None], AfterValidator(_strict_series)]
Figure = Annotated[float | None, AfterValidator(_strict)]
Facts = Annotated[dict[str, Any], AfterValidator(_strict)]


class _Entry(BaseModel):
    # Keys from a later release survive loading and saving.
    model_config = ConfigDict(extra="allow", frozen=True)


class Location(_Entry):
    layer: int | None
    module: str


class Finding(_Entry):
    code: str
    severity: Severity
    message: str
    fix: str
    location: Location | None = None
    evidence: Facts = {}
    caused_by: int | None = None
    allowed: bool = False
    # The share of the model's loss that a defect can account for, where that is known.
    loss_share: Figure = None
    # The command that repairs it, if one does.
    repair: str | None = None


class Check(_Entry):
    name: str
    status: Status
    reason: str | None = None
    allowed: bool = False


class Uncovered(_Entry):
    modules: list[str]
    tensors: int
    reason: str


class Coverage(_Entry):
    """Each of QUANT's tensors, counted once."""

    tensors: int
    measured: int
    unchanged: int
    uncovered: list[Uncovered] = []


class Quantization(_Entry):
    """How many of QUANT's parameters are stored in one scheme."""

    scheme: str
    parameters: int


class Slice(_Entry):
    """Mean KL over a part of the scored tokens."""

    name: str
    tokens: int
    kl_mean: Figure
    kl_rtn: Figure = None
    # The p-value that its KL is no more than a warning allows over `kl_rtn`, with no correction.
    p_above_rtn: Figure = None


class Excess(_Entry):
    """A kind of projection whose squared error on real inputs is `ratio` times RTN's."""

    name: str
    ratio: Figure
    # The costliest first.
    modules: list[str] = Field(min_length=1)


class Rtn(_Entry):
    """How the RTN baseline came about."""

    # Why there is none.
    reason: str | None = None
    # The scheme that stood in for QUANT's, if that is unknown or has under 4 bits.
    scheme: str | None = None
    by_part: dict[str, Figure] = {}
    # The p-value that mean KL is no more than the baseline.
    p_above: Figure = None
    excess: list[Excess] = []


class Logits(_Entry):
    tokens: int
    kl_mean: Figure
    kl_p99: Figure
    top1_agreement: Figure
    perplexity_reference: Figure
    perplexity_quantized: Figure
    kl_interval: tuple[Figure, Figure] = (None, None)
    top1_interval: tuple[Figure, Figure] = (None, None)
    kl_median: Figure = None
    kl_p999: Figure = None
    kl_max: Figure = None
    confident_flips: Figure = None
    kl_rtn: Figure = None
    rtn: Rtn | None = None
    kl_answers: Figure = None
    kl_decode: Figure = None
    kl_floor: Figure = None
    # If false, KL and QUANT's entropy are estimated from a server's top tokens.
    is_exact: bool = True
    kl_lower_bound: Figure = None
    entropy_reference: Figure = None
    entropy_quantized: Figure = None
    by_kind: list[Slice] = []
    by_position: list[Slice] = []


class _Activations(_Entry):
    drift: Figure
    own_error: Figure
    absmax: Figure
    absmax_reference: Figure = None
    non_finite: int = 0


class Channel(_Entry):
    """A channel of the residual stream, and its share of a layer's squared own error."""

    channel: int
    share: Figure


class Layer(_Activations):
    layer: int
    own_error_limit: Figure = None
    sublayers: Facts = {}
    kl_effect: Figure = None
    routing_agreement: Figure = None
    unreached_experts: list[int] = []
    worst_channels: list[Channel] = []


class End(_Activations):
    """The embedding, the final norm or `lm_head`; or a vision tower's block, or its connector."""

    module: str


class Module(_Entry):
    layer: int | None
    module: str
    scheme: str
    error: Figure
    expected_error: Figure
    gain: Figure


class PromptSummary(_Entry):
    kind: str
    text: str
    tokens: int = 0
    kl_mean: Figure = None
    # A hash of the whole prompt, so that two reports can be paired prompt by prompt.
    digest: str | None = None
    # It is one of the built-in traffic prompts, which stay out of mean KL.
    traffic: bool = False
    # Thumbnails of its images.
    images: list[Annotated[str, Field(pattern=r"^data:image/jpeg;base64,[\w+/=]*$")]] = []


# A model's likeliest next tokens, each with its probability.
Choices = list[tuple[str, Figure]]


class Tokens(_Entry):
    """One prompt's scored tokens. A column has an entry for each, or is empty if not measured."""

    prompt: int
    first_position: int
    text: list[str]
    kl: Series = []
    agrees: list[bool] = []
    entropy_reference: Series = []
    entropy_quantized: Series = []
    choices_reference: list[Choices] = []
    choices_quantized: list[Choices] = []

    @model_validator(mode="after")
    def _columns_line_up(self) -> Self:
        columns = (getattr(self, name) for name in Tokens.model_fields)
        if {len(column) for column in columns if isinstance(column, list)} - {0, len(self.text)}:
            raise ValueError("its columns differ in length")
        return self


class Parting(_Entry):
    """The layer at which QUANT's prediction for one position diverges from the reference's."""

    position: int
    layer: int


class Replay(_Entry):
    """The start of a prompt's sequence, with its errors by [layer][token]."""

    prompt: int
    text: list[str]
    own_error: list[Series] = []
    drift: list[Series] = []
    # Only a trace has the rest. For each token: its worst layer, and the worst channels there.
    worst_layers: list[int] = []
    channels: list[list[tuple[int, Figure]]] = []
    partings: list[Parting] = []

    @model_validator(mode="after")
    def _rows_line_up(self) -> Self:
        if any(len(row) != len(self.text) for row in (*self.own_error, *self.drift)) or len(
            self.worst_layers
        ) != len(self.channels):
            raise ValueError("its rows differ in length")
        return self


class Text(_Entry):
    text: str
    tokens: int
    stopped: bool
    symptoms: list[str]
    # How many tool calls a server's parser took out of it. None if no parser looked for any.
    parsed_calls: int | None = None


class Generation(_Entry):
    prompt: int
    sampled: bool
    reference: Text | None
    quantized: Text


class Behaviour(_Entry):
    """How often each model finishes a structure that it began, such as a thinking block."""

    name: str
    reference_begun: int | None = None
    reference_sound: int | None = None
    quantized_begun: int
    quantized_sound: int


class Acceptance(_Entry):
    """Speculative decoding's acceptance rate, with `draft_tokens` drafted at each step."""

    draft_tokens: int
    quantized: Figure
    reference: Figure = None


class Task(_Entry):
    """One metric of an lm-eval task or group, for both models on the same items."""

    name: str
    metric: str
    items: int
    reference: Figure
    quantized: Figure
    recovery: Figure
    recovery_interval: tuple[Figure, Figure] = (None, None)
    # The items on which QUANT did worse and better. None for a metric of the whole corpus.
    lost: int | None = None
    gained: int | None = None
    # The one-sided p-value that QUANT is no worse, with no correction.
    p_worse: Figure = None
    # The reference is no better than a guess, so the row is not judged.
    at_chance: bool = False


class Parallel(_Entry):
    """Whether the files can be split over this many ranks."""

    tensor_parallel_size: int
    expert_parallel: bool
    works: bool
    reason: str | None = None


class Condition(_Entry):
    """A server against itself, under one condition of serving."""

    name: str
    requests: int
    kl: Figure
    limit: Figure


class Recall(_Entry):
    """Whether each model completes a passphrase at this position. None is neither, or unknown."""

    position: int
    reference: bool | None = None
    quantized: bool | None


class Context(_Entry):
    """How far into its context a model was checked, in tokens."""

    checked: int
    limit: int | None = None
    # The first position at which it was seen to go wrong.
    diverges_from: int | None = None
    recalls: list[Recall] = []


class Streaming(_Entry):
    """A server's streamed answers against its unstreamed ones."""

    prompts: int
    # On how many it gave one answer to the same unstreamed request each time.
    repeatable: int
    diverging: int


class SoakCounts(BaseModel):
    """What came of a soak's requests."""

    asked: int = 0
    sent: int = 0
    # Streams that were cancelled on purpose, and requests that the server refused or withheld.
    cancelled: int = 0
    unanswered: int = 0
    garbage: int = 0
    errors: int = 0
    # Loops, and the other symptoms that a healthy model has now and then.
    loops: int = 0
    # The requests that were sent one at a time to judge the loops, and how many looped.
    control: int = 0
    control_loops: int = 0
    # The file of the bad requests.
    saved: str | None = None


class Soak(_Entry, SoakCounts):
    # Of garbage and errors among the judged requests, with its one-sided 95% upper bound.
    rate: Figure = None
    rate_bound: Figure = None


class ServerSummary(_Entry):
    # The release and the checkpoint that the server reports.
    version: str | None = None
    root: str | None = None
    requests: int = 0
    scoring: str | None = None
    top_tokens: int = 0
    # Of the greedy answers: the share that equal the reference's, and how much of each does.
    same_answers: Figure = None
    shared_start: Figure = None
    conditions: list[Condition] = []


class Change(_Entry):
    # The code of the finding that called for it.
    finding: str
    change: str
    modules: list[str] = []


class Unrepaired(_Entry):
    finding: str
    reason: str


class Sensitivity(_Entry):
    """Modules that can only be in 16 bits together, and the KL that their rounding costs."""

    modules: list[str]
    added_bytes: int
    effect: Figure


class CurvePoint(_Entry):
    """Mean KL with the first `groups` of the ranking in 16 bits."""

    groups: int
    added_bytes: int
    kl: Figure
    kl_choosing: Figure
    kl_confirming: Figure


class Repair(_Entry):
    out: str | None = None
    changes: list[Change] = []
    unmended: list[Unrepaired] = []
    ranking: list[Sensitivity] = []
    steps: list[CurvePoint] = []
    # How many of the ranking were kept in 16 bits, and their modules.
    groups: int = 0
    kept: list[str] = []
    # By quantizer: the argument that makes the same choice.
    ignore: dict[str, str] = {}


class Model(_Entry):
    source: str
    revision: str | None = None
    files: dict[str, str] = {}
    weight_bytes: int | None = None
    flags: list[str] = []
    dtype: str | None = None
    implementation: str | None = None
    # For a reference: the engine, with its version, and the device that made its recording.
    engine: str | None = None
    device: str | None = None
    # The reference ran with disk offload.
    streamed: bool = False


class Run(_Entry):
    quantcheck: str
    created: str
    reference: Model | None = None
    quantized: Model
    format: str | None = None
    prompts: Facts = {}
    # The names and paths that `--tasks` gave.
    tasks: list[str] = []
    engine: str
    version: str | None = None
    device: str | None = None
    dtype: str | None = None
    kv_cache_dtype: str | None = None
    kernels: list[str] = []
    emulated: list[str] = []
    basis: str | None = None
    reference_cached: bool = False
    strict: bool = False
    max_kl: float | None = None
    allow: list[str] = []
    # Those three and every other option of the gate that was set, by their Python keywords.
    gate: Facts | None = None
    # The policy file that was applied.
    policy: str | None = None
    # From `judge`: the run's own gate, if this one differs.
    original_gate: Facts | None = None
    # From `judge`: a policy that was found and would have changed the gate, but was not named.
    unapplied_policy: str | None = None
    seconds: float = 0.0
    # The argv of a command that repeats the run.
    command: list[str] = []
    # Parts of the checkpoint that no prompt ran, such as an audio tower.
    not_exercised: list[str] = []
    # The vLLM release that lint's rules were applied for.
    vllm_version: str | None = None

    @property
    def is_of_server(self) -> bool:
        return capabilities_of(self.engine).is_remote


class Results(_Entry):
    """A whole report, as it is stored."""

    format_version: int = FORMAT_VERSION
    command: str
    verdict: Verdict
    first_divergent: Location | None = None
    findings: list[Finding] = []
    # The `loss-sources` note. It is among the findings only where the loss calls for advice.
    loss_sources: Finding | None = None
    logits: Logits | None = None
    tasks: list[Task] = []
    layers: list[Layer] = []
    ends: list[End] = []
    tower: list[End] = []
    modules: list[Module] = []
    prompts: list[PromptSummary] = []
    generations: list[Generation] = []
    behaviours: list[Behaviour] = []
    speculation: Acceptance | None = None
    context: Context | None = None
    server: ServerSummary | None = None
    streaming: Streaming | None = None
    soak: Soak | None = None
    repair: Repair | None = None
    parallel: list[Parallel] = []
    checks: list[Check] = []
    coverage: Coverage | None = None
    quantization: list[Quantization] = []
    run: Run
    tokens: list[Tokens] = []
    replays: list[Replay] = []
    traces: list[Replay] = []
