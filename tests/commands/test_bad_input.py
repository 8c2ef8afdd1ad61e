"""Bad input is answered in one message, before any engine starts."""

import json
import shutil
import subprocess
import sys

import pytest

from zoo import sparse


@pytest.fixture
def copy(tiny_model, tmp_path):
    return shutil.copytree(tiny_model(), tmp_path / "copy")


def truncate(folder):
    with (folder / "model.safetensors").open("r+b") as file:
        file.truncate(100_000)


def write_index(folder, shard):
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": {"a": shard}}))


DAMAGE = {
    "truncated or damaged": truncate,
    "has no weights": lambda folder: (folder / "model.safetensors").unlink(),
    "gone.safetensors is missing": lambda folder: write_index(folder, "gone.safetensors"),
    "points outside its folder": lambda folder: write_index(folder, "../elsewhere.safetensors"),
    "config.json is not": lambda folder: (folder / "config.json").write_text("{"),
    "nested too deeply": lambda folder: (folder / "config.json").write_text("[" * 100_000),
}


@pytest.mark.parametrize("message", DAMAGE)
def test_damage_fails_quant_and_refuses_ref(command, tiny_model, copy, tmp_path, message):
    DAMAGE[message](copy)
    code, printed = command("compare", tiny_model(), copy, "--json", tmp_path / "report.json")
    report = json.loads((tmp_path / "report.json").read_text())
    assert (code, report["verdict"]) == (1, "fail")
    assert message in report["findings"][0]["message"]
    assert "damaged-file" in printed
    code, printed = command("compare", copy, tiny_model())
    assert code == 2
    assert "The reference is damaged" in printed
    assert message in printed


def test_what_is_not_a_checkpoint_is_refused(command, tiny_model, copy, tmp_path):
    (tmp_path / "model.gguf").write_bytes(b"GGUF")
    (tmp_path / "unnamed").write_bytes(b"GGUF")
    (tmp_path / "empty").mkdir()
    (copy / "model.safetensors").rename(copy / "pytorch_model.bin")
    for name, message in {
        "absent": "There is no folder",
        "model.gguf": "is a GGUF file",
        "unnamed": "is a GGUF file",
        "empty": "is not a checkpoint",
        "copy": "only pickled weights",
        "copy/config.json": "is a file",
    }.items():
        code, printed = command("compare", tiny_model(), tmp_path / name)
        assert code == 2
        assert message in printed


def test_unrelated_models_are_refused(command, tiny_model, changed):
    other = changed(tiny_model(), lambda copy: copy.config.update(hidden_size=256))
    code, printed = command("compare", tiny_model(), other)
    assert code == 2
    assert "unrelated models: hidden_size is 128 against 256" in printed


def test_a_checkpoints_code_is_not_run_unless_trusted(command, changed, tiny_model):
    own = {"model_type": "homemade", "auto_map": {"AutoConfig": "code.Config"}}
    model = changed(tiny_model(), lambda copy: copy.config.update(own))
    code, printed = command("compare", model, model)
    assert code == 2
    assert "--trust-remote-code" in printed


def test_the_memory_allowed_is_a_number(command, tiny_model, monkeypatch):
    monkeypatch.setenv("QUANTCHECK_MEMORY_GB", "8GB")
    assert "QUANTCHECK_MEMORY_GB must be a positive number" in command("smoke", tiny_model())[1]
    monkeypatch.setenv("QUANTCHECK_MEMORY_GB", "0.001")
    assert "can't fit" in command("smoke", tiny_model())[1]


def test_a_model_that_cannot_fit_is_linted_and_inconclusive(command, tiny_model, tmp_path):
    config = json.loads((tiny_model() / "config.json").read_text()) | {"vocab_size": 2**32}
    tensors = sparse.quantized(sparse.shapes_of(config), lambda _: None)
    huge = sparse.write(tmp_path / "huge", config, tensors)
    code, printed = command("compare", huge, huge)
    assert code == 2
    assert "INCONCLUSIVE" in printed
    assert "2,048.0 GiB" in printed
    del tensors["model.norm.weight"]
    code, printed = command("compare", huge, sparse.write(tmp_path / "broken", config, tensors))
    assert code == 1
    assert "missing-tensor model.norm" in printed


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--preset", "fast"], "Unknown preset"),
        (["--engine", "tgi"], "Unknown engine"),
        (["--dtype", "int4"], "--dtype int4"),
        (["--max-kl", "nan"], "--max-kl"),
        (["--max-new-tokens", "0"], "--max-new-tokens"),
        (["--max-model-len", "long"], "not a length"),
        (["--max-model-len", "8k"], "more than the 1,024"),
        (["-tp", "3"], "does not divide"),
        (["--", "-tp", "0"], "--tensor-parallel-size 0"),
        (["--allow", "layer-diverge"], "Did you mean layer-diverges?"),
        (["--ref-args", "'"], "no closing quotation"),
        (["--engine", "transformers", "--kv-cache-dtype", "fp8"], "needs vLLM"),
        (["--json", "/proc/nowhere/report.json"], "Can't write"),
        (["--json", "."], "is a folder"),
        (["--html", "same", "--markdown", "same"], "would overwrite the file that --html writes"),
        (["--min-top1", "90"], "--min-top1 90.0: Input should be less than or equal to 1"),
        (["--vllm-version", "latest"], "give a release"),
        (["--baseline", "absent.json"], "Can't read"),
        (["--prompts", "/dev/null"], "holds no prompts"),
        (["--prompts", "absent.jsonl"], "Can't read"),
    ],
)
def test_bad_arguments_are_named(command, tiny_model, flags, message):
    code, printed = command("compare", tiny_model(), tiny_model(), *flags)
    assert code == 2
    assert message in printed


def refusal(*argv):
    done = subprocess.run(
        [sys.executable, "-m", "quantcheck", *map(str, argv)], capture_output=True, text=True
    )
    assert done.returncode == 2
    assert "Traceback" not in done.stderr
    assert "generating" not in done.stderr
    return done.stderr


def test_a_prompt_longer_than_the_context_is_named(tiny_model, tmp_path):
    prompts = tmp_path / "long.jsonl"
    prompts.write_text('{"prompt": "Hi"}\n' + json.dumps({"text": "word " * 2000}))
    message = refusal(
        "compare", tiny_model(), tiny_model(), "--prompts", prompts, "--engine", "transformers"
    )
    assert "long.jsonl, line 2 needs 2,002 tokens, but the context is 1,024" in message


def test_a_flag_that_vllm_refuses_stops_the_run_before_the_reference(tiny_model):
    message = refusal("compare", tiny_model(), tiny_model(), "--", "--no-such-flag")
    assert "vLLM refuses the engine flags: unrecognized arguments: --no-such-flag" in message
