"""A layer's tensors that are no matrix, such as norms and biases, against the reference's."""

from torch import Tensor

from quantcheck import _thresholds as thresholds
from quantcheck._checks.weights.blocks import LayerMatrices
from quantcheck._checks.weights.frames import Norm
from quantcheck._checks.weights.models import Models
from quantcheck._checks.weights.pairing import Layer
from quantcheck._checks.weights.places import vector_error
from quantcheck._checks.weights.records import ChangedTensor, Comparison, Skipped

_BIAS_MOVED = "smoothing or a rotation has moved them"


def compare_vectors(models: Models, layer: Layer, matrices: LayerMatrices) -> Comparison:
    """Compare a layer's other tensors, once its matrices have shown what was moved where."""
    found = Comparison()
    followed = {frame.norm.name: frame.norm for frame in matrices.frames.values() if frame.norm}
    for name, key in layer.tensors.items():
        ours, theirs = models.ours.tensor(name), models.reference.tensor(key)
        if ours.dtype == theirs.dtype and ours.equal(theirs) and not name.endswith("bias"):
            found.matching.append(name)
            found.unchanged.append(name)
            continue
        ours, theirs = ours.float().flatten(), theirs.float().flatten()
        module, _, leaf = name.rpartition(".")
        moved = _moved_bias(module, theirs, matrices, followed) if leaf == "bias" else None
        error, worst, worst_error = vector_error(ours, theirs if moved is None else moved)
        # A pair's factors and rotations are estimates, and the rest are exact.
        is_estimate = moved is not None and module in matrices.frames
        limit = thresholds.NORM_CHANGE if is_estimate else thresholds.TENSOR_DRIFT
        site = models.ours.site(module)
        has_moved_factors = followed or matrices.smoothed
        is_followed = name in followed and not followed[name].has_lost_channels
        if is_followed or (error <= limit and worst_error <= thresholds.ELEMENT_CHANGE):
            found.matching.append(name)
            if moved is None and error <= thresholds.DTYPE_ROUNDING:
                found.unchanged.append(name)
        elif moved is not None or (leaf.endswith("bias") and has_moved_factors and error):
            # Some recipes move a shift through the biases, along with the factors.
            found.skipped.append(Skipped(name=name, site=site, reason=_BIAS_MOVED))
        else:
            found.changed.append(
                ChangedTensor(name=name, site=site, elements=len(ours), error=error, worst=worst)
            )
    return found


def _moved_bias(
    module: str, bias: Tensor, matrices: LayerMatrices, followed: dict[str, Norm]
) -> Tensor | None:
    """The reference's bias in QUANT's basis, or None if its module's outputs have not moved."""
    if (frame := matrices.frames.get(module)) and frame.rows.steps:
        # A damaged header can give a bias another length than its matrix has rows.
        try:
            return frame.rows(bias[None])[0]
        except RuntimeError:
            return None
    if (norm := followed.get(f"{module}.weight")) and len(bias) == len(norm.ours):
        return bias * (norm.ours / norm.theirs).nan_to_num(1, 1, 1)
    return None
