"""The plain-torch integer kernel, behind vLLM's real loaders, on every machine."""

import os
import subprocess
import sys

import pytest
import torch
from safetensors import safe_open
from safetensors.torch import load_file

from quantcheck._engines.process import engine_environment
from zoo.store import ROOT

RECIPES = ["w4a16", "w4a16-asymmetric", "w4a16-channel", "w8a16", "awq-export", "gptq-export"]


@pytest.fixture(scope="module")
def as_applied(tiny_quantized, tmp_path_factory):
    folder = tmp_path_factory.mktemp("applied")
    env = engine_environment() | {"VLLM_DISABLED_KERNELS": "CPUWNA16LinearKernel"}
    command = [sys.executable, "-m", "tests.engines.read_weights", folder]
    env |= {"PYTHONPATH": os.fspath(ROOT), "TORCH_COMPILE_DISABLE": "1"}
    subprocess.run([*command, *map(tiny_quantized.get, RECIPES)], check=True, env=env)
    return folder


@pytest.mark.parametrize("recipe", RECIPES)
def test_it_applies_the_weights_that_the_quantizer_meant(as_applied, tiny_quantized, recipe):
    with safe_open(as_applied / recipe, "pt") as file:
        assert "TorchIntegerKernel" in file.metadata()["kernels"]
    applied = load_file(as_applied / recipe)
    meant = load_file(tiny_quantized[recipe] / "dequantized/weights.safetensors")
    assert applied.keys() == meant.keys()
    for name, weight in meant.items():
        # Scales are rounded to 16 bits on the way, and one wrong code would be 7% or more.
        torch.testing.assert_close(applied[name].float(), weight.float(), rtol=0.016, atol=1e-6)
