"""The reference's side of the comparison: its own weights, or a recording's sketches of them."""

from functools import partial
from typing import Protocol

from torch import Tensor

from quantcheck._checkpoint.files import Checkpoint
from quantcheck._checkpoint.grids import Grid
from quantcheck._checkpoint.headers import read_header
from quantcheck._checkpoint.mapped import mapped_tensor
from quantcheck._checks.weights import sketches
from quantcheck._checks.weights.exact import ExactPair
from quantcheck._checks.weights.frames import Frame
from quantcheck._checks.weights.matrices import Shape, Weights
from quantcheck._checks.weights.records import Errors
from quantcheck._checks.weights.sketched import SketchedPair
from quantcheck._checks.weights.smoothing import Gains
from quantcheck._errors import blaming_the_reference
from quantcheck._schema import sites

Dequantized = tuple[Tensor, Grid]


class Compared(Protocol):
    """QUANT's matrix [outputs, inputs] with what is known of the reference's."""

    @property
    def actual(self) -> Tensor: ...

    @property
    def grid(self) -> Grid: ...

    def samples(self, frame: Frame) -> tuple[Tensor, Tensor]:
        """A few of QUANT's rows, or sums of rows, and what they should be in this frame."""

    def along_stream(self, *, writes: bool) -> tuple[Tensor, Tensor]:
        """Vectors [N, H] of QUANT's and the reference's that lie along the residual stream."""

    def whole(self, frame: Frame) -> Tensor | None:
        """All of the reference's matrix in this frame, unless it is only sketched."""

    def row_sizes(self) -> Tensor:
        """The norm of each of the reference's rows."""

    def row_gains(self, frame: Frame) -> Gains: ...

    def column_gains(self, frame: Frame) -> Gains: ...

    def errors(self, frame: Frame) -> Errors: ...


class Reference:
    """A reference whose weights are on this machine. All keys are those of its `weights`."""

    def __init__(self, checkpoint: Checkpoint) -> None:
        self.weights = Weights(checkpoint)

    def shape(self, key: str) -> Shape | None:
        return self.weights.shape(self.weights.matrices[key])

    def tensor(self, key: str) -> Tensor:
        """A tensor that is no matrix."""
        with blaming_the_reference():
            return self.weights.tensor(self.weights.others[key])

    def embedding_sample(self) -> Tensor:
        """The rows of the embedding that `sketches.embedding_sample` chooses."""
        (table,) = self._read([sites.EMBEDDING])
        assert table is not None
        return table[0][sketches.embedding_sample(*table[0].shape)]

    def compared(self, keys: list[str], ours: list[Dequantized | None]) -> list[Compared | None]:
        """Pair QUANT's matrices with the reference's. Either may lack a vocabulary's last rows."""
        found: list[Compared | None] = []
        for our, their in zip(ours, self._read(keys), strict=True):
            if our and their:
                rows = slice(min(len(our[0]), len(their[0])))
                (actual, grid), (weight, own_grid) = (_cut(one, rows) for one in (our, their))
                found.append(ExactPair(actual, grid, weight, own_grid))
            else:
                found.append(None)
        return found

    def _read(self, keys: list[str]) -> list[Dequantized | None]:
        with blaming_the_reference():
            shapes = [self.shape(key) or (0, 0) for key in keys]
            matrices = (self.weights.matrices[key] for key in keys)
            return self.weights.read(list(zip(matrices, shapes, strict=True)))


class SketchedReference(Reference):
    """A recording, which has the reference's headers and sketches of its tensors."""

    def __init__(self, checkpoint: Checkpoint) -> None:
        super().__init__(checkpoint)
        assert checkpoint.sketches is not None
        with blaming_the_reference():
            read = partial(checkpoint.read, checkpoint.sketches)
            self._stored = read_header(checkpoint.sketches, read)

    def shape(self, key: str) -> Shape | None:
        if sketches.ROWS + key not in self._stored:
            return None
        rows, columns = (self._stored[side + key] for side in (sketches.ROWS, sketches.COLUMNS))
        return rows.shape[0], columns.shape[0]

    def tensor(self, key: str) -> Tensor:
        return self._sketch(sketches.WHOLE + key)

    def embedding_sample(self) -> Tensor:
        return self._sketch(sketches.EMBEDDING_SAMPLE)

    def compared(self, keys: list[str], ours: list[Dequantized | None]) -> list[Compared | None]:
        return [our and self._paired(key, our) for key, our in zip(keys, ours, strict=True)]

    def _paired(self, key: str, ours: Dequantized) -> Compared:
        rows = self._sketch(sketches.ROWS + key).float()
        actual, grid = _cut(ours, slice(len(rows)))
        is_whole, rounding = len(actual) == len(rows), sketches.ROUNDING + key
        return SketchedPair(
            actual,
            grid,
            rows[: len(actual)],
            self._sketch(sketches.COLUMNS + key).float() if is_whole else None,
            float(self._sketch(rounding)) if rounding in self._stored else 0.0,
            key == sites.EMBEDDING,
        )

    def _sketch(self, name: str) -> Tensor:
        with blaming_the_reference():
            return mapped_tensor(self._stored[name])


def reference_of(checkpoint: Checkpoint) -> Reference:
    return SketchedReference(checkpoint) if checkpoint.sketches else Reference(checkpoint)


def _cut(matrix: Dequantized, rows: slice) -> Dequantized:
    return matrix[0][rows], matrix[1].of_rows(rows)
