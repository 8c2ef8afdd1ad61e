"""Malformed files get a quick finding or refusal that names the file."""

import json
import shutil
import subprocess
import sys

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from safetensors import SafetensorError, safe_open

import quantcheck
from quantcheck._checkpoint.headers import read_header
from quantcheck._checkpoint.locate import Located
from quantcheck._checkpoint.streaming import FLOATS, largest_magnitude
from quantcheck._errors import DamagedFileError
from zoo import sparse, store
from zoo.command import codes, finding

pytestmark = pytest.mark.integration
CONFIG = {
    "model_type": "llama",
    "architectures": ["LlamaForCausalLM"],
    "vocab_size": 512,
    "hidden_size": 128,
    "intermediate_size": 128,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
}
GROUP = {"targets": ["Linear"], "weights": {"num_bits": 4, "group_size": 32}}
PACKED = {
    "quant_method": "compressed-tensors",
    "format": "pack-quantized",
    "config_groups": {"0": GROUP},
}


@pytest.fixture(scope="module")
def tensors():
    return sparse.quantized(sparse.shapes_of(CONFIG), lambda _: sparse.packed(32))


@pytest.fixture
def model(tensors, tmp_path):
    return sparse.write(tmp_path / "model", CONFIG | {"quantization_config": PACKED}, tensors, 2)


def shard(header, data=0, length=None):
    text = header if isinstance(header, bytes) else json.dumps(header).encode()
    return (length or len(text)).to_bytes(8, "little") + text + bytes(data)


def entry(start, end, dtype="U8"):
    return {"dtype": dtype, "shape": [end - start], "data_offsets": [start, end]}


SHARDS = {
    "declares a header of 900": shard(b"{}", length=900),
    "declares a header of 9,223,372,036,854,775,808": shard(b"{}", length=2**63),
    "b overlaps": shard({"a": entry(0, 4), "b": entry(2, 6)}, 6),
    "b follows a gap": shard({"a": entry(0, 4), "b": entry(5, 6)}, 6),
    "its shape does not fill": shard({"a": entry(0, 4, "F32")}, 4),
    "unknown dtype": shard({"a": entry(0, 4, "Q4")}, 4),
    "its header needs": shard({"a": entry(0, 4)}, 3),
    "malformed": shard(b'{"a": nope}'),
    "nested too deeply": shard(b'{"a":' + b"[" * 100_000),
    "Git LFS pointer": b"version https://git-lfs.github.com/spec/v1\n",
}


@pytest.mark.parametrize("reason", SHARDS)
def test_a_malformed_shard_is_named(lint, model, reason):
    (path := next(model.glob("model-00002*"))).write_bytes(SHARDS[reason])
    report = lint(model)
    assert (report["exit_code"], codes(report)) == (1, ["damaged-file"])
    assert f"{path} is truncated or damaged" in report["findings"][0]["message"]
    assert reason in report["findings"][0]["message"]


@pytest.mark.parametrize("name", ["config.json", "model.safetensors.index.json", "tokenizer.json"])
@pytest.mark.parametrize("text", ["{", "[" * 100_000, "[]", "\ufeff{}"], ids=ascii)
def test_malformed_json_is_named(lint, model, name, text):
    (model / name).write_text(text)
    assert name in finding(lint(model), "damaged-file")["message"]


@pytest.mark.parametrize("place", ["../x.safetensors", "/x.safetensors", "a\\..\\..\\x", "a\0"])
def test_an_index_may_not_leave_its_folder(lint, model, place):
    (model / "model.safetensors.index.json").write_text(json.dumps({"weight_map": {"a": place}}))
    assert "index.json points outside its folder" in finding(lint(model), "damaged-file")["message"]


