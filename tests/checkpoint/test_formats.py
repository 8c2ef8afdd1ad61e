"""Reading what the real quantizers write."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from safetensors.torch import load_file

from quantcheck._checkpoint.files import Checkpoint, read_checkpoint
from quantcheck._checkpoint.headers import TensorInfo
from quantcheck._checkpoint.locate import Located, locate
from quantcheck._checkpoint.naming import Naming
from quantcheck._checkpoint.schemes import declared_format, module_scheme, quantization_config
from quantcheck._checkpoint.stored import read_projection
from quantcheck._errors import DamagedFileError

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


@pytest.mark.parametrize("recipe", SCHEMES)
def test_each_format_is_recognised_and_dequantized_as_its_quantizer_does(tiny_quantized, recipe):
    checkpoint = read_checkpoint(locate(str(tiny_quantized[recipe])))
    naming, declared, site = Naming(checkpoint), declared_format(checkpoint), "1.mlp.down_proj"
    assert str(module_scheme(declared, naming.tensors(site), 128 * 256)) == SCHEMES[recipe]
    assert str(module_scheme(declared, naming.tensors("head"), 128 * 49152)) == "unquantized"
    module, config = naming.module(site), quantization_config(checkpoint)
    stored = read_projection(module, naming.tensors(site), (128, 256), config)
    meant = load_file(checkpoint.folder / "dequantized/weights.safetensors")[module]
    torch.testing.assert_close(stored.weight, meant.float(), rtol=0.016, atol=1e-6)


def test_the_text_model_is_named_inside_a_wrapper(tmp_path):
    trunk = "model.language_model"
    shapes = {f"{trunk}.embed_tokens.weight": (900, 8), f"{trunk}.norm.weight": (8,)}
    shapes |= {f"{trunk}.layers.{i}.mlp.gate_up_proj.weight": (64, 8) for i in range(2)}
    shapes |= {f"model.visual.blocks.{i}.mlp.weight": (4, 4) for i in range(5)}
    tensors = {name: TensorInfo(tmp_path, "BF16", shape) for name, shape in shapes.items()}
    config = {"thinker_config": {"text_config": {"num_hidden_layers": 2, "vocab_size": 900}}}
    naming = Naming(Checkpoint("", tmp_path, config=config, tensors=tensors))
    assert naming.module("1.mlp.gate_up_proj[0]") == f"{trunk}.layers.1.mlp.gate_up_proj"
    assert naming.module("1.mlp.experts.7") == f"{trunk}.layers.1.mlp"
    assert naming.module("embedding") == f"{trunk}.embed_tokens"
    assert naming.module("final_norm") == f"{trunk}.norm"


KEYS = ["config_groups", "weights", "input_activations", "num_bits", "group_size", "bits", "type"]
configs = st.recursive(
    st.none() | st.booleans() | st.integers(-2, 200) | st.text(max_size=4),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(st.sampled_from(KEYS), inner),
)


@given(config=configs)
def test_any_quantization_config_gives_a_width(tmp_path_factory, config):
    folder = tmp_path_factory.getbasetemp()
    declared = declared_format(Checkpoint("", folder, config={"quantization_config": config}))
    assert 1 <= declared.narrowest.bits <= 16


@given(length=st.integers(0, 2**64 - 1) | st.integers(0, 40), header=st.binary(max_size=40))
def test_any_bytes_in_a_shard_are_called_damaged(tmp_path_factory, length, header):
    folder = tmp_path_factory.mktemp("shard")
    (folder / "config.json").write_text("{}")
    (folder / "model.safetensors").write_bytes(length.to_bytes(8, "little") + header)
    with pytest.raises(DamagedFileError):
        read_checkpoint(Located("", folder))
