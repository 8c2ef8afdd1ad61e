"""The plain-torch kernels, behind vLLM's real loaders, against the quantizers' own weights."""

import os
import subprocess
import sys

import pytest
import torch
from safetensors import safe_open
from safetensors.torch import load_file, save_file

from quantcheck._runner.process import engine_environment
from tests.conftest import EXPERT_RECIPES
from zoo.editing import Copy
from zoo.store import ROOT

RECIPES = ["w4a16", "w4a16-asymmetric", "w4a16-channel", "w8a16", "awq-export", "gptq-export"]
RECIPES += ["w3a16-asymmetric"]


def in_quarks_fp8(reference, folder):
    """Static per-tensor FP8 experts as Quark stores them, with the weights that they stand for."""
    copy, meant = Copy(reference), {}
    for name in [name for name in copy.tensors if ".experts." in name]:
        module, weight = name.removesuffix(".weight"), copy.tensors[name].float()
        scale = weight.abs().max() / 448
        codes = (weight / scale).to(torch.float8_e4m3fn)
        copy.replace(module, {"weight": codes, "weight_scale": scale, "input_scale": 4 * scale})
        meant[module] = codes.float() * scale
    numbers = {"dtype": "fp8_e4m3", "qscheme": "per_tensor", "is_dynamic": False}
    copy.config["quantization_config"] = {
        "quant_method": "quark",
        "export": {"kv_cache_group": [], "pack_method": "reorder"},
        "global_quant_config": {"weight": numbers, "input_tensors": numbers},
        "layer_quant_config": {},
        "layer_type_quant_config": {},
        "exclude": ["lm_head", "re:.*self_attn.*", "re:.*mlp.gate$"],
    }
    (copy.save(folder) / "dequantized").mkdir()
    save_file(meant, folder / "dequantized/weights.safetensors")
    return folder


@pytest.fixture(scope="module")
def checkpoints(tiny_quantized, tiny_experts, tmp_path_factory):
    # The first engine in a process settles whether it has a group for experts.
    experts = {
        f"experts {name}": folder for name, folder in tiny_experts[1].items() if name != "smoothed"
    }
    experts["experts quark"] = in_quarks_fp8(tiny_experts[0], tmp_path_factory.mktemp("q") / "fp8")
    return experts | {recipe: tiny_quantized[recipe] for recipe in RECIPES}


@pytest.fixture(scope="module")
def as_applied(checkpoints, tmp_path_factory):
    folder = tmp_path_factory.mktemp("applied")
    env = engine_environment() | {"VLLM_DISABLED_KERNELS": "CPUWNA16LinearKernel"}
    command = [sys.executable, "-m", "tests.engines.read_weights", folder]
    env |= {"PYTHONPATH": os.fspath(ROOT), "TORCH_COMPILE_DISABLE": "1"}
    subprocess.run([*command, *checkpoints.values()], check=True, env=env)
    return {name: folder / str(number) for number, name in enumerate(checkpoints)}


@pytest.mark.parametrize(
    "name", [*RECIPES, *(f"experts {recipe}" for recipe in (*EXPERT_RECIPES, "quark"))]
)
def test_an_emulated_kernel_applies_the_weights_that_the_quantizer_meant(
    as_applied, checkpoints, name
):
    with safe_open(as_applied[name], "pt") as file:
        emulated = file.metadata()["kernels"]
    if name not in RECIPES and "quantized or expert-parallel experts" not in emulated:
        pytest.skip("there is no processor without AMX here, which is where the emulation runs")
    applied = load_file(as_applied[name])
    meant = load_file(checkpoints[name] / "dequantized/weights.safetensors")
    assert applied.keys() >= {
        module for module in meant if name in RECIPES or ".experts." in module
    }
    for module, weight in applied.items():
        # Scales are rounded to 16 bits on the way, and one wrong code would be 6% or more.
        torch.testing.assert_close(weight.float(), meant[module].float(), rtol=0.016, atol=1e-6)
