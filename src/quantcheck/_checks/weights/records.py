"""What QUANT's files hold, against the reference's."""

from typing import Literal

from quantcheck._schema.measurements import Record

# What has become of some weights: all zero, a multiple of the reference's, or something else.
Change = Literal["non-finite", "zeroed", "gain", "differs"]
Side = Literal["rows", "columns"]


class Span(Record):
    """Some of a matrix's rows or columns."""

    count: int
    # The first few runs of neighbours, each as (start, stop).
    runs: list[tuple[int, int]]

    def is_in_groups_of(self, width: int) -> bool:
        return not any(end % width for run in self.runs for end in run)


class Place(Record):
    """Weights that are further from the reference's than quantizing explains."""

    # None stands for all of them.
    rows: Span | None = None
    columns: Span | None = None
    change: Change
    # The multiple of the reference's weights that fits them best.
    gain: float
    # The RMS of their error, over the RMS of the reference's weights.
    error: float


class Errors(Record):
    """How a dequantized matrix differs from the reference's, in QUANT's basis."""

    # Relative error, and the typical row's multiple of the reference's.
    error: float = 0.0
    gain: float = 1.0
    # The other figures are taken with that gain divided out. This is the relative error then.
    residual: float = 0.0
    # The typical column's error, as a multiple of what rounding to nearest gives.
    coarseness: float = 1.0
    # The same for the best few columns. GPTQ's first ones have little more than rounding's error.
    finest: float = 1.0
    # Most rows, or most columns, are as rounding to nearest leaves them.
    is_nearest: bool = True
    # No column is within half a step, and some weights are over a whole step off. GPTQ rounds
    # its first column to nearest, and AutoRound moves no weight that far.
    excludes_calibration: bool = False
    # The weights of each group are all off to one side, as under wrong zero points.
    is_offset: bool = False
    # The share of its weights that lie over a step outside their scale's range.
    clipped: float = 0.0
    # Set if the matrix as a whole is not the reference's. Only `error` and `gain` then hold.
    lost: Change | None = None
    # Of a lost matrix: it has the sizes that a permutation or rotation of the other side keeps.
    kept_sizes: tuple[Side, ...] = ()
    # Nearly half of almost every row is zeros.
    is_sparse: bool = False
    # Weights that are too far off for rounding to nearest.
    strays: Place | None = None
    # Weights that are too far off for calibration too.
    outliers: Place | None = None
    # Whole columns of zeros, where the reference's would not have rounded to zero.
    zeroed: Place | None = None
    # The reference's are well above the step in those columns.
    has_zeroed_much: bool = False
    # Many of these are each their own multiple of the reference's, as after smoothing.
    rescaled: Side | None = None


class Matrix(Errors):
    """One of QUANT's matrices, with its errors."""

    # The module that stores it, and the matrix's site. Stacked experts share a module.
    module: str
    site: str
    # The tensors that it was read from.
    tensors: list[str] = []
    shape: tuple[int, int]
    # The number format, as (kind, bits), and the inputs that share a scale of their row's own.
    numbers: tuple[Literal["int", "float"], int]
    group: int | None = None
    # The norm's module, and the projection's site, that smoothing has moved factors to or from.
    norm: str | None = None
    partner: str | None = None
    # The side that it shares with its partner.
    shared_side: Side = "rows"
    # It is the reference's without the factors from `norm`, which others that read it have.
    is_uncompensated: bool = False
    # The reference's was changed in any way, or rotated, to bring it into QUANT's basis.
    is_moved: bool = False
    is_rotated: bool = False
    # Nothing in the reference could keep the inputs of its `zeroed` columns at zero.
    has_live_inputs: bool = True


class ChangedTensor(Record):
    """An unquantized tensor that is no matrix, and has changed in a way that nothing undoes."""

    name: str
    site: str
    elements: int
    # Relative error, and the flat index of the element that is furthest off.
    error: float
    worst: int


TOO_LARGE = "they would not fit in this machine's memory"


class Skipped(Record):
    """One of QUANT's modules or tensors that could not be compared."""

    name: str
    site: str
    reason: str


class Comparison(Record):
    is_made: bool = False
    # Why it was not made, if there was a reference to make it with.
    why_not: str | None = None
    # The reference is a recording, so the errors are estimates.
    is_sketched: bool = False
    matrices: list[Matrix] = []
    changed: list[ChangedTensor] = []
    # The names of the other tensors that are the reference's, in QUANT's basis.
    matching: list[str] = []
    # The tensors of any kind that equal the reference's, or that rounded to another 16-bit float.
    unchanged: list[str] = []
    # The text of tokens whose rows of the embedding or lm_head are off.
    tokens: dict[int, str] = {}
    skipped: list[Skipped] = []
    # QUANT's residual stream is rotated or rescaled, or its config declares rotations.
    is_rebased: bool = False
