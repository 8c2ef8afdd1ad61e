"""Pasted flags mean to lint what they mean to vLLM."""

import shlex

import pytest

from quantcheck import QuantcheckError
from quantcheck._options.declared import Flags
from quantcheck._options.flags import EngineFlags
from quantcheck._options.option import stated
from quantcheck._options.pasted import every_flag
from zoo import lint_cases
from zoo.command import codes, finding

YAML = "# Ours.\nmodel: x\ntensor_parallel_size: 2\nenforce-eager: true\ndisable-log-stats: false\n"
PASTED = [
    "--tensor-parallel 2",
    "--tensor_parallel=2 --pipeline 1",
    "-tp 4 --tensor-parallel-size=2",
    "--config serve.yaml",
    "-tp 2 --config other.yaml",
    "--trust-remote --no-trust-remote-code -tp 2 --max-model 1k --gpu-mem 0.5",
]


@pytest.fixture(autouse=True)
def _files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "serve.yaml").write_text(YAML)
    (tmp_path / "other.yaml").write_text("tensor-parallel-size: 1\ntrust-remote-code: false")


@pytest.fixture(scope="module")
def vllms_parser():
    from quantcheck._engines.vllm_engine.flags import _serve_parser

    return _serve_parser()


@pytest.mark.parametrize("pasted", PASTED)
def test_each_spelling_gives_what_vllms_parser_gives(vllms_parser, pasted):
    ours = EngineFlags().followed_by(pasted)
    theirs = vars(vllms_parser.parse_args(shlex.split(pasted)))
    assert vars(vllms_parser.parse_args(ours.argv())) | {"config": None} == theirs | {
        "config": None
    }
    assert stated(ours, Flags).items() <= theirs.items()
    assert ours.tensor_parallel_size == 2


def test_every_flag_of_the_installed_vllm_is_known(vllms_parser):
    flags = {it for it in vllms_parser._option_string_actions if it.startswith("--")}
    assert {it for it in flags if not {it, it.replace("--no-", "--")} & every_flag()} == set()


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
    report = lint(tiny_model(), engine_args="--port 80 --data-parallel-size 4 --api-key secret")
    assert finding(report, "not-checked")["message"].endswith(": --data-parallel-size.")


def test_overrides_and_another_tokenizer_are_what_is_judged(lint, tiny_model, changed):
    def spoil(copy):
        copy.config["rms_norm_eps"] = 0.5
        copy.left_out.append("tokenizer*")

    folder, good = changed(tiny_model(), spoil), tiny_model()
    assert sorted(codes(lint(folder, reference=good))) == ["config-drift", "prompt-drift"]
    mending = ["--tokenizer", str(good), "--hf-overrides.rms_norm_eps", "1e-6"]
    assert codes(lint(folder, reference=good, engine_args=mending)) == []
    fewer = lint(good, engine_args=["--hf-overrides", '{"num_hidden_layers": 3}'])
    assert "unexpected-tensor" in codes(fewer)
