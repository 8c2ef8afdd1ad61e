"""Pasted flags mean to lint what they mean to vLLM."""

import json
import shlex
import shutil

import pytest

from quantcheck import QuantcheckError
from quantcheck._options.arguments import Argument, aliases
from quantcheck._options.declared import Flags
from quantcheck._options.flags import EngineFlags
from quantcheck._options.option import explicit_options
from quantcheck._options.pasted import every_flag
from zoo import lint_cases
from zoo.command import codes, finding, skipped

YAML = "# Ours.\nmodel: x\ntensor_parallel_size: 2\nenforce-eager: true\ndisable-log-stats: false\n"
PASTED = [
    "--tensor-parallel 2",
    "--tensor_parallel=2 --pipeline 1",
    "-tp 4 --tensor-parallel-size=2",
    "--config serve.yaml",
    "-tp 2 --config other.yaml",
    "-tp=2 -O3 -dp 2 -cc.mode 0 --device-memory-utilization 0.5 --lora-modules a=b c=d",
    "--trust-remote --no-trust-remote-code -tp 2 --max-model 1k --gpu-mem 0.5",
]


@pytest.fixture(autouse=True)
def _files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "serve.yaml").write_text(YAML)
    (tmp_path / "other.yaml").write_text("tensor-parallel-size: 1\ntrust-remote-code: false")


@pytest.fixture(scope="module")
def vllms_parser():
    from quantcheck._engines.vllm.flags import _serve_parser

    return _serve_parser()


@pytest.mark.parametrize("pasted", PASTED)
def test_each_spelling_gives_what_vllms_parser_gives(vllms_parser, pasted):
    ours = EngineFlags().followed_by(pasted)
    theirs = vars(vllms_parser.parse_args(shlex.split(pasted)))
    replaced = {"config": None, "model": None}
    assert vars(vllms_parser.parse_args(ours.argv())) | replaced == theirs | replaced
    assert explicit_options(ours, Flags).items() <= theirs.items()
    assert ours.tensor_parallel_size == 2


def test_every_flag_of_the_installed_vllm_is_known(vllms_parser):
    flags = {name for name in vllms_parser._option_string_actions if name.startswith("--")}
    assert {
        name for name in flags if not {name, name.replace("--no-", "--")} & every_flag()
    } == set()


def test_each_flag_takes_what_vllms_parser_says(vllms_parser):
    for name, action in vllms_parser._option_string_actions.items():
        whole = aliases().get(name) or aliases().get(name.replace("--no-", "--")) or name
        argument = Argument(whole)
        assert argument.positive_name == action.option_strings[0], name
        assert (argument.kind == "switch") == (action.nargs == 0), name
        assert argument.takes_a_list == (action.nargs == "+"), name


@pytest.mark.parametrize(
    "pasted",
    [
        """--hf-overrides '{"a": 1}' --hf-overrides '{"b": 2}'""",
        """--hf-overrides.a.b 1 --hf-overrides '{"c": 2}' --hf-overrides.a.d=x""",
        "--hf_overrides.layer_types+ a,b",
    ],
)
def test_a_json_flag_holds_what_vllms_parser_gives(vllms_parser, pasted):
    theirs = vllms_parser.parse_args(shlex.split(pasted)).hf_overrides
    assert EngineFlags().followed_by(pasted).extra_object("--hf-overrides") == theirs


def test_the_engine_gets_every_flag_but_those_that_are_named():
    from quantcheck._engines.vllm.flags import engine_settings

    flags = EngineFlags(folders=(("--tokenizer", "/snapshot"),)).followed_by(
        "--gpu-memory-utilization 0.92 --tokenizer org/other --tokenizer-revision v2 --port 80 "
        "--enable-lora --max-lora-rank 8 --lora-modules a=b --chat-template t.jinja -dpl 2"
    )
    # That share is vLLM's default, and not ours.
    settings = {"gpu_memory_utilization": 0.92, "tokenizer": "/snapshot"}
    assert engine_settings(flags) == (settings, ["--port"])
    with pytest.raises(QuantcheckError, match="vLLM refuses") as refused:
        engine_settings(EngineFlags(extra=("--kv-transfer-config", '{"password": hunter2024}')))
    assert "hunter2024" not in str(refused.value)