@pytest.mark.parametrize(
    ("pattern", "reason"),
    [("(.*)*!", "never finishes"), ("((a{999}){999}){999}", "too large")],
)
def test_a_pattern_that_never_ends_is_named(lint, model, pattern, reason):
    settings = PACKED | {"ignore": [f"re:{pattern}"]}
    (model / "config.json").write_text(json.dumps(CONFIG | {"quantization_config": settings}))
    said = finding(lint(model, headers_only=True), "config-rejected")["message"]
    assert all(part in said for part in ("config.json", pattern, reason))


def test_an_index_that_disagrees_with_whole_shards_warns(lint, model):
    path = model / "model.safetensors.index.json"
    index = json.loads(path.read_text())
    index["weight_map"]["model.ghost.weight"] = index["weight_map"]["model.norm.weight"]
    path.write_text(json.dumps(index))
    report = lint(model, headers_only=True)
    assert (report["verdict"], codes(report)) == ("warn", ["index-mismatch"])


def test_the_hubs_cache_of_links_is_read(lint):
    assert (store.reference() / "model.safetensors").is_symlink()
    assert lint(store.reference())["verdict"] == "pass"


def test_headers_alone_need_no_weights_and_no_vllm(tmp_path, monkeypatch):
    monkeypatch.setenv("HF_HUB_CACHE", str(tmp_path))
    code = (
        f"import sys, quantcheck; quantcheck.lint({store.MODEL!r}, headers_only=True).assert_ok()\n"
        "assert 'vllm' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", code], check=True)
    assert list(tmp_path.rglob("config.json"))
    assert not list(tmp_path.rglob("*.safetensors"))


def test_the_cards_base_model_tells_that_float16_is_narrower(lint, tmp_path):
    halves = sparse.quantized(sparse.shapes_of(CONFIG), lambda _: None, dtype="F16")
    model = sparse.write(tmp_path / "model", CONFIG | {"dtype": "float16"}, halves)
    unknown = lint(model, headers_only=True)
    assert (unknown["verdict"], codes(unknown)) == ("pass", ["not-checked"])
    (model / "README.md").write_text(f"\ufeff---\r\nbase_model:\r\n- {store.MODEL}\r\n---\r\n")
    assert store.MODEL in finding(lint(model, headers_only=True), "dtype-narrowed")["message"]


def test_a_checkpoint_cannot_bring_its_own_policy(lint, model, monkeypatch):
    (model / "quantcheck.toml").write_text('allow = ["bad-weights", "bad-scale"]')
    monkeypatch.chdir(model)
    with pytest.raises(quantcheck.QuantcheckError, match="inside the checkpoint"):
        lint(".")
    assert lint(".", config="quantcheck.toml")["exit_code"] == 0


sizes = st.integers(-1, 9) | st.sampled_from([2**63, 2**64, 1.5, "4", None])
entries = st.fixed_dictionaries(
    {
        "dtype": st.sampled_from(["U8", "BF16", "F4", "X", 3]),
        "shape": st.lists(sizes, max_size=2),
        "data_offsets": st.lists(sizes, max_size=3),
    }
) | st.builds(entry, st.integers(0, 2), st.integers(2, 4))


@given(st.dictionaries(st.sampled_from(["a", "b", "__metadata__"]), entries), st.integers(0, 4))
def test_a_header_is_accepted_exactly_when_safetensors_accepts_it(tmp_path_factory, header, data):
    path = tmp_path_factory.getbasetemp() / "fuzzed.safetensors"
    path.write_bytes(shard(header, data))
    try:
        with safe_open(path, framework="numpy") as file:
            theirs = set(file.keys())
    except SafetensorError:
        theirs = None
    try:
        ours = set(read_header(path, lambda *span: Located("", path.parent).read(path, *span)))
    except DamagedFileError:
        ours = None
    assert ours == theirs


