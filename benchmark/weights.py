"""The `weights` check against a plain loop, on more cores, and as the weights grow."""

import re
import shutil
import sys
import time
from collections import defaultdict
from contextlib import contextmanager
from unittest.mock import patch

import torch
from safetensors import safe_open

from benchmark.timing import cost, growth, table
from quantcheck._checkpoint.stored import dequantized
from quantcheck._checks.weights.matrices import Weights
from zoo.editing import Copy
from zoo.weights import checkpoints
from zoo.weights.judging import check

TITLE = "The weights check"
REPEATS = 2
# (model, recipe) of `zoo.weights.checkpoints`
TIMED = [
    ("hidden-8192", "w8a8"),
    ("mlp-28672", "fp8"),
    ("hidden-8192", "w4a16-128"),
    ("smolfull", "gptq"),
    ("smolfull", "smoothed-gptq"),
    ("granite", "w8a8"),
    ("granite", "gptq"),
    ("granite", "awq"),
    ("olmo", "gptq"),
    ("smol", "rotated"),
]
GROWN = [("hidden-8192", "w4a16-128"), ("granite", "w8a8")]
FEW_LAYERS = 2
_CHECK = "import sys; from zoo.weights.judging import check; check(*sys.argv[1:])"
_STACKS = {"input_linear": ["gate_proj", "up_proj"], "output_linear": ["down_proj"]}
_LAYER = re.compile(r"(?<=\.layers\.)\d+")


def plain_loop(reference, quantized):
    """Dequantize each module, subtract the reference's weight, and take the norm."""
    with (
        safe_open(reference / "model.safetensors", "pt") as originals,
        safe_open(quantized / "model.safetensors", "pt") as stored,
    ):
        leaves, errors = defaultdict(list), {}
        for name in stored.offset_keys():
            module, _, leaf = name.rpartition(".")
            leaves[module].append(leaf)
        for module, expected in _by_module(originals):
            tensors = {leaf: stored.get_tensor(f"{module}.{leaf}") for leaf in leaves[module]}
            if len(tensors) > 1:
                actual = dequantized(tensors, tuple(expected.shape))
            else:
                actual = tensors["weight"].float()
            errors[module] = float((actual - expected).norm())
    return errors


def _by_module(originals):
    """Yield each module's float32 weight. Granite's stacked experts are exported one by one."""
    for name in originals.offset_keys():
        block, _, stack = name.removesuffix(".weight").rpartition(".")
        if stack not in _STACKS:
            yield name.removesuffix(".weight"), originals.get_tensor(name).float()
            continue
        for expert, weight in enumerate(originals.get_tensor(name)):
            for role, part in zip(_STACKS[stack], weight.chunk(len(_STACKS[stack])), strict=True):
                yield f"{block}.experts.{expert}.{role}", part.float()


@contextmanager
def one_thread():
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(threads)


def seconds(function, *args):
    started = time.perf_counter()
    function(*args)
    return time.perf_counter() - started


def share_read(reference, quantized):
    """The bytes that the check fetches, over those of both models' weight files."""
    fetched, fetch = [], Weights.tensor

    def counted(*args):
        tensor = fetch(*args)
        fetched.append(tensor.nbytes)
        return tensor

    with patch.object(Weights, "tensor", counted):
        check(reference, quantized)
    sizes = ((folder / "model.safetensors").stat().st_size for folder in (reference, quantized))
    return sum(fetched) / sum(sizes)


def pair_of(name, recipe):
    return checkpoints.reference(name), checkpoints.quantized(name, None, [recipe])[recipe]


def time_row(name, recipe):
    pair = pair_of(name, recipe)
    with one_thread():
        turns = [[seconds(run, *pair) for run in (plain_loop, check)] for _ in range(REPEATS)]
    loop, whole = map(min, zip(*turns, strict=True))
    titles = checkpoints.title(name), checkpoints.TITLES[recipe]
    spread = min(seconds(check, *pair) for _ in range(REPEATS))
    ratios = whole / loop, spread / whole, share_read(*pair)
    return [*titles, f"{loop:.2f}", *(f"×{ratio:.2f}" for ratio in ratios)]


def with_layers(source, layers, folder):
    """Save a copy, in one file, whose layers are the source's over and over."""
    copy = Copy(source)
    period, copy.config["num_hidden_layers"] = copy.config["num_hidden_layers"], layers
    for name, tensor in list(copy.tensors.items()):
        if match := _LAYER.search(name):
            for layer in range(int(match[0]) + period, layers, period):
                copy.tensors[_LAYER.sub(str(layer), name)] = tensor.clone()
    return copy.save(folder)


def memory_row(name, recipe, scratch):
    sizes, peaks = [], []
    for layers in (FEW_LAYERS, 10 * FEW_LAYERS):
        folders = [with_layers(one, layers, scratch / one.name) for one in pair_of(name, recipe)]
        sizes.append(sum((one / "model.safetensors").stat().st_size for one in folders) / 2**20)
        peaks.append(cost(sys.executable, "-c", _CHECK, *folders).mebibytes)
        for folder in folders:
            shutil.rmtree(folder)
    model = checkpoints.title(name).removesuffix(f", {FEW_LAYERS} layers")
    return [model, checkpoints.TITLES[recipe], growth(*sizes), growth(*peaks)]


def section(scratch, _):
    return [
        f"Times are on one thread, the best of {REPEATS}, with the files in the page cache. The "
        "plain loop dequantizes each module with quantcheck's own reader, subtracts the "
        "reference's and takes the norm. The target is ×2 where nothing is rotated. The "
        "time on all cores is over the check's own on one. Bytes are over the size of both models' "
        "files, and count the embedding twice: a sample of its rows is read first, to find any "
        "rotation.",
        "",
        *table(
            ["Model", "Recipe", "Plain loop, s", "Check", "On all cores", "Bytes fetched"],
            [time_row(*case) for case in TIMED],
        ),
        "",
        f"Peak memory is of a fresh process, imports included, with {FEW_LAYERS} layers and then "
        f"{10 * FEW_LAYERS}. Each model is one file. The target is ×1.2.",
        "",
        *table(
            ["Model", "Recipe", "Both models' files, MiB", "Peak MiB"],
            [memory_row(*case, scratch) for case in GROWN],
        ),
    ]
