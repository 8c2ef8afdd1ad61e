"""One layer's matrices, a block at a time: find the frame of each, and measure it there."""

import math
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from quantcheck import _thresholds as thresholds
from quantcheck._checkpoint.fusion import fused_name
from quantcheck._checks.weights.chunks import share
from quantcheck._checks.weights.frames import (
    WRITER,
    Frame,
    distance,
    misfit,
    with_online_rotations,
)
from quantcheck._checks.weights.models import Models
from quantcheck._checks.weights.pairing import UNREADABLE, Layer, MatrixPair
from quantcheck._checks.weights.records import Errors, Matrix, Skipped
from quantcheck._checks.weights.references import Compared
from quantcheck._checks.weights.smoothing import Gains, can_produce, head_rotations, moved_factors
from quantcheck._schema import sites

_UNALIGNED = 1 - thresholds.ALIGNED_COSINE**2
# A squared error that 16-bit rounding could give.
_LEAST_ERROR = thresholds.DTYPE_ROUNDING**2
# Activations that are zero for no input but zero. ReLU is not one, and GELU underflows.
_NEVER_ZERO = ("silu", "swish")


@dataclass(slots=True)
class _Member:
    """One matrix of a block, and the frame that has been found for it so far."""

    pair: MatrixPair
    matrix: Compared
    frame: Frame
    partner: str | None = None

    def misfit(self, frame: Frame | None = None) -> float:
        return misfit(*self.matrix.samples(frame or self.frame))