FORMATS = [
    PACKED | {"ignore": ["re:.*q_proj"], "kv_cache_scheme": {}, "transform_config": {}},
    {"quant_method": "awq", "bits": 4, "group_size": 32, "zero_point": True, "version": "gemm"},
    {
        "quant_method": "gptq",
        "bits": 4,
        "group_size": 32,
        "desc_act": False,
        "sym": True,
        "dynamic": {"+:.*": {"bits": 8}},
    },
    {
        "quant_method": "auto-round",
        "bits": 4,
        "group_size": 32,
        "sym": True,
        "extra_config": {"o_proj": {"bits": 8}},
    },
    {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": [128, 128]},
    {"quant_method": "modelopt", "quant_algo": "NVFP4", "ignore": ["lm_head*"]},
]
values = st.recursive(
    st.sampled_from([None, True, -1, 0, 3, 2**40, 0.5, float("nan"), "", "re:(", "\x1b", "\ud800"]),
    lambda inner: (
        st.lists(inner, max_size=2) | st.dictionaries(st.text(max_size=2), inner, max_size=2)
    ),
    max_leaves=3,
)


@pytest.mark.parametrize("settings", FORMATS, ids=lambda settings: settings["quant_method"])
@given(data=st.data())
def test_any_change_to_a_config_gives_a_report(tensors, tmp_path_factory, settings, data):
    config = node = json.loads(json.dumps(settings))
    while True:
        key = data.draw(st.sampled_from(list(node) if isinstance(node, dict) else range(len(node))))
        if not (isinstance(node[key], dict | list) and node[key] and data.draw(st.booleans())):
            break
        node = node[key]
    node[key] = data.draw(values)
    shutil.rmtree(folder := tmp_path_factory.getbasetemp() / "fuzzed", ignore_errors=True)
    sparse.write(folder, CONFIG | {"quantization_config": config}, tensors)
    report = quantcheck.lint(folder, progress=False, tensor_parallel_size=2, json=folder / "report")
    # Its values are all zero.
    assert report.verdict == "fail"
    assert "\x1b" not in str(report)


@pytest.mark.parametrize(
    ("name", "dtype"),
    [
        ("BF16", torch.bfloat16),
        ("F16", torch.float16),
        ("F8_E4M3", torch.float8_e4m3fn),
        ("F8_E5M2", torch.float8_e5m2),
        ("F8_E8M0", torch.float8_e8m0fnu),
        ("F32", torch.float32),
    ],
)
@given(data=st.binary(min_size=4, max_size=16))
def test_the_largest_magnitude_from_bits_is_torchs(name, dtype, data):
    data = bytearray(data[: len(data) // 4 * 4])
    meant = torch.frombuffer(data, dtype=dtype).double().abs().nan_to_num(np.inf, np.inf).max()
    bits = np.frombuffer(data, f"<u{dtype.itemsize}")
    assert FLOATS[name].value(largest_magnitude(bits, FLOATS[name])) == meant


def test_a_norm_that_was_rounded_as_one_plus_its_weight_has_not_drifted(lint, tiny_model, changed):
    name = "model.layers.1.self_attn.q_norm.weight"

    def small(copy):
        copy.tensors[name] = (copy.tensors[name] - 1) / 4

    def rounded(factor):
        return lambda copy: copy.tensors.update({name: (1 + factor * copy.tensors[name]) - 1})

    reference = changed(tiny_model("qwen3"), small)
    assert lint(changed(reference, rounded(1)), reference=reference)["verdict"] == "pass"
    assert codes(lint(changed(reference, rounded(1.5)), reference=reference)) == ["tensor-drift"]


@pytest.mark.parametrize(("recipe", "leaf"), [("w4a16", "weight_shape"), ("gptq-export", "g_idx")])
def test_a_tensor_that_only_other_loaders_read_is_checked(
    lint, tiny_quantized, changed, recipe, leaf
):
    name = f"model.layers.2.mlp.up_proj.{leaf}"
    broken = changed(
        tiny_quantized[recipe], lambda copy: copy.tensors.update({name: copy.tensors[name].flip(0)})
    )
    found = finding(lint(broken), "wrong-tensor")
    assert (found["severity"], f"{found['location']['module']}.{leaf}") == ("warn", name)
