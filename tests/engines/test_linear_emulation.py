"""The plain-torch kernels, behind vLLM's real loaders, against the quantizers' own weights."""

import os
import subprocess
import sys

import pytest
import torch
from safetensors import safe_open
from safetensors.torch import load_file

from quantcheck._engines.process import engine_environment
from tests.conftest import EXPERT_RECIPES
from zoo.store import ROOT

RECIPES = ["w4a16", "w4a16-asymmetric", "w4a16-channel", "w8a16", "awq-export", "gptq-export"]


@pytest.fixture(scope="module")
def checkpoints(tiny_quantized, tiny_experts):
    # The first engine in a process settles whether it has a group for experts.
    experts = {f"experts {name}": it for name, it in tiny_experts[1].items() if name != "smoothed"}
    return experts | {it: tiny_quantized[it] for it in RECIPES}


@pytest.fixture(scope="module")
def as_applied(checkpoints, tmp_path_factory):
    folder = tmp_path_factory.mktemp("applied")
    env = engine_environment() | {"VLLM_DISABLED_KERNELS": "CPUWNA16LinearKernel"}
    command = [sys.executable, "-m", "tests.engines.read_weights", folder]
    env |= {"PYTHONPATH": os.fspath(ROOT), "TORCH_COMPILE_DISABLE": "1"}
    subprocess.run([*command, *checkpoints.values()], check=True, env=env)
    return {name: folder / str(number) for number, name in enumerate(checkpoints)}


@pytest.mark.parametrize("name", [*RECIPES, *(f"experts {it}" for it in EXPERT_RECIPES)])
def test_it_applies_the_weights_that_the_quantizer_meant(as_applied, checkpoints, name):
    with safe_open(as_applied[name], "pt") as file:
        stand_ins = file.metadata()["kernels"]
    if name not in RECIPES and "quantized experts" not in stand_ins:
        pytest.skip("there is no processor without AMX here, which is where the stand-in runs")
    applied = load_file(as_applied[name])
    meant = load_file(checkpoints[name] / "dequantized/weights.safetensors")
    assert applied.keys() >= {it for it in meant if name in RECIPES or ".experts." in it}
    for module, weight in applied.items():
        # Scales are rounded to 16 bits on the way, and one wrong code would be 6% or more.
        torch.testing.assert_close(weight.float(), meant[module].float(), rtol=0.016, atol=1e-6)
