"""The layers that the loss comes from."""

import json
from typing import Any

from quantcheck import _thresholds as thresholds
from quantcheck._checkpoint.formats.layouts import stored_codes
from quantcheck._checkpoint.headers import WIDE_FLOATS
from quantcheck._checks.case import Case
from quantcheck._checks.layers.records import LayersRecord
from quantcheck._schema import sites
from quantcheck._schema.problems import Problem


def loss_sources(case: Case) -> list[Problem]:
    """Rank the layers by their cost in KL, and propose an ignore list for the worst.

    It names whole layers, so that no fused module is split.
    """
    record = case.of(LayersRecord)
    costs = record.kl_effect or record.stream_error
    quantized = {sites.layer_of(site) for site in case.facts if case.scheme(site).bits < 16}
    ranked = sorted(
        (layer for layer in costs if layer in quantized), key=lambda layer: -costs[layer]
    )
    if len(ranked) < 2 or case.online_scheme or not case.narrowest.bits:
        return []
    chosen = ranked[: max(1, round(thresholds.IGNORED_SHARE * len(costs)))]
    recipe = case.inventory.recipe
    layers = [case.naming.module(str(layer)) for layer in sorted(chosen)]
    entries: list[Any] | dict[str, Any] = layers
    fix = f"Quantize again with these left out too: {json.dumps(layers)}"
    if recipe.quantizer:
        argument = recipe.ignore_lists(layers)[recipe.quantizer]
        entries, fix = argument.entries, f"Quantize again with, for {recipe.quantizer}: {argument}"
    added = sum(_bytes_to_restore(case, str(layer)) for layer in chosen)
    total = sum(tensor.bytes for tensor in case.inventory.tensors.values())
    basis = (
        "by measured effect on KL" if record.kl_effect else "by error added to the residual stream"
    )
    return [
        Problem(
            "loss-sources",
            f"The costliest layers, {basis}: {', '.join(map(str, chosen))}. Keeping them in 16 "
            f"bits adds {added / 1e6:,.1f} MB ({added / total:.0%}).",
            fix,
            severity="info",
            evidence={
                "ranking": ranked,
                "layers": chosen,
                "quantizer": recipe.quantizer,
                "ignore": entries,
                "added_bytes": added,
            },
        )
    ]


def _bytes_to_restore(case: Case, layer: str) -> int:
    """Return the bytes that keeping a layer in 16 bits would add."""
    added = 0
    for module, tensors in case.naming.modules_within(layer).items():
        if (codes := stored_codes(tensors)) and codes[1].dtype not in WIDE_FLOATS:
            bits = case.inventory.schemes.get(module, case.narrowest).weights.bits or 16
            stored = sum(tensor.bytes for name, tensor in tensors.items() if name != "bias")
            added += codes[1].bytes * 16 // bits - stored
    return added
