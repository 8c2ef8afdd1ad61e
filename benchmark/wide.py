"""Probes on layers as wide as Llama-70B's: their time, their size, and what they catch."""

import os
from pathlib import Path

from benchmark.stages import timed_stages
from benchmark.timing import table
from quantcheck._checks.probes.metrics import BANDS, band_columns
from quantcheck._recording.store import read_manifest
from zoo import store, tiny
from zoo.command import places, skipped
from zoo.editing import Copy

TITLE = "Wide layers"
LAYERS = 2
SHAPE = {
    "hidden_size": 8192,
    "intermediate_size": 28672,
    "num_attention_heads": 64,
    "num_key_value_heads": 8,
    "head_dim": 128,
    "num_hidden_layers": LAYERS,
    "vocab_size": 512,
    "initializer_range": 0.01,
}
# module: what is done to its scales, which are for groups of 32
FAULTS = {
    "model.layers.0.self_attn.q_proj": ("two rows ×3", lambda scales: scales[700:702].mul_(3)),
    "model.layers.0.mlp.gate_proj": ("128 inputs zeroed", lambda scales: scales[:, 40:44].zero_()),
    "model.layers.1.self_attn.o_proj": ("×1.2", lambda scales: scales.mul_(1.2)),
    "model.layers.1.mlp.down_proj": (
        "128 inputs halved",
        lambda scales: scales[:, 400:404].mul_(0.5),
    ),
}
_SHORT = {"prompts": [{"token_ids": list(range(n, n + 16))} for n in (9, 99, 199)]}
_SHORT |= {"max_new_tokens": 4, "max_kl": 1e6, "no_cache": False}


def section(scratch, _):
    model = tiny.build("llama", scratch / "model", tiny.byte_tokenizer(), **SHAPE)
    healthy = store.quantize(model, {"w4a16": scratch / "int4"})["w4a16"]
    copy = Copy(healthy)
    for module, (_, spoil) in FAULTS.items():
        spoil(copy.scales(module))
    broken = copy.save(scratch / "broken")
    del copy
    first, second = (timed_stages(model, quantized, **_SHORT) for quantized in (healthy, broken))
    (manifest,) = Path(os.environ["QUANTCHECK_CACHE"]).glob("recordings/*/recording.json")
    kept = manifest.with_name("probes-0.safetensors").stat().st_size
    whole = _bytes_if_whole(read_manifest(manifest.parent).projections)
    found = places(report := second.report.to_dict())
    times = [
        (
            name,
            f"{stages['starting the engine']:.0f}",
            f"{stages['probing']:.0f}",
            f"{_ratio(stages):.2f}",
        )
        for name, stages in first.by_task.items()
    ]
    return [
        f"`compare` on {LAYERS} random layers of Llama-70B's width and their int4 copy, with three "
        "prompts of 16 tokens, once. The start has whatever imports were left to do, and the load.",
        "",
        *table(("Run", "The engine's start, s", "Probing, s", "Ratio"), times),
        "",
        f"One layer's probes take {kept / 1e6:.1f} MB in the recording, which is "
        f"{kept / whole:.2f} of the {whole / 1e6:.1f} MB that they take whole. The healthy "
        f"copy's verdict is `{first.report.verdict}`. With these faults in it together, "
        f"{len(found)} defects are found and {len(skipped(report))} checks skipped:",
        "",
        *table(
            ("Module", "Its scales", "Named"),
            [
                (f"`{module}`", what, "yes" if module in found else "**no**")
                for module, (what, _) in FAULTS.items()
            ],
        ),
    ]


def _ratio(stages):
    return stages["probing"] / stages["starting the engine"]


def _bytes_if_whole(projections):
    """The first layer's inputs and outputs in 16 bits, as recording formats 2 and 3 have them."""
    own = {
        projection.site: projection
        for projection in projections
        if projection.site.startswith("0.")
    }
    rows = {
        site: BANDS.start + len(band_columns(projection.in_features))
        for site, projection in own.items()
    }
    inputs = {
        projection.norm or site: rows[site] * projection.in_features
        for site, projection in own.items()
    }
    outputs = (
        (rows[site] + rows.get(projection.producer, 0)) * projection.out_features
        for site, projection in own.items()
    )
    return 2 * (sum(inputs.values()) + sum(outputs))
