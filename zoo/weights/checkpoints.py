"""The healthy checkpoints that the `weights` check is scored on."""

import shutil
from typing import NamedTuple

from zoo import store
from zoo.weights import references

FOLDER = store.ROOT / ".cache/weights"
SAMPLES = 8
HADAMARD = "spin:R1,R2:hadamard:64"
ONLINE_HADAMARD = "spin:R1,R2,R4:hadamard:64"
QUIP = "quip:v,u:random-hadamard:64"
# What each recipe is called in the report. Groups are of 32 unless it says otherwise.
TITLES = {
    "w8a8": "W8A8, RTN",
    "w8a16": "W8A16, RTN",
    "fp8": "FP8, RTN",
    "fp8-block": "FP8 in blocks, RTN",
    "w4a16": "INT4, RTN",
    "w4a16-128": "INT4, group 128, RTN",
    "w4a16-asymmetric": "INT4, asymmetric, RTN",
    "awq-export": "INT4, RTN, in AWQ's format",
    "gptq-export": "INT4, RTN, in GPTQ's format",
    "nvfp4": "NVFP4, RTN",
    "mxfp4": "MXFP4, RTN",
    "mse": "INT4, group 64, MSE clipping",
    "mse-channel": "INT4 per channel, MSE clipping",
    "imatrix": "INT4, group 64, importance-weighted clipping",
    "smoothed": "W8A8, SmoothQuant",
    "smoothed-gptq": "W8A8, SmoothQuant and GPTQ",
    "gptq": "INT4, GPTQ",
    "gptq-few": "INT4, group 64, GPTQ on 256 tokens",
    "gptq-channel": "INT4 per channel, GPTQ",
    "gptq-w3": "INT3, asymmetric, GPTQ",
    "gptq-fp8": "FP8, GPTQ",
    "gptq-nvfp4": "NVFP4, GPTQ",
    "gptqmodel-int4": "INT4, GPTQModel",
    "gptqmodel-int4-actorder": "INT4, GPTQModel with `desc_act`",
    "awq": "INT4, asymmetric, AWQ",
    "awq-gptq": "INT4, group 64, AWQ and GPTQ",
    "autoround": "INT4, tuned AutoRound",
    "autoround-asymmetric": "INT4, group 64, asymmetric, tuned AutoRound",
    "rotated": "INT4, rotated",
    "rotated-gptq": "INT4, rotated, GPTQ",
    HADAMARD: "INT4, Hadamard in blocks",
    ONLINE_HADAMARD: "INT4, Hadamard in blocks, online",
    QUIP: "INT4, QuIP on both sides",
    "modelopt-fp8": "FP8 per tensor, ModelOpt",
    "modelopt-fp8-kv": "FP8 with KV scales, ModelOpt",
    "modelopt-nvfp4": "NVFP4, ModelOpt",
    "quark-fp8": "FP8 per tensor, Quark",
    "quark-fp8-kv": "FP8 with KV scales, Quark",
}


class Model(NamedTuple):
    # Its name on the Hub, or None for a synthetic layer.
    source: str | None
    layers: int
    recipes: tuple[str, ...]
    ignore: str | None = None


_USUAL = ("w8a8", "fp8", "w4a16", "smoothed", "gptq", "awq")
_PYTHIA = ("nvfp4", "mse", "smoothed-gptq", "gptq-channel", "autoround", "gptqmodel-int4-actorder")
_WIDE = ("w8a8", "fp8", "w4a16-128")
MODELS = {
    "smol": Model(
        store.MODEL,
        4,
        tuple(recipe for recipe in TITLES if recipe not in ("fp8-block", "w4a16-128")),
    ),
    "smolfull": Model(store.MODEL, 30, ("gptq", "smoothed-gptq", "gptq-few")),
    "pythia": Model(store.PYTHIA, 4, _USUAL + _PYTHIA, "embed_out"),
    "granite": Model(store.GRANITE, 2, (*_USUAL, "fp8-block"), "re:.*router.*"),
    "smolvlm": Model(store.SMOLVLM, 4, _USUAL, "re:.*(vision_model|connector).*"),
    "olmo": Model("allenai/OLMo-2-0425-1B-Instruct", 2, ("w8a8", "gptq", "awq")),
    **{name: Model(None, 1, _WIDE) for name in references.WIDE},
}


def title(name):
    model = MODELS[name]
    if model.source is None:
        return f"Synthetic, {name}"
    return f"{model.source.partition('/')[2]}, {model.layers} layers"


def reference(name):
    """Build a model's reference, once."""
    folder, model = FOLDER / f"{name}-ref", MODELS[name]
    if not folder.exists():
        partial = folder.with_suffix(".partial")
        shutil.rmtree(partial, ignore_errors=True)
        if model.source is None:
            references.wide_layer(name, partial)
        else:
            references.cut_short(store.reference(model.source), model.layers, partial)
        partial.rename(folder)
    return folder


def quantized(name, calibration, recipes=None):
    """Build a model's quantized copies, or some of them, once. Return their folders by recipe."""
    model = MODELS[name]
    targets = {recipe: FOLDER / f"{name}-{recipe}" for recipe in recipes or model.recipes}
    options = ["--samples", str(SAMPLES), *(["--ignore", model.ignore] if model.ignore else [])]
    return store.quantize(reference(name), targets, calibration, options)
