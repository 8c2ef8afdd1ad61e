"""Lint on many tensors, and its scan of the values against reading them."""

import os
import sys
import tempfile
from pathlib import Path

import numpy as np

from benchmark.timing import cost
from quantcheck._checkpoint.files import read_checkpoint
from quantcheck._checkpoint.locate import locate
from zoo import sparse, store

TITLE = "Lint"
REPEATS = 3
MOE = {
    "model_type": "qwen3_moe",
    "architectures": ["Qwen3MoeForCausalLM"],
    "vocab_size": 151936,
    "hidden_size": 4096,
    "intermediate_size": 12288,
    "moe_intermediate_size": 1024,
    "num_attention_heads": 32,
    "num_key_value_heads": 4,
    "num_experts": 416,
    "dtype": "bfloat16",
}
DENSE = {
    "model_type": "llama",
    "architectures": ["LlamaForCausalLM"],
    "vocab_size": 128256,
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "dtype": "bfloat16",
}
GPTQ = {"quant_method": "gptq", "bits": 4, "group_size": 128, "desc_act": False, "sym": True}
FP8 = {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": [128, 128]}
# name: (the quantization config, the scheme, layers)
SCANNED = {
    "bf16": (None, None, 4),
    "FP8": (FP8, sparse.fp8_blocks, 8),
    "int4": (GPTQ, sparse.gptq(128), 16),
}
READ = """
import pathlib, sys
block = bytearray(2**19)
for path in pathlib.Path(sys.argv[1]).glob("*.safetensors"):
    with open(path, "rb", buffering=0) as file:
        while file.readinto(block):
            pass
"""

# The imports take far longer than the scan, and vary by as much, so they are left out of its time.
SCAN = """
import os, sys, time, quantcheck
def seconds(**options):
    started = time.perf_counter()
    quantcheck.lint(sys.argv[1], config=os.devnull, progress=False, **options).assert_ok()
    return time.perf_counter() - started
headers = min(seconds(headers_only=True) for _ in range(3))
print(seconds() - headers)
"""


def best(*argv, before=None):
    """Seconds, and peak memory in MiB."""
    runs = []
    for _ in range(REPEATS):
        if before:
            before()
        runs.append(cost(sys.executable, *argv)[:2])
    return min(runs)


def lint_headers(folder):
    return best("-m", "quantcheck", "lint", folder, "--config", os.devnull, "--headers-only")


def scan_cost(folder, before):
    """The seconds that reading the values adds to lint, and lint's peak memory in MiB."""
    runs = []
    for _ in range(REPEATS):
        if before:
            before()
        run = cost(sys.executable, "-c", SCAN, folder)
        runs.append((float(run.printed.split()[-1]), run.mebibytes))
    return min(runs)


def build(folder, config, settings, scheme, layers, shards):
    config = config | {"num_hidden_layers": layers}
    tensors = sparse.quantized(sparse.shapes_of(config), lambda _: scheme)
    whole = config | ({"quantization_config": settings} if settings else {})
    return sparse.write(folder, whole, tensors, shards), len(tensors)


def fill(folder):
    """Plausible values in place of the holes."""
    rng = np.random.default_rng(0)
    floats = (0.02 * rng.standard_normal(2**20)).astype(np.float32)
    codes = rng.binomial(15, 0.5, (2, 2**21)).astype(np.uint8)
    patterns = {
        "BF16": (floats.view(np.uint32) >> 16).astype(np.uint16),
        "F16": (np.abs(floats) + 1e-3).astype(np.float16),
        "F32": np.abs(floats) / 100 + np.float32(1e-5),
        "F8_E4M3": rng.integers(0, 120, 2**21, np.uint8) | (codes[0] & 1) << 7,
        "I32": codes[0] << 4 | codes[1],
    }
    for name, tensor in read_checkpoint(locate(str(folder))).tensors.items():
        pattern = b"\x77" * 2**21 if name.endswith("qzeros") else patterns[tensor.dtype].tobytes()
        with tensor.file.open("r+b") as file:
            file.seek(tensor.start)
            for start in range(0, tensor.bytes, len(pattern)):
                file.write(pattern[: tensor.bytes - start])
    os.sync()


def evict(folder):
    for path in folder.glob("*.safetensors"):
        with path.open("rb") as file:
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def header_rows(scratch):
    seconds, memory = lint_headers(store.quantized("w4a16")["w4a16"])
    yield f"| {store.MODEL}, int4 | {seconds:.2f} | {memory:.0f} | |"
    first = None
    for layers in (6, 60):
        folder, count = build(
            scratch / str(layers), MOE, GPTQ, sparse.gptq(128), layers, layers * 100 // 60
        )
        seconds, memory = lint_headers(folder)
        first = first or seconds
        what = f"{count:,} tensors in {layers * 100 // 60} shards"
        yield f"| {what} | {seconds:.2f} | {memory:.0f} | {seconds / first:.1f} |"


def scan_rows(scratch):
    for name, (settings, scheme, layers) in SCANNED.items():
        with tempfile.TemporaryDirectory(dir=scratch) as parent:
            folder, _ = build(Path(parent, name), DENSE, settings, scheme, layers, 2)
            fill(folder)
            size = sum(path.stat().st_size for path in folder.iterdir()) / 1e9
            for where, before in (
                ("page cache", None),
                ("disk", lambda cached=folder: evict(cached)),
            ):
                reading, _ = best("-S", "-c", READ, folder, before=before)
                scan, memory = scan_cost(folder, before)
                cells = f"{reading:.2f} | {scan:.2f} | {reading / scan:.2f} | {memory:.0f}"
                yield f"| {name}, {size:.1f} GB | {where} | {cells} |"


def section(scratch, _):
    return [
        f"Each figure is the whole command in a fresh process, the best of {REPEATS}. Most of a "
        "small model's time and memory goes to importing transformers and torch.",
        "",
        "| `lint --headers-only` on | Seconds | Peak MiB | Against a tenth of the tensors |",
        "|---|---|---|---|",
        *header_rows(scratch),
        "",
        "The scan of the values is timed on Llama-8B's shapes with fewer layers, filled with "
        "random values. Its time is `lint` less `lint --headers-only`, in one process that has "
        "made its imports, and reading is a loop that discards what it reads. "
        "Packed integers are read only until they are seen to vary.",
        "",
        "| Checkpoint | From | Reading, s | Scan, s | Scan's speed over reading's | Peak MiB |",
        "|---|---|---|---|---|---|",
        *scan_rows(scratch),
    ]