class LayerMatrices:
    """Measures a layer's blocks, and remembers the frames that its other tensors must follow."""

    def __init__(self, models: Models, layer: Layer) -> None:
        self._models, self._layer = models, layer
        self._norms = models.norms(layer, models.stream)
        # The frame of the matrices that read one input, by `_input_of`.
        self._shared: dict[tuple[str, int], Frame] = {}
        experts = (sites.expert_of(pair.site) for pair in layer.pairs)
        self._moe_blocks = {sites.parent_of(expert[0]) for expert in experts if expert}
        # By module: the frame that each was measured in, and whether it is of a smoothed pair.
        self.frames: dict[str, Frame] = {}
        self.smoothed: set[str] = set()

    def measure(self, block: list[MatrixPair]) -> tuple[list[Matrix], list[Skipped]]:
        members, skipped = [], []
        for pair, matrix in zip(block, self._models.read(block), strict=True):
            if matrix is None:
                skipped.append(Skipped(name=pair.ours.module, site=pair.site, reason=UNREADABLE))
            else:
                members.append(_Member(pair, matrix, Frame()))
        readers: dict[tuple[str, int], list[_Member]] = defaultdict(list)
        for member in members:
            readers[self._input_of(member.pair)].append(member)
        for key, siblings in readers.items():
            self._find_frames(key, siblings)
        errors = self._measure_pairs(members)
        found = [self._record(member, errors.get(member.pair.site), members) for member in members]
        return found, skipped

    def _input_of(self, pair: MatrixPair) -> tuple[str, int]:
        """A key that the projections which read the same input share.

        Those of one block that read the residual stream do, as do a router and its experts.
        """
        inputs = pair.shape[1]
        if not WRITER.fullmatch(pair.role):
            for block in self._moe_blocks:
                is_expert = sites.expert_of(pair.site) is not None
                if sites.is_within(pair.site, block) and (is_expert or "." in block):
                    return block, inputs
            block, is_wide = sites.parent_of(pair.site), inputs == self._models.hidden_size
            # Latent attention's second projections read a norm of their own.
            is_first = not pair.role.endswith("_b_proj") and sites.layer_of(block) is not None
            if is_wide and is_first and "." in block:
                return block, inputs
        expert = sites.expert_of(pair.site)
        return fused_name(f"{expert[0]}.{pair.role}" if expert else pair.site), inputs

    def _find_frames(self, key: tuple[str, int], siblings: list[_Member]) -> None:
        """Choose the frame of projections that read one input. If any follows a norm, all must."""
        frame, models = self._shared.get(key), self._models
        if frame is None or (frame.norm is None and self._norms):
            tried = models.frames(siblings[0].pair, self._norms, models.stream)
            # The angle ignores factors on rows, and the distance sees one that all columns share.
            frame = self._shared[key] = (
                _better_frame(tried, siblings, misfit, thresholds.CLOSER_ANGLE)
                or _better_frame(tried, siblings, distance, 1.0)
                or tried[0]
            )
        for member in siblings:
            member.frame = frame
            is_online = models.ours.format.has_online_rotation(member.pair.ours.module)
            if is_online and member.pair.site != sites.EMBEDDING:
                tried = with_online_rotations(frame, member.pair.shape, models.online_rotations)
                member.frame = min(tried, key=member.misfit)

    def _measure_pairs(self, members: list[_Member]) -> dict[str, Errors]:
        """Undo what was moved between producers and writers. Return any errors measured so far."""
        errors: dict[str, Errors] = {}
        for writer in (member for member in members if WRITER.fullmatch(member.pair.role)):
            producers = [
                member
                for member in members
                if can_produce(member.pair.role)
                and not member.partner
                and not (member.frame.rows.rotates or writer.frame.columns.rotates)
            ]
            if not producers or any(self._undo_head_rotation(one, writer) for one in producers):
                continue
            # Most recipes move many factors, which a sample shows. A few show only as faults.
            columns = Gains.fitted(*(rows.T for rows in writer.matrix.samples(writer.frame)))
            if share(columns.is_moved) < thresholds.SMOOTHED_SHARE:
                found = errors[writer.pair.site] = writer.matrix.errors(writer.frame)
                is_odd = (
                    found.strays
                    or found.outliers
                    or found.coarseness > thresholds.COARSE_THROUGHOUT
                )
                if not (is_odd or abs(found.gain - 1) > thresholds.NEAREST_GAIN_SHIFT[0]):
                    continue
            if any(self._undo_smoothing(producer, writer) for producer in producers):
                errors.pop(writer.pair.site, None)
        return errors

    def _undo_smoothing(self, producer: _Member, writer: _Member) -> bool:
        rows = producer.matrix.row_gains(producer.frame)
        factors = moved_factors(rows, writer.matrix.column_gains(writer.frame), self._models.heads)
        if factors is None:
            return False
        first, second = producer.frame, writer.frame
        slack = first.slack + factors.slack.median()
        producer.frame = replace(first, rows=first.rows.then(factors.rows), slack=slack)
        columns = second.columns.then(factors.columns)
        writer.frame = replace(second, columns=columns, slack=second.slack + factors.slack)
        producer.partner, writer.partner = writer.pair.site, producer.pair.site
        self.smoothed.add(producer.pair.ours.module)
        return True

    def _undo_head_rotation(self, producer: _Member, writer: _Member) -> bool:
        """Solve a rotation within v_proj's heads, and take it if v_proj then fits closely."""
        heads, outputs, inputs = self._models.heads, producer.pair.shape[0], writer.pair.shape[1]
        size = inputs // heads.queries
        if not self._models.is_rebased or outputs != size * heads.keys or inputs % outputs:
            return False
        if min(producer.misfit(), writer.misfit()) < _UNALIGNED:
            return False
        if (expected := producer.matrix.whole(producer.frame)) is None:
            return False
        rotations = head_rotations(producer.matrix.actual, expected, size)
        first = replace(producer.frame, rows=producer.frame.rows.then(rotations))
        if producer.misfit(first) > thresholds.CLOSE_MISFIT:
            return False
        shared = rotations.repeat_interleave(inputs // outputs, dim=0)
        producer.frame = first
        writer.frame = replace(writer.frame, columns=writer.frame.columns.then(shared))
        producer.partner, writer.partner = writer.pair.site, producer.pair.site
        return True

    def _record(self, member: _Member, errors: Errors | None, block: list[_Member]) -> Matrix:
        pair, frame, grid = member.pair, member.frame, member.matrix.grid
        errors = errors or member.matrix.errors(frame)
        self.frames[pair.ours.module] = frame
        is_grouped = grid.has_row_scales and grid.width < pair.shape[1] and grid.order is None
        return Matrix(
            **errors.model_dump(exclude_defaults=True),
            module=pair.ours.module,
            site=pair.site,
            tensors=list(pair.ours.names.values()),
            shape=pair.shape,
            numbers=(grid.kind, grid.bits),
            group=grid.width if is_grouped else None,
            norm=frame.norm.name.rpartition(".")[0] if frame.norm else None,
            partner=member.partner,
            shared_side="columns" if WRITER.fullmatch(pair.role) else "rows",
            is_uncompensated=_is_uncompensated(member, errors),
            is_moved=not frame.is_identity,
            is_rotated=frame.rotates,
            has_live_inputs=self._has_live_inputs(member, errors, block),
        )

    def _has_live_inputs(self, member: _Member, errors: Errors, block: list[_Member]) -> bool:
        """Whether the reference gives some zeroed column an input that is not always zero."""
        if errors.zeroed is None or errors.zeroed.columns is None:
            return True
        models, inputs = self._models, member.pair.shape[1]
        is_writer, config = WRITER.fullmatch(member.pair.role), models.ours.checkpoint.text_config
        is_attention = "att" in sites.parent_of(member.pair.site).rpartition(".")[2]
        runs = errors.zeroed.columns.runs
        # Calibration may find a neuron that never fires, but hardly many of them side by side.
        are_scattered = max(stop - start for start, stop in runs) < thresholds.COLUMN_RUN
        may_not_fire = (
            is_writer and not is_attention and config.get("hidden_act") not in _NEVER_ZERO
        )
        if may_not_fire and are_scattered and not errors.is_nearest:
            return False
        if is_writer:
            sources = [other.matrix.row_sizes() for other in block if other is not member]
        else:
            vectors = map(models.reference.tensor, self._layer.tensors.values())
            sources = [vector.float().abs() for vector in vectors if vector.ndim == 1]
        is_live = torch.ones(inputs, dtype=torch.bool)
        for sizes in (sizes for sizes in sources if len(sizes) == inputs):
            is_live &= sizes > thresholds.SILENT_INPUT * sizes.median()
        return any(is_live[start:stop].any() for start, stop in runs)


def _better_frame(
    tried: list[Frame],
    readers: list[_Member],
    error: Callable[[Tensor, Tensor], float],
    most: float,
) -> Frame | None:
    """The best frame, if for some reader it fits and leaves under `most` of the first's error."""
    if len(tried) == 1:
        return None
    shares = [math.inf] * len(tried)
    for reader in readers:
        errors = [error(*reader.matrix.samples(frame)) for frame in tried]
        for index, found in enumerate(errors):
            if found < _UNALIGNED:
                shares[index] = min(
                    shares[index], (found + _LEAST_ERROR) / (errors[0] + _LEAST_ERROR)
                )
        if min(shares) < thresholds.CLOSE_MISFIT:
            break
    return tried[shares.index(min(shares))] if min(shares) < most else None


def _is_uncompensated(member: _Member, errors: Errors) -> bool:
    """Whether a matrix is far closer to the reference's without its norm's factors than with."""
    frame = member.frame
    if frame.norm is None or frame.rotates or errors.error < thresholds.TENSOR_DRIFT:
        return False
    with_norm, without = (
        distance(*member.matrix.samples(one)) for one in (frame, Frame(rows=frame.rows))
    )
    return without < thresholds.UNCOMPENSATED_SHARE * min(with_norm, thresholds.CLOSE_MISFIT)
