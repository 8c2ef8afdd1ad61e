import re
from contextlib import suppress
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from quantcheck import QuantcheckError
from quantcheck._options.declared import Flags
from quantcheck._options.option import options_of
from quantcheck._options.policy import KEYS, Policy, load_policy
from quantcheck._runner.preflight.policy import found_policy
from zoo.store import ROOT

CLEAN = 'preset = "quick"\nmax-kl = 0.1\nallow = ["fp16-headroom"]\nmax-model-len = 4096\n'
EXPECTED = {"preset": "quick", "max_kl": 0.1, "allow": ("fp16-headroom",), "max_model_len": 4096}


def values(policy):
    return policy.values


def loaded(folder, data, name="quantcheck.toml"):
    (folder / name).write_bytes(data if isinstance(data, bytes) else data.encode())
    return load_policy(folder / name)


def test_a_policy_of_format_1_is_read_whole(monkeypatch):
    monkeypatch.chdir(ROOT)
    folder = ROOT / "tests"
    assert values(load_policy(folder / "policy-version-1.toml")) == {
        "preset": "quick",
        "prompts": "tests/data/prompts.jsonl",
        "prompts_split": "test[:200]",
        "prompts_column": "question",
        "chat_template_kwargs": {"enable_thinking": False},
        "max_new_tokens": 64,
        "engine": "vllm",
        "max_kl": 0.1,
        "max_kl_p99": 1.5,
        "min_top1": 0.85,
        "max_perplexity_ratio": 1.1,
        "baseline": "tests/last-release.json",
        "strict": True,
        "allow": ("fp16-headroom", "layer-diverges:model.layers.0.*", "compiled"),
        "vllm_version": "0.32",
        "engine_args": "--max-num-seqs 64",
        "ref_args": ("-tp", "4"),
        "dtype": "bfloat16",
        "kv_cache_dtype": "fp8",
        "quantization": "awq_marlin",
        "tensor_parallel_size": 2,
        "pipeline_parallel_size": 1,
        "enable_expert_parallel": True,
        "max_model_len": 32_768,
        "gpu_memory_utilization": 0.9,
        "trust_remote_code": False,
    }


@pytest.mark.parametrize(
    "data",
    [
        CLEAN,
        CLEAN.encode("utf-8-sig"),
        CLEAN.replace("\n", "\r\n").encode("utf-16"),
        CLEAN.replace("max-kl", "max_kl").replace("quick", "Quick"),
        CLEAN.replace("0.1", '"0.1"').replace("4096", '"4K"'),
        CLEAN.replace("[", "").replace("]", ""),
        f"format_version = 1\n{CLEAN}",
        f"[tool.quantcheck]\n{CLEAN}",
    ],
)
def test_a_policy_reads_the_same_however_it_was_typed(tmp_path, data):
    assert values(loaded(tmp_path, data)) == EXPECTED


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("max-lk = 0.1", "unknown key max-lk. Did you mean max-kl?"),
        ("[budgets]\nmax-kl = 1", "unknown key budgets. The keys are preset,"),
        ('path = "a"', "unknown key path"),
        ("max-kl = 1\nmax_kl = 2", "max-kl and max_kl are the same key"),
        ("max-kl = 1\n[tool.quantcheck]", "move max-kl below"),
        ("[quantcheck]\nmax-kl = 1", "Write [tool.quantcheck]"),
        ("max-kl = true", "must be a number"),
        ("max-kl = nan", "finite"),
        ("max-kl = 0,1", "is not TOML"),
        ("min-top1 = 90", "min-top1 = 90: Input should be less than or equal to 1"),
        ("vllm-version = 0.30", "valid string"),
        ('prompts = " "', "it is empty"),
        ('prompts = "C:\\Users\\me.txt"', "single quotes"),
        ('preset = "fast"', "choose quick, standard, thorough"),
        ('allow = ["repetitions"]', "Did you mean repetition?"),
        ('dtype = "bf16"', "dtype = 'bf16': Input should be 'auto', 'half'"),
        ('engine-args = "\'"', "no closing quotation"),
        ("format-version = 2\nnew-key = 1", "Upgrade quantcheck"),
        ("format-version = 0", "write 1"),
    ],
)
def test_a_mistake_is_named_with_its_file(tmp_path, text, message):
    with pytest.raises(QuantcheckError, match=f"quantcheck.toml.*{re.escape(message)}"):
        loaded(tmp_path, text)


SECRET = "hf_Zq7RkV2mXw9LpT4cNb8YsD3fGh6JuA1e"


