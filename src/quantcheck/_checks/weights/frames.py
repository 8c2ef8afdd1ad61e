"""The changes of basis that a recipe makes before it rounds.

Smoothing moves a factor for each channel from a norm, or from a projection's rows, into the
columns that read them. A rotation folds each norm into its readers, and rotates the residual
stream. Files don't say which projections read a norm, so each norm that fits is tried.
"""

import math
import re
from collections.abc import Iterator
from dataclasses import dataclass, field, replace

import torch
from torch import Tensor

from quantcheck import _thresholds as thresholds
from quantcheck._checks.weights.chunks import TINY, finite
from quantcheck._metrics.alignment import ResidualMap, centred

# The last projection of an attention block or an MLP.
WRITER = re.compile(r"(o|out|down|c)_?proj|.*fc_?2|dense(_4h_to_h)?|proj|wo|w2|output_linear")


@dataclass(frozen=True, slots=True)
class Axis:
    """What a recipe has done along one axis of a matrix, as steps in order.

    A step is a factor for each channel, [C] or [], or a rotation in blocks, [blocks or 1, B, B].
    """

    steps: tuple[Tensor, ...] = ()

    def then(self, step: Tensor) -> "Axis":
        return Axis((*self.steps, step))

    @property
    def rotates(self) -> bool:
        return any(step.ndim == 3 for step in self.steps)

    def factors(self, length: int) -> Tensor:
        """The product [length] of the steps that are factors."""
        factors = (step for step in self.steps if step.ndim < 3)
        return math.prod(factors, start=torch.ones(length))

    def __call__(self, vectors: Tensor) -> Tensor:
        """Take vectors [N, C] from the reference's basis into QUANT's."""
        vectors = vectors.float()
        for step in self.steps:
            if step.ndim < 3:
                vectors = vectors * step
            elif len(step) == 1:
                vectors = (vectors.unflatten(1, (-1, step.shape[1])) @ step[0]).flatten(1)
            else:
                blocks = vectors.unflatten(1, (len(step), -1))
                vectors = torch.einsum("nbi,bij->nbj", blocks, step).flatten(1)
        return vectors

    @property
    def dual(self) -> "Axis":
        """The map for vectors whose dot products with the mapped ones must stay as they were."""
        return Axis(tuple(step if step.ndim == 3 else _reciprocal(step) for step in self.steps))

    @property
    def transposed(self) -> "Axis":
        return Axis(tuple(step.mT if step.ndim == 3 else step for step in reversed(self.steps)))


@dataclass(frozen=True, slots=True)
class Norm:
    """A norm's stored weight in both models."""

    name: str
    ours: Tensor
    theirs: Tensor

    @property
    def is_faint(self) -> Tensor:
        """The channels that the reference all but silences."""
        return self.theirs.abs() < thresholds.SILENT_INPUT * self.theirs.abs().median()

    @property
    def has_lost_channels(self) -> bool:
        """Whether QUANT's is zero where no factor on a column could make up for that."""
        return bool(((self.ours == 0) & ~self.is_faint).any())


@dataclass(frozen=True, slots=True)
class Frame:
    """One way to carry a matrix [outputs, inputs] of the reference's into QUANT's basis."""

    rows: Axis = Axis()
    columns: Axis = Axis()
    # The norm that it reads, with the 1 that some norms add to their weight.
    norm: Norm | None = None
    is_centred: bool = False
    # The columns whose factor is unknown, since QUANT's norm gives them next to nothing.
    is_silent: Tensor | None = None
    # How far each column may be from what the recipe computed in 16 bits, over its size.
    slack: Tensor = field(default_factory=lambda: torch.tensor(thresholds.ARITHMETIC_SLACK))

    @property
    def is_identity(self) -> bool:
        return not (self.rows.steps or self.columns.steps)

    @property
    def rotates(self) -> bool:
        return self.rows.rotates or self.columns.rotates

    def along_columns(self, rows: Tensor) -> Tensor:
        """Carry some rows [N, inputs], or sums of rows, leaving out what mixes or scales rows."""
        return self.columns(centred(rows) if self.is_centred else rows)

    def __call__(self, weight: Tensor, rows: slice | Tensor = slice(None)) -> Tensor:
        """Some rows of the matrix in QUANT's basis, in float32."""
        if not self.rows.steps:
            return self.along_columns(weight[rows])
        if not self.rows.rotates:
            return self.along_columns(weight[rows]) * self.rows.factors(len(weight))[rows, None]
        chosen = torch.arange(len(weight))[rows]
        if len(chosen) == len(weight):
            return self.along_columns(self.rows(weight.T).T)
        picks = torch.nn.functional.one_hot(chosen, len(weight))
        return self.along_columns(self.rows.transposed(picks) @ weight.float())


