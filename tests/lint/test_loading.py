"""Config, generation config and tokenizer, held to what transformers makes of them."""

import json
import shutil

import pytest
import transformers
from hypothesis import HealthCheck, example, given, settings
from hypothesis import strategies as st

from quantcheck import QuantcheckError
from quantcheck._lint.loading.generation import SAMPLING
from quantcheck._prompts.encode import load_tokenizer
from zoo import sparse, store
from zoo.command import codes, finding
from zoo.editing import Copy
from zoo.lint_cases import weights_setting

pytestmark = pytest.mark.integration
STRINGS = ["", "int9", "float16", "silu", "gelu", "default", "linear", "yarn", "left", "<s>", "{%"]
LEAVES = (
    st.none() | st.booleans() | st.sampled_from([-1, 0, 1, 2, 3, 32, 128, 0.5, 1e-6, 2.0, *STRINGS])
)
KEYS = st.sampled_from(["rope_type", "type", "factor", "rope_theta", "content", "0"])
VALUES = st.recursive(
    LEAVES,
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(KEYS, inner, max_size=2),
    max_leaves=3,
)
REUSING = settings(suppress_health_check=[HealthCheck.function_scoped_fixture])


def changes(keys):
    return st.dictionaries(st.sampled_from(sorted(keys)), VALUES, min_size=1, max_size=2)


def opens(load, folder):
    try:
        load(folder)
    except Exception:
        return False
    return True


@pytest.fixture(scope="module")
def healthy(tiny_model, tmp_path_factory):
    """With a small vocabulary, which loads quickly."""
    folder = shutil.copytree(tiny_model(), tmp_path_factory.mktemp("healthy") / "model")
    whole = json.loads((folder / "tokenizer.json").read_text("utf-8"))
    vocabulary = {word: n for word, n in whole["model"]["vocab"].items() if n < 200}
    whole["model"] |= {"vocab": vocabulary, "merges": []}
    (folder / "tokenizer.json").write_text(json.dumps(whole))
    return folder


@pytest.fixture
def model(healthy, tmp_path):
    folder = shutil.copytree(healthy, tmp_path / "model")

    def changed(name, change):
        original = json.loads((healthy / name).read_text("utf-8"))
        (folder / name).write_text(json.dumps(original | change))
        return folder

    return changed


CONFIG_KEYS = {
    *transformers.LlamaConfig().to_dict(),
    *("torch_dtype", "rope_theta", "rope_scaling", "layer_types", "sliding_window", "auto_map"),
    *("num_labels", "per_layer_config", "configuration_files", "partial_rotary_factor"),
    *("text_config", "decoder", "generator", "num_heads"),
}
TOKENIZER_KEYS = {
    *("tokenizer_class", "backend", "auto_map", "chat_template", "model_max_length", "errors"),
    *("added_tokens_decoder", "additional_special_tokens", "extra_special_tokens", "legacy"),
    *("bos_token", "eos_token", "pad_token", "unk_token", "mask_token", "vocab_size"),
    *("padding_side", "truncation_side", "model_input_names", "split_special_tokens"),
    *("add_bos_token", "add_eos_token", "add_prefix_space", "clean_up_tokenization_spaces"),
}
GENERATION_KEYS = {
    *SAMPLING,
    *("bos_token_id", "pad_token_id", "eos_token_id", "do_sample", "use_cache", "max_length"),
    *("output_attentions", "output_hidden_states", "num_beams", "cache_implementation"),
}


@REUSING
@given(changes(CONFIG_KEYS))
@example({"rms_norm_eps": None})
@example({"rms_norm_eps": 1})
@example({"dtype": "int9"})
def test_a_config_that_transformers_refuses_never_passes(lint, model, change):
    folder = model("config.json", change)
    report = lint(folder, headers_only=True)
    assert opens(transformers.AutoConfig.from_pretrained, folder) or report["exit_code"]


@pytest.mark.parametrize("change", [{"rms_norm_eps": None}, {"dtype": "int9"}])
def test_a_refused_config_is_not_blamed_on_the_tokenizer(lint, model, change):
    report = lint(model("config.json", change), headers_only=True)
    assert "config-rejected" in codes(report)
    assert "damaged-file" not in codes(report)


def test_a_padding_id_past_the_vocabulary_does_not_stop_lint(lint, model):
    report = lint(model("config.json", {"pad_token_id": 10**6}), headers_only=True)
    assert report["verdict"] == "pass", report["stdout"]


@REUSING
@given(changes({"rope_scaling", "rope_parameters", "rope_theta", "head_dim", "rms_norm_eps"}))
@example({"rope_scaling": {"rope_type": "linear", "factor": 8.0}})
@example({"rope_theta": 2.0})
@example({"rope_parameters": {"factor": None}})
def test_drift_is_what_transformers_reads(lint, model, healthy, change):
    def meaning(folder):
        config = transformers.AutoConfig.from_pretrained(folder)
        given = config.rope_parameters.items()
        rope = {key: value for key, value in given if key != "type" and value is not None}
        return rope, config.head_dim, config.rms_norm_eps

    folder = model("config.json", change)
    report = lint(folder, reference=healthy, headers_only=True)
    if opens(meaning, folder):
        assert ("config-drift" in codes(report)) == (meaning(folder) != meaning(healthy))