@pytest.mark.parametrize("pasted", PASTED[:4])
def test_each_spelling_fails_as_the_plain_one_does(lint, tiny_quantized, changed, pasted):
    odd = changed(tiny_quantized["w4a16"], lint_cases.mlp_cut_to(224))
    assert (
        finding(lint(odd, engine_args=f"vllm serve x {pasted}"), "tensor-parallel")["severity"]
        == "fail"
    )


@pytest.mark.parametrize(
    ("pasted", "said"),
    [
        ("--quantization banana", "vLLM knows auto_awq"),
        ("--kv-cache-dtype fp9", "vLLM knows auto"),
        ("--tensor-paralel-size 2", "Did you mean --tensor-parallel-size"),
        ("--max 5", "could be"),
        ("--config=serve.yaml", "no = sign"),
        ("--config absent.yaml", "Can't read absent.yaml"),
        ("--config serve.json", r"only a \.yaml"),
        ("--hf-overrides nonsense", "needs a JSON object"),
    ],
)
def test_what_vllm_would_refuse_is_refused(lint, tiny_model, pasted, said):
    with pytest.raises(QuantcheckError, match=said):
        lint(tiny_model(), engine_args=pasted, vllm_version="0.32")


def test_a_flag_is_held_to_the_release_and_one_with_no_rule_is_named(lint, tiny_model):
    old = lint(tiny_model(), quantization="fp8_per_block", vllm_version="0.13")
    assert "is in vLLM 0.20 and later" in finding(old, "config-rejected")["message"]
    report = lint(tiny_model(), engine_args="--port 80 --block-size 32 --api-key secret")
    assert finding(report, "not-checked")["message"].endswith(": --block-size.")


def test_a_switch_may_be_turned_off_by_its_opposite():
    typed = EngineFlags().followed_by("-ep --disable-expert-parallel --disable-prefix-caching")
    assert typed.argv() == ["--no-enable-prefix-caching"]


def test_overrides_and_another_tokenizer_are_what_is_judged(lint, tiny_model, changed):
    def spoil(copy):
        copy.config["rms_norm_eps"] = 0.5
        copy.left_out.append("tokenizer*")

    folder, good = changed(tiny_model(), spoil), tiny_model()
    assert sorted(codes(lint(folder, reference=good))) == ["config-drift", "prompt-drift"]
    correcting = ["--tokenizer", str(good), "--hf-overrides.rms_norm_eps", "1e-6"]
    assert codes(lint(folder, reference=good, engine_args=correcting)) == []
    fewer = lint(good, engine_args=["--hf-overrides", '{"num_hidden_layers": 3}'])
    assert "unexpected-tensor" in codes(fewer)


def test_a_quoted_command_fails_as_the_plain_flag_does(command, tiny_quantized, changed):
    odd = changed(tiny_quantized["w4a16"], lint_cases.mlp_cut_to(224))
    code, printed = command("lint", odd, "--", "vllm serve x -tp 2")
    assert code == 1
    assert "tensor-parallel" in printed
    assert "The pasted command names x" in printed


@pytest.mark.parametrize(
    ("overrides", "key"),
    [
        ({"rms_norm_eps": 0.5}, "rms_norm_eps"),
        ({"rope_theta": 500.0}, "rope_theta"),
        ({"hidden_act": "gelu"}, "hidden_act"),
        ({"rope_scaling": {"rope_type": "linear", "factor": 4.0}}, "rope_parameters.factor"),
    ],
)
def test_overrides_that_change_the_function_are_blamed(lint, tiny_model, overrides, key):
    pasted = ["--hf-overrides", json.dumps(overrides)]
    found = finding(lint(tiny_model(), reference=tiny_model(), engine_args=pasted), "config-drift")
    assert (found["severity"], found["evidence"]["blame"]) == ("fail", "flags")
    assert key in found["evidence"]["settings"]
    assert "--hf-overrides" in found["fix"]
    assert "config.json" not in found["fix"]
    assert finding(lint(tiny_model(), engine_args=pasted), "config-drift")["severity"] == "warn"


