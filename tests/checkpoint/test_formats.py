"""Reading what the real quantizers write."""

import os
from pathlib import Path

import pytest
import torch
from hypothesis import example, given
from hypothesis import strategies as st
from safetensors.torch import load_file

from quantcheck._checkpoint.files import Checkpoint, read_checkpoint
from quantcheck._checkpoint.formats import read_format
from quantcheck._checkpoint.headers import TensorInfo
from quantcheck._checkpoint.locate import Located, locate
from quantcheck._checkpoint.naming import Naming
from quantcheck._checkpoint.stored import dequantized, read_projection
from quantcheck._errors import DamagedFileError
from quantcheck._lint.inventory import take_inventory
from quantcheck._lint.module_map import ModuleMap

LAYER = "model.layers.0"
GPTQ = {"quant_method": "gptq", "group_size": 128, "desc_act": False, "sym": True}
MIXED = {
    f"{LAYER}.self_attn.o_proj": {"quant_algo": "FP8"},
    f"{LAYER}.mlp.experts": {"quant_algo": "NVFP4"},
}
SCHEMES = {
    "w4a16": "int4/32 weights",
    "w4a16-asymmetric": "int4/32 weights",
    "w4a16-channel": "int4 weights",
    "w8a16": "int8 weights",
    "awq-export": "int4/32 weights",
    "gptq-export": "int4/32 weights",
    "fp8": "fp8 weights, fp8 activations",
    "nvfp4": "fp4/16 weights, fp4/16 activations",
    "smoothed": "int8 weights, int8 activations",
}


def inventory(checkpoint):
    return take_inventory(ModuleMap(checkpoint, read_format(checkpoint), None))


@pytest.mark.parametrize("recipe", SCHEMES)
def test_each_format_is_recognised_and_dequantized_as_its_quantizer_does(tiny_quantized, recipe):
    checkpoint = read_checkpoint(locate(str(tiny_quantized[recipe])))
    module, schemes = "model.layers.1.mlp.down_proj", inventory(checkpoint).schemes
    assert (str(schemes[module]), "lm_head" in schemes) == (SCHEMES[recipe], False)
    tensors = Naming(checkpoint).tensors("1.mlp.down_proj")
    stored = read_projection(module, tensors, (128, 256), read_format(checkpoint))
    meant = load_file(checkpoint.folder / "dequantized/weights.safetensors")[module]
    torch.testing.assert_close(stored.weight, meant.float(), rtol=0.016, atol=1e-6)


def test_the_text_model_is_named_inside_a_wrapper(tmp_path):
    trunk = "model.language_model"
    shapes = {f"{trunk}.embed_tokens.weight": (900, 8), f"{trunk}.norm.weight": (8,)}
    shapes |= {f"{trunk}.layers.{layer}.mlp.gate_up_proj.weight": (64, 8) for layer in range(2)}
    shapes |= {f"model.visual.blocks.{layer}.mlp.weight": (4, 4) for layer in range(5)}
    tensors = {name: TensorInfo(tmp_path, "BF16", shape) for name, shape in shapes.items()}
    config = {"thinker_config": {"text_config": {"num_hidden_layers": 2, "vocab_size": 900}}}
    naming = Naming(Checkpoint("", tmp_path, config=config, tensors=tensors))
    assert naming.module("1.mlp.gate_up_proj[0]") == f"{trunk}.layers.1.mlp.gate_up_proj"
    assert naming.exact("1.mlp.up_proj") == f"{trunk}.layers.1.mlp.gate_up_proj"
    assert naming.whole("1.mlp.gate_proj") == naming.whole("1.mlp.up_proj")
    assert naming.module("1.mlp.experts.7") == f"{trunk}.layers.1.mlp"
    assert naming.module("embedding") == f"{trunk}.embed_tokens"
    assert naming.module("final_norm") == f"{trunk}.norm"


KEYS = ["config_groups", "weights", "input_activations", "num_bits", "group_size", "bits", "type"]
configs = st.recursive(
    st.none() | st.booleans() | st.integers(-2, 200) | st.text(max_size=4),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(st.sampled_from(KEYS), inner),
)


@given(config=configs, method=st.sampled_from(["compressed-tensors", "gptq", "awq", "novel"]))
def test_a_config_that_cannot_be_read_gives_no_scheme(config, method):
    settings = (config if isinstance(config, dict) else {}) | {"quant_method": method}
    assert schemes_under(settings, "qweight", "I32") == ["unknown", "unknown"]


