"""Config, generation config and tokenizer, held to what transformers makes of them."""

import json
import shutil
import subprocess
import sys

import pytest
import transformers
from hypothesis import HealthCheck, example, given, settings
from hypothesis import strategies as st

from quantcheck import QuantcheckError
from quantcheck._lint.loading import ordinary
from quantcheck._prompts.encode import load_tokenizer
from zoo import sparse, store
from zoo.command import codes, finding
from zoo.editing import Copy
from zoo.lint_cases import weights_setting

WORDS = ["", "int9", "float16", "silu", "gelu", "default", "linear", "yarn", "left", "<s>", "{%"]
LEAVES = (
    st.none() | st.booleans() | st.sampled_from([-1, 0, 1, 2, 3, 32, 128, 0.5, 1e-6, 2.0, *WORDS])
)
KEYS = st.sampled_from(["rope_type", "type", "factor", "rope_theta", "content", "0"])
VALUES = st.recursive(
    LEAVES,
    lambda it: st.lists(it, max_size=2) | st.dictionaries(KEYS, it, max_size=2),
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
def sound(tiny_model, tmp_path_factory):
    """With a small vocabulary, which loads quickly."""
    folder = shutil.copytree(tiny_model(), tmp_path_factory.mktemp("sound") / "model")
    whole = json.loads((folder / "tokenizer.json").read_text("utf-8"))
    vocabulary = {word: n for word, n in whole["model"]["vocab"].items() if n < 200}
    whole["model"] |= {"vocab": vocabulary, "merges": []}
    (folder / "tokenizer.json").write_text(json.dumps(whole))
    return folder


@pytest.fixture
def model(sound, tmp_path):
    folder = shutil.copytree(sound, tmp_path / "model")

    def changed(name, change):
        original = json.loads((sound / name).read_text("utf-8"))
        (folder / name).write_text(json.dumps(original | change))
        return folder

    return changed


CONFIG_KEYS = {*ordinary._Config.model_fields, *ordinary._UNUSUAL, "architectures", "model_type"}


@REUSING
@given(changes(CONFIG_KEYS - {"quantization_config"}))
@example({"rms_norm_eps": None})
@example({"rms_norm_eps": 1})
@example({"dtype": "int9"})
def test_a_config_that_transformers_refuses_never_passes(lint, model, change):
    folder = model("config.json", change)
    report = lint(folder, headers_only=True)
    assert opens(transformers.AutoConfig.from_pretrained, folder) or report["exit_code"]


@pytest.mark.parametrize("family", ["llama", "mistral", "qwen2", "qwen3", "qwen3_moe"])
def test_the_shortcut_takes_no_value_that_the_familys_own_class_refuses(family):
    kind = transformers.CONFIG_MAPPING[family]
    usual = json.loads(kind().to_json_string())
    assert ordinary.is_ordinary_config(usual)
    for key in sorted({*kind().to_dict(), *CONFIG_KEYS} - {"architectures", "model_type"}):
        for value in (None, True, 1, 0.5, -1, "x", [], {}):
            if ordinary.is_ordinary_config(usual | {key: value}):
                assert opens(kind.from_dict, usual | {key: value}), (key, value)


@REUSING
@given(changes({"rope_scaling", "rope_parameters", "rope_theta", "head_dim", "rms_norm_eps"}))
@example({"rope_scaling": {"rope_type": "linear", "factor": 8.0}})
@example({"rope_theta": 2.0})
@example({"rope_parameters": {"factor": None}})
def test_drift_is_what_transformers_reads(lint, model, sound, change):
    def meaning(folder):
        config = transformers.AutoConfig.from_pretrained(folder)
        given = config.rope_parameters.items()
        rope = {key: it for key, it in given if key != "type" and it is not None}
        return rope, config.head_dim, config.rms_norm_eps

    folder = model("config.json", change)
    report = lint(folder, reference=sound, headers_only=True)
    if opens(meaning, folder):
        assert ("config-drift" in codes(report)) == (meaning(folder) != meaning(sound))


@REUSING
@given(changes({*ordinary.TokenizerConfig.model_fields, "auto_map", "mask_token"}))
def test_a_tokenizer_that_transformers_refuses_never_passes(lint, model, change):
    folder = model("tokenizer_config.json", change)
    loads = opens(lambda it: load_tokenizer(str(it), trust_remote_code=False), folder)
    # One that loads may have gained a token from its settings.
    report = lint(folder, headers_only=True)
    assert (report["exit_code"] == 0 or codes(report) == ["tokens-past-embedding"]) == loads


@REUSING
@given(changes({"model", "added_tokens", "post_processor", "decoder", "padding", "truncation"}))
def test_a_damaged_tokenizer_json_is_a_verdict_and_no_crash(lint, model, change):
    folder = model("tokenizer.json", change)
    loads = opens(lambda it: load_tokenizer(str(it), trust_remote_code=False), folder)
    assert loads or lint(folder, headers_only=True)["exit_code"] == 1


@REUSING
@given(changes({*ordinary.GenerationConfig.model_fields, "num_beams", "cache_implementation"}))
def test_a_generation_config_that_transformers_refuses_never_passes(lint, model, change):
    folder = model("generation_config.json", change)
    report = lint(folder, headers_only=True)
    assert opens(transformers.GenerationConfig.from_pretrained, folder) or report["exit_code"] == 1


@pytest.mark.parametrize("which", ["reference", "w8a8"])
def test_a_real_llama_is_judged_without_importing_transformers(small, which):
    folder = small.get(which) or store.reference()
    program = (
        "import sys, quantcheck; report = quantcheck.lint(sys.argv[1], headers_only=True); "
        "print(report.verdict, *{'transformers', 'torch', 'numpy'} & sys.modules.keys())"
    )
    done = subprocess.run([sys.executable, "-c", program, folder], capture_output=True, text=True)
    assert done.stdout.split() == ["pass"], done.stderr


def test_the_class_must_be_one_that_the_chosen_release_has(lint, tiny_model, changed):
    hybrid = tiny_model("qwen3_5")
    assert "not-checked" not in codes(lint(hybrid, vllm_version="0.32", headers_only=True))
    old = lint(hybrid, vllm_version="0.13", headers_only=True)
    assert "0.13 has no class Qwen3_5" in finding(old, "not-checked")["message"]
    nameless = lint(changed(tiny_model(), lambda it: it.config.pop("architectures")))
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
        it["message"] for it in lint(changed(tiny_quantized["gptq-export"], several))["findings"]
    ]
    for cause in ("3-bit GPTQ", "desc_act", "generation_config.json", "no tokenizer"):
        assert any(cause in it for it in said), cause
    malformed = changed(
        tiny_quantized["awq-export"], lambda it: it.quantization.update(bits="x", zero_point=[])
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


def test_weights_that_a_server_would_load_instead_are_not_assumed_sound(lint, tiny_model, tmp_path):
    folder = Copy(tiny_model()).save(tmp_path / "both")
    sparse.write_shard(folder / "consolidated.safetensors", {"output.weight": ("BF16", [2, 2])})
    report = lint(folder)
    assert report["verdict"] == "inconclusive"
    assert "consolidated.safetensors" in report["stdout"]
    assert lint(folder, engine_args="--load-format safetensors")["verdict"] == "pass"
    (folder / "model.safetensors").unlink()
    (folder / "params.json").write_text("{}")
    with pytest.raises(QuantcheckError, match="Mistral's own format"):
        lint(folder)
