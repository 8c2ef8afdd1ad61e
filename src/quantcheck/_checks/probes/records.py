"""What the probes measured."""

from typing import Literal

from quantcheck._schema.measurements import (
    ProbeScore,
    Record,
)


class PairProbe(Record):
    """A projection fed by its producer: v into o, up into down."""

    producer: str
    score: ProbeScore
    # The cosine between the two projections' errors: near 0 if independent, -1 if they cancel.
    cancellation: float


class QuietBand(Record):
    """The band of input channels that a projection attenuates most, in QUANT's own basis."""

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
    # How much larger rounding error is, relative to the output, on probe noise and real inputs than
    # on white noise. Rotation raises it: outlier inputs that small weights ignored are spread out.
    amplification: float = 1.0
    real_amplification: float = 1.0


class NormChange(Record):
    site: str
    error: float
    gain: float


class Basis(Record):
    """How QUANT's residual stream relates to the reference's, judged by their embeddings."""

    kind: Literal["same", "rescaled", "rotated"] = "same"
    scale: float = 1.0
    # How much the quantizer changed the embedding, and a tied `lm_head`, by centring its rows.
    centring: float = 0.0
    embedding_error: float = 0.0
    embedding_gain: float = 1.0
    worst_row_error: float = 0.0


class StoredCheck(Record):
    """A projection's tensors, dequantized from the files, with no engine involved."""

    site: str
    # The dequantized weights' outputs against the reference's. None if they could not be read.
    score: ProbeScore | None
    missing: list[str] = []
    # The same with no input clipped, where it has a static activation scale.
    unclipped: ProbeScore | None = None


class ProbesRecord(Record):
    basis: Basis | None = None
    norms: list[NormChange] = []
    probes: list[Probe] = []
    # By site: why a norm or projection that is there could not be probed.
    unprobed: dict[str, str] = {}
    stored: list[StoredCheck] = []