def stream_axis(stream: ResidualMap, *, is_scaled: bool = True) -> Axis:
    """The residual stream's map as an axis. A norm takes out the scale, for what reads it."""
    axis = Axis() if stream.rotation is None else Axis((stream.rotation[None],))
    return axis.then(torch.tensor(stream.scale)) if is_scaled and stream.scale != 1 else axis


def frames(
    shape: tuple[int, int], role: str, norms: list[Norm], stream: ResidualMap, hidden_size: int
) -> Iterator[Frame]:
    """The frames that a projection of this shape could be in, the plainest first."""
    writes = stream_axis(stream)
    if shape[0] == hidden_size and WRITER.fullmatch(role) and writes.steps:
        yield Frame(rows=writes)
        return
    reads = stream_axis(stream, is_scaled=False) if shape[1] == hidden_size else Axis()
    # A rotation does not pass through a norm's weight, so that must have been folded in.
    if not (reads.steps and any(len(norm.ours) == hidden_size for norm in norms)):
        yield Frame(columns=reads)
    for norm in norms:
        if len(norm.ours) and shape[1] % len(norm.ours) == 0:
            # One norm may serve every head, or each of the patches that a merger joins.
            count = shape[1] // len(norm.ours)
            ours, theirs = norm.ours.repeat(count), norm.theirs.repeat(count)
            for offset in (0, 1):
                yield _through(Norm(norm.name, ours + offset, theirs + offset), offset, reads)


def _through(norm: Norm, offset: int, reads: Axis) -> Frame:
    inverse = _reciprocal(norm.ours)
    columns = Axis(
        (norm.theirs, *reads.steps, inverse) if reads.steps else (norm.theirs * inverse,)
    )
    rounding = ((norm.ours - offset).abs() + offset) / norm.ours.abs().clamp(min=TINY)
    slack = thresholds.ARITHMETIC_SLACK + (thresholds.DTYPE_ROUNDING * (1 + rounding)).clamp(max=1)
    is_unsure = thresholds.DTYPE_ROUNDING * rounding > thresholds.MOVED_FAR
    is_silent = (norm.ours == 0) | (norm.is_faint & is_unsure)
    if reads.steps or not is_silent.any():
        return Frame(columns=columns, norm=norm, slack=slack)
    columns = Axis((columns.steps[0].masked_fill(is_silent, 0),))
    return Frame(columns=columns, norm=norm, slack=slack, is_silent=is_silent)


def with_online_rotations(
    frame: Frame, shape: tuple[int, int], stored: list[Tensor]
) -> list[Frame]:
    """A frame with each choice of the `stored` rotations [B, B] on its inputs and its outputs."""

    def choices(axis: Axis, length: int) -> list[Axis]:
        return [axis, *(axis.then(one[None]) for one in stored if length % len(one) == 0)]

    return [
        replace(frame, rows=rows, columns=columns)
        for rows in choices(frame.rows, shape[0])
        for columns in choices(frame.columns, shape[1])
    ]


def misfit(actual: Tensor, expected: Tensor) -> float:
    """The typical row's squared sine to the reference's. No factor on a row changes it."""
    actual = finite(actual)
    # Columns that GPTQ has zeroed say nothing of the frame.
    expected = finite(expected).mul_(actual.abs().sum(0).sign_())
    sizes = expected.norm(dim=1)
    if not (is_live := sizes > 0).any():
        return float(actual.any())
    cosines = torch.linalg.vecdot(actual, expected) / (actual.norm(dim=1) * sizes).clamp(min=TINY)
    sines = (1 - cosines[is_live].square()).clamp_(min=0)
    # A mean tells two frames apart more finely than a median. The cap leaves out damaged rows.
    return float(sines.clamp(max=4 * float(sines.median())).mean())


def distance(actual: Tensor, expected: Tensor) -> float:
    """The squared error of some rows, over the squared size of QUANT's."""
    actual = finite(actual)
    return float((actual - finite(expected)).norm() / actual.norm().clamp(min=TINY)) ** 2


def _reciprocal(factors: Tensor) -> Tensor:
    return factors.reciprocal().nan_to_num(0, 0, 0)