def test_the_file_and_the_flag_are_each_blamed_for_their_own(lint, tiny_model, changed):
    folder = changed(tiny_model(), lambda copy: copy.config.update(rms_norm_eps=0.5))
    report = lint(folder, reference=tiny_model(), engine_args="--hf-overrides.hidden_act gelu")
    evidence = [found["evidence"] for found in report["findings"]]
    blamed = {facts["blame"]: list(facts["settings"]) for facts in evidence}
    assert blamed == {"config": ["rms_norm_eps"], "flags": ["hidden_act"]}


def test_overrides_that_the_reference_has_too_are_no_drift(lint, tiny_model, tmp_path):
    (tmp_path / "quantcheck.toml").write_text('ref-args = "--hf-overrides.rms_norm_eps 0.5"')
    pasted = "--hf-overrides.rms_norm_eps 0.5"
    assert codes(lint(tiny_model(), reference=tiny_model(), engine_args=pasted)) == []


def test_an_override_that_lint_has_no_rule_for_is_no_pass(lint, tiny_model):
    report = lint(tiny_model(), engine_args="--hf-overrides.attention_chunk_size 16")
    assert report["verdict"] == "warn"
    assert "attention_chunk_size" in finding(report, "config-drift")["message"]
    unchanged = "--hf-overrides.hidden_size 128 --hf-overrides.use_cache false"
    assert codes(lint(tiny_model(), engine_args=unchanged)) == []


def test_tensors_that_only_overrides_leave_over_blame_the_flag(lint, tiny_model):
    report = lint(tiny_model(), engine_args="--hf-overrides.num_hidden_layers 3")
    assert finding(report, "unexpected-tensor")["evidence"]["blame"] == "flags"


def test_the_config_in_another_folder_is_what_is_judged(lint, tiny_model, changed):
    good, bad = tiny_model(), changed(tiny_model(), lambda c: c.config.update(rms_norm_eps=0.5))
    report = lint(good, reference=good, engine_args=["--hf-config-path", bad])
    assert finding(report, "config-drift")["evidence"]["flag"] == "--hf-config-path"
    assert codes(lint(bad, reference=good, engine_args=["--hf-config-path", good])) == []


def test_the_generation_config_that_is_served_is_what_is_judged(lint, tiny_model, tmp_path):
    warm = shutil.copytree(tiny_model(), tmp_path / "warm")
    settings = json.loads((warm / "generation_config.json").read_text())
    settings |= {"temperature": 0.6, "do_sample": True}
    (warm / "generation_config.json").write_text(json.dumps(settings))
    for pasted in (["--generation-config", warm], "--override-generation-config.temperature 0.6"):
        assert codes(lint(tiny_model(), reference=warm, engine_args=pasted)) == []
        report = lint(tiny_model(), reference=tiny_model(), engine_args=pasted)
        assert "generation-config" in finding(report, "defaults-drift")["evidence"]["flag"]
    report = lint(warm, reference=warm, engine_args="--generation-config vllm")
    assert "temperature from 0.6 to 1.0" in finding(report, "defaults-drift")["message"]


@pytest.mark.parametrize(
    ("pasted", "check", "said"),
    [
        ("--enable-lora --lora-modules a=adapter", "lora", "no adapter"),
        ("""--default-mm-loras '{"image": "adapter"}'""", "lora", "--default-mm-loras"),
        ("--load-format dummy", "load-format", "--load-format dummy"),
        ("--config-format mistral", "load-format", "--config-format mistral"),
        ("--ignore-patterns '*.safetensors'", "lint-tensors", "--ignore-patterns"),
    ],
)
def test_what_is_asked_and_not_checked_is_inconclusive(lint, tiny_model, pasted, check, said):
    report = lint(tiny_model(), engine_args=pasted)
    assert report["verdict"] == "inconclusive"
    assert [(found["name"], said in found["reason"]) for found in skipped(report)] == [
        (check, True)
    ]
    assert lint(tiny_model(), engine_args=pasted, allow=check)["verdict"] == "pass"