def schemes_under(settings, leaf, dtype):
    """The schemes of an attention projection and of the layer's experts."""
    names = [f"{LAYER}.self_attn.o_proj.{leaf}", f"{LAYER}.mlp.experts.0.down_proj.{leaf}"]
    tensors = dict.fromkeys(names, TensorInfo(Path(), dtype, (128, 128)))
    config = {"quantization_config": settings}
    schemes = inventory(Checkpoint("", Path(os.devnull), config=config, tensors=tensors)).schemes
    return [str(schemes[f"{LAYER}.{module}"]) for module in ("self_attn.o_proj", "mlp.experts")]


@pytest.mark.parametrize(
    ("settings", "stored", "expected"),
    [
        (
            GPTQ | {"bits": 8, "dynamic": {r"+:.*\.experts.*": {"bits": 4}}},
            ("qweight", "I32"),
            ["int8/128 weights", "int4/128 weights"],
        ),
        (
            {"quant_method": "modelopt", "quantization": {"quant_algo": "FP8"}},
            ("weight", "F8_E4M3"),
            [SCHEMES["fp8"]] * 2,
        ),
        (
            {
                "quant_method": "modelopt",
                "quant_algo": "MIXED_PRECISION",
                "quantized_layers": MIXED,
            },
            ("weight", "U8"),
            [SCHEMES["fp8"], SCHEMES["nvfp4"]],
        ),
        ({"quant_method": "modelopt", "quant_algo": "INT3_NEW"}, ("weight", "U8"), ["unknown"] * 2),
        ({"quant_method": "hqq", "bits": 4}, ("weight", "U8"), ["unknown"] * 2),
    ],
)
def test_each_module_has_the_scheme_that_its_formats_reader_gives(settings, stored, expected):
    assert schemes_under(settings, *stored) == expected


@given(length=st.integers(0, 2**64 - 1) | st.integers(0, 40), header=st.binary(max_size=40))
def test_any_bytes_in_a_shard_are_called_damaged(tmp_path_factory, length, header):
    folder = tmp_path_factory.mktemp("shard")
    (folder / "config.json").write_text("{}")
    (folder / "model.safetensors").write_bytes(length.to_bytes(8, "little") + header)
    with pytest.raises(DamagedFileError):
        read_checkpoint(Located("", folder))


@given(st.integers(1, 40), st.integers(1, 40), st.sampled_from([32, 64, 128]))
@example(30, 6, 128)
def test_a_partial_last_block_keeps_the_others_at_their_size(rows, columns, block):
    shape = (32 * rows, 32 * columns)
    scales = torch.rand(-(-shape[0] // block), -(-shape[1] // block)) + 1
    tensors = {"weight": torch.ones(shape).to(torch.float8_e4m3fn), "weight_scale_inv": scales}
    spread = torch.kron(scales, torch.ones(block, block))[: shape[0], : shape[1]]
    assert dequantized(tensors, shape).equal(spread)


def test_groups_that_divide_a_row_need_not_be_a_power_of_two():
    scales = torch.rand(8, 2) + 1
    tensors = {"weight": torch.ones(8, 192, dtype=torch.int8), "weight_scale": scales}
    assert dequantized(tensors, (8, 192)).equal(scales.repeat_interleave(96, 1))


@pytest.mark.parametrize(
    ("rotation", "rotated"),
    [
        ({"location": "input", "targets": ["re:.*down_proj$"]}, ["down_proj"]),
        ({"location": "output", "targets": "Linear", "ignore": "re:.*down_proj"}, ["up_proj"]),
        ({"location": "weight_input", "targets": ["Linear"]}, []),
    ],
)
def test_the_config_says_where_a_rotation_runs_whatever_is_stored(rotation, rotated):
    transforms = {"config_groups": {"R": {"type": "hadamard", "apply": [rotation]}}}
    declared = {"quant_method": "compressed-tensors", "transform_config": transforms}
    format = read_format(Checkpoint("", Path(), config={"quantization_config": declared}))
    roles = ("up_proj", "down_proj")
    assert [role for role in roles if format.has_online_rotation(f"{LAYER}.mlp.{role}")] == rotated
    assert format.transforms_at_run_time == bool(rotated)