@REUSING
@given(changes(TOKENIZER_KEYS))
def test_a_tokenizer_that_transformers_refuses_never_passes(lint, model, change):
    folder = model("tokenizer_config.json", change)
    loads = opens(lambda path: load_tokenizer(str(path), trust_remote_code=False), folder)
    # One that loads may have gained a token from its settings.
    report = lint(folder, headers_only=True)
    assert (report["exit_code"] == 0 or codes(report) == ["tokens-past-embedding"]) == loads


@REUSING
@given(changes({"model", "added_tokens", "post_processor", "decoder", "padding", "truncation"}))
def test_a_damaged_tokenizer_json_is_a_verdict_and_no_crash(lint, model, change):
    folder = model("tokenizer.json", change)
    loads = opens(lambda path: load_tokenizer(str(path), trust_remote_code=False), folder)
    assert loads or lint(folder, headers_only=True)["exit_code"] == 1


@REUSING
@given(changes(GENERATION_KEYS))
def test_a_generation_config_that_transformers_refuses_never_passes(lint, model, change):
    folder = model("generation_config.json", change)
    report = lint(folder, headers_only=True)
    assert opens(transformers.GenerationConfig.from_pretrained, folder) or report["exit_code"] == 1


@pytest.mark.parametrize("which", ["reference", "w8a8"])
def test_a_real_llama_passes_on_its_headers(lint, small, which):
    assert lint(small.get(which) or store.reference(), headers_only=True)["verdict"] == "pass"


def test_the_class_must_be_one_that_the_chosen_release_has(lint, tiny_model, changed):
    hybrid = tiny_model("qwen3_5")
    assert "not-checked" not in codes(lint(hybrid, vllm_version="0.32", headers_only=True))
    old = lint(hybrid, vllm_version="0.13", headers_only=True)
    assert "0.13 has no class Qwen3_5" in finding(old, "not-checked")["message"]
    nameless = lint(changed(tiny_model(), lambda copy: copy.config.pop("architectures")))
    assert '["LlamaForCausalLM"]' in finding(nameless, "config-rejected")["fix"]


@pytest.mark.parametrize(
    ("release", "verdict"), [("0.11", "fail"), ("0.13", "fail"), ("0.14", "pass")]
)
def test_keys_that_an_old_compressed_tensors_refuses(
    lint, tiny_quantized, changed, release, verdict
):
    newer = weights_setting(scale_dtype=None, zp_dtype="torch.int8")
    report = lint(changed(tiny_quantized["w4a16"], newer), vllm_version=release)
    assert report["verdict"] == verdict, report["stdout"]
    assert ('"scale_dtype" and "zp_dtype"' in " ".join(report["stdout"].split())) == (
        verdict == "fail"
    )


def test_every_cause_is_reported_at_once(lint, tiny_quantized, changed):
    def several(copy):
        copy.quantization.update(bits=3, desc_act=True)
        copy.texts["generation_config.json"] = "{"
        copy.left_out.append("tokenizer*")

    said = [
        found["message"]
        for found in lint(changed(tiny_quantized["gptq-export"], several))["findings"]
    ]
    for cause in ("3-bit GPTQ", "desc_act", "generation_config.json", "no tokenizer"):
        assert any(cause in message for message in said), cause
    malformed = changed(
        tiny_quantized["awq-export"], lambda copy: copy.quantization.update(bits="x", zero_point=[])
    )
    assert codes(lint(malformed)).count("config-rejected") == 2


@pytest.mark.parametrize("recipe", ["w4a16", "gptq-export", "awq-export"])
def test_a_dead_head_is_found_in_each_packing(lint, tiny_quantized, changed, recipe):
    module = "model.layers.1.self_attn.k_proj"

    def kill(copy):
        codes = copy.tensors.get(f"{module}.weight_packed")
        codes = copy.tensors[f"{module}.qweight"].T if codes is None else codes
        codes[len(codes) // 2 :] = 0x88888888 - 2**32

    found = finding(lint(changed(tiny_quantized[recipe], kill)), "bad-weights")
    assert (found["location"]["module"], found["severity"]) == (module, "warn")
    assert "1 of its 2 heads" in found["message"]


def test_weights_that_a_server_would_load_instead_are_not_assumed_valid(lint, tiny_model, tmp_path):
    folder = Copy(tiny_model()).save(tmp_path / "both")
    sparse.write_shard(folder / "consolidated.safetensors", {"output.weight": ("BF16", [2, 2])})
    report = lint(folder)
    assert report["verdict"] == "inconclusive"
    assert "consolidated.safetensors" in report["stdout"]
    # With that alone, vLLM would still take the config from params.json.
    assert lint(folder, engine_args="--load-format safetensors")["verdict"] == "inconclusive"
    assert lint(folder, engine_args="--load-format hf --config-format hf")["verdict"] == "pass"
    (folder / "model.safetensors").unlink()
    (folder / "params.json").write_text("{}")
    with pytest.raises(QuantcheckError, match="Mistral's own format"):
        lint(folder)