@pytest.mark.parametrize(
    "line",
    [
        "engine-args = --hf-token {}",
        'engine-args = "--hf-token {}',
        'engine-args = "--hf-token \'{}"',
        'engine-args = "--hf-token {}" --port 1',
        'engine-args = ["--hf-token", "{}", "--port", 1]',
        'engine-args = {{ hf-token = "{}" }}',
        'ref-args = [["--api-key={}"]]',
        'engine-args = "-tp {}"',
        'dtype = "auto --hf-token {}"',
        'max-model-len = "4096 --hf-token {}"',
        'preset = "quick --hf-token {}"',
        'allow = "--hf-token {}"',
        'format-version = "{}"',
        'HF_TOKEN = "{}"',
        "HF_TOKEN={}",
        '"--hf-token {}" = true',
        "{} = 1",
        "[{0}]\n[{0}]",
        "a = {{ {0} = 1, {0} = 2 }}",
        "a = {{ {0} = 1 }}\na.{0}.b = 2",
    ],
)
def test_a_mistake_never_quotes_a_secret(tmp_path, line):
    with pytest.raises(QuantcheckError, match=r"quantcheck\.toml") as refusal:
        loaded(tmp_path, line.format(SECRET))
    assert SECRET[3:11].lower() not in str(refusal.value).lower()


def test_the_nearest_policy_upwards_is_used(tmp_path, monkeypatch):
    (deep := tmp_path / "package/tests").mkdir(parents=True)
    monkeypatch.chdir(deep)
    assert found_policy(deep, []) == Policy()
    (tmp_path / "quantcheck.toml").write_text("max-kl = 1")
    (tmp_path / "package/pyproject.toml").write_text("[tool.ruff]")
    (deep / "pyproject.toml").write_text("Another tool's mistake")
    found = found_policy(deep, [])
    assert (found.name, found.values) == ("../../quantcheck.toml", {"max_kl": 1})
    (tmp_path / "package/pyproject.toml").write_text("[tool.quantcheck]\nstrict = true")
    assert values(found_policy(deep, [])) == {"strict": True}


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({"pyproject.toml": "[tool.quantchek]\nmax-kl = 1"}, r"\[tool.quantchek\] is not read"),
        ({"pyproject.toml": "[tools.quantcheck]\nmax-kl = 1"}, "is not read"),
        ({"pyproject.toml": "[tool.quantcheck]\nmax-kl ="}, "is not TOML"),
        ({"pyproject.toml": "[tool.quantcheck]", "quantcheck.toml": ""}, "Keep one of them"),
    ],
)
def test_a_policy_is_never_passed_over_silently(tmp_path, monkeypatch, files, message):
    for name, text in files.items():
        (tmp_path / name).write_text(text)
    monkeypatch.chdir(tmp_path)
    with pytest.raises(QuantcheckError, match=message):
        found_policy(Path.cwd(), [])


def test_a_file_that_is_named_must_hold_a_policy(tmp_path):
    with pytest.raises(QuantcheckError, match=r"no \[tool.quantcheck\] table"):
        loaded(tmp_path, "[project]", "pyproject.toml")
    with pytest.raises(QuantcheckError, match="Can't read"):
        load_policy(tmp_path / "absent.toml")


def test_paths_are_beside_the_file_and_a_data_sets_id_stays_an_id(tmp_path, monkeypatch):
    (tmp_path / "data/saved").mkdir(parents=True)
    monkeypatch.chdir(tmp_path / "data")
    for path in ("data/absent.csv", "data/saved", "data/saved:en", "../up.txt"):
        policy = loaded(tmp_path, f'prompts = "{path}"\nbaseline = "last/report"')
        assert policy.values["prompts"] == f"../{path}"
        assert policy.values["baseline"] == "../last/report"
    for name in ("org/chats-2.5", "org/chats:20231101.en@refs/pr/1"):
        assert loaded(tmp_path, f'prompts = "{name}"').values["prompts"] == name


def test_every_engine_flag_is_a_key_and_every_key_is_in_the_manual():
    assert set(options_of(Flags)) < set(KEYS)
    manual = (ROOT / "docs/pipelines.md").read_text()
    keys = [name.replace("_", "-") for name in KEYS]
    assert [key for key in keys if f"`{key}`" not in manual] == []


toml_values = st.sampled_from(
    [
        "1",
        "-1",
        "0.5",
        "inf",
        "true",
        '""',
        '"a"',
        '"\\u0000"',
        "[]",
        "[1]",
        "{a = 1}",
        "2026-01-15",
    ]
)


@given(st.dictionaries(st.sampled_from([*KEYS, "path", "tool"]), toml_values, max_size=2))
def test_any_value_is_read_or_refused(tmp_path_factory, table):
    text = "".join(f"{key} = {value}\n" for key, value in table.items())
    with suppress(QuantcheckError):
        assert set(values(loaded(tmp_path_factory.mktemp("policy"), text))) <= set(table)
