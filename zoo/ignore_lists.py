"""`repair`'s ignore lists through the real quantizers, on models that transformers renames."""

import json
import subprocess
import tempfile
from pathlib import Path

from quantcheck._checkpoint.auxiliary import canonical
from quantcheck._checkpoint.files import read_checkpoint
from quantcheck._checkpoint.locate import locate
from quantcheck._lint.recipe import read_recipe
from quantcheck._lint.run import module_map_of
from zoo import store, tiny
from zoo.editing import Copy

_REQUANTIZE = Path(__file__).with_name("requantize.py")
_ENVIRONMENTS = {"ModelOpt": "modelopt", "GPTQModel": "gptqmodel", "Quark": "quark"}
# Layer 1 is not layer 11, and the tower has a `layers.1.self_attn.q_proj` too. What stays in 16
# bits: the tower, a projection of layer 1, a whole layer, and fused groups in two layers.
_KEPT = r"1\.self_attn\.[qkv]_proj|2\..*|(1|10)\.mlp\.(gate|up)_proj|0\.mlp\.down_proj"
_QUANTIZED = rf"language_model\.model\.layers\.(?!{_KEPT}).*_proj"


def gemma_3(folder):
    """Build a tiny Gemma 3, and a copy with some modules in 16 bits, as `repair` leaves one."""
    reference = tiny.build("gemma3", folder / "reference", vocab_size=512, num_hidden_layers=12)
    copy = Copy(reference)
    copy.in_int8(_QUANTIZED)
    return reference, copy.save(folder / "mixed")


def recipe_of(folder):
    return read_recipe(module_map_of(read_checkpoint(locate(str(folder))), None, trusts_code=False))


def quantized_in(folder):
    """The modules that a checkpoint stores quantized, however the tool spelled their names."""
    tensors = read_checkpoint(locate(str(folder))).tensors
    return {
        canonical(name.rpartition(".")[0])
        for name, tensor in tensors.items()
        if name.endswith(("weight", "weight_packed")) and tensor.dtype not in ("BF16", "F16", "F32")
    }


def job(tool, reference, mixed, out, **settings):
    """A job that quantizes `reference` with the ignore list that quantcheck prints for `mixed`."""
    argument = str(recipe_of(mixed).ignore_lists()[tool])
    return {"tool": tool, "source": reference, "argument": argument, "out": out, **settings}


def run(jobs):
    """Run `requantize.py`'s jobs in one process, so their tools must share an environment."""
    with tempfile.TemporaryDirectory() as scratch:
        done = subprocess.run(
            [store.QUANTIZERS_PYTHON, _REQUANTIZE],
            input=json.dumps(jobs, default=str),
            env=store.environment(_ENVIRONMENTS.get(jobs[0]["tool"])),
            cwd=scratch,
            capture_output=True,
            text=True,
        )
    if done.returncode:
        raise RuntimeError(f"quantizing failed:\n{done.stderr[-3000:]}")
