"""A few tensors that quantizing should have left as they were.

This is all that lint can compare of a reference whose weights are on the Hub, or of a recording up
to format 5.
"""

from collections.abc import Callable, Iterator
from functools import cache

from quantcheck import _thresholds as thresholds
from quantcheck._checkpoint.auxiliary import MTP_HEAD, auxiliary_part
from quantcheck._lint.drift.pairing import Pairing
from quantcheck._lint.module_map import ModuleMap
from quantcheck._schema import sites
from quantcheck._schema.problems import Problem

# Smoothing and rotation move factors through every other tensor of a layer.
_NEVER_REBASED = (
    "q_norm.weight",
    "k_norm.weight",
    "A_log",
    "dt_bias",
    "conv1d.weight",
    "correction_bias",
)
_ROUTED_NORM = "post_attention_layernorm.weight"
_COPY = "Copy it from the reference, or export again."


def tensor_drift(module_map: ModuleMap, pairing: Pairing) -> Iterator[Problem]:
    tensors = module_map.checkpoint.tensors

    @cache
    def change(name: str) -> float:
        return (pairing.change(name, tensors[name]) if name in tensors else None) or 0.0

    towers = [fused for fused in module_map.fused_modules if auxiliary_part(fused.name)]
    quantized = {
        auxiliary_part(fused.name)
        for fused in towers
        if any(projection.is_quantized for projection in fused.projections)
    }
    names = [name for name in tensors if auxiliary_part(name) not in (None, MTP_HEAD, *quantized)]
    names += [
        name for name in tensors if name.endswith(_NEVER_REBASED) and not auxiliary_part(name)
    ]
    embedding, norm, head = (
        f"{module_map.naming.module(site)}.weight"
        for site in (sites.EMBEDDING, sites.FINAL_NORM, sites.LM_HEAD)
    )
    # Rotating or rescaling the residual stream changes the embedding and the final norm together.
    if change(norm) > thresholds.TENSOR_DRIFT and change(embedding) > thresholds.TENSOR_DRIFT:
        # A tower's last projection writes into that stream too.
        names = [
            name
            for name in names
            if not auxiliary_part(name) or ".blocks." in name or ".layers." in name
        ]
    else:
        is_smoothed = change(norm) > thresholds.TENSOR_DRIFT and not _is_unchanged(
            module_map, head, embedding, change
        )
        names += [embedding] if is_smoothed else [embedding, norm, head]
        yield from _forgotten_routers(module_map, change)
    for name in names:
        if change(name) > thresholds.TENSOR_DRIFT:
            module, _, leaf = name.rpartition(".")
            message = f"Its unquantized {leaf} differs from the reference's by {change(name):.1%}."
            yield Problem("tensor-drift", message, _COPY, (module,))


def _is_unchanged(
    module_map: ModuleMap, head: str, embedding: str, change: Callable[[str], float]
) -> bool:
    """Whether lm_head is known to be as it was. A quantized one may have been smoothed."""
    if any(
        fused.kind == "head" and fused.projections[0].is_quantized
        for fused in module_map.fused_modules
    ):
        return False
    return (
        change(head if head in module_map.checkpoint.tensors else embedding)
        <= thresholds.TENSOR_DRIFT
    )


def _forgotten_routers(module_map: ModuleMap, change: Callable[[str], float]) -> Iterator[Problem]:
    """Routers that were left as they were when the norm before them was smoothed."""
    for fused in module_map.fused_modules:
        if fused.kind == "router" and not fused.projections[0].is_quantized:
            norm = f"{fused.name.rsplit('.', 2)[0]}.{_ROUTED_NORM}"
            if change(norm) > thresholds.TENSOR_DRIFT and change(f"{fused.name}.weight") == 0:
                message = (
                    f"The norm before this router was smoothed by {change(norm):.0%} and the "
                    "router was not changed to match, so tokens go to other experts."
                )
                fix = "Add the router to the smoothing's balance layers, and quantize again."
                yield Problem("tensor-drift", message, fix, (fused.name,))
