"""Data and expert parallelism: the memory plan, lint, and two ranks in real vLLM."""

import os

import pytest

import quantcheck
from quantcheck._checkpoint.files import read_checkpoint
from quantcheck._checkpoint.locate import locate
from quantcheck._engines.discovery import Hardware
from quantcheck._errors import QuantcheckError
from quantcheck._options.flags import EngineFlags
from quantcheck._runner.preflight import memory
from quantcheck._runner.preflight.data_parallel import as_one_group
from quantcheck._schema.problems import NEWEST
from zoo import shipped, tiny
from zoo.command import finding, places, skipped
from zoo.editing import Copy


def checkpoint(folder):
    return read_checkpoint(locate(str(folder)))


def flags(pasted):
    return EngineFlags().followed_by(pasted)


@pytest.mark.parametrize(
    ("architecture", "pasted", "fits"),
    [
        ("qwen3_moe", "-dp 8 -ep", True),
        ("qwen3_moe", "-dp 4 -tp 2", True),
        ("qwen3_moe", "-dp 4 -ep", False),
        ("qwen3_moe", "-dp 8 --data-parallel-size-local 4 -ep", False),
        ("llama", "-dp 8", False),
    ],
)
def test_replicas_share_an_moe_and_each_hold_a_dense_model(tiny_model, architecture, pasted, fits):
    model = checkpoint(tiny_model(architecture))
    gpus = Hardware("A GPU", (model.weight_bytes // 6,) * 8, 2**40)
    assert (memory.shortage(model, flags(pasted), "vllm", gpus) is None) == fits


@pytest.mark.parametrize(
    ("architecture", "pasted", "ran", "said"),
    [
        ("qwen3_moe", "-dp 2 -tp 2 -ep", "-tp 4 -pp 1 -ep", "split as in a server"),
        ("qwen3_moe", "-dp 2", "-tp 2 -pp 1", "one tensor-parallel group of size 2"),
        # It has four attention heads.
        ("qwen3_moe", "-dp 8 -ep", "-tp 4 -pp 2 -ep", "over 4 ranks, and not 8"),
        ("llama", "-dp 8 -tp 2", "-tp 2", "one of them ran"),
    ],
)
def test_the_ranks_run_as_one_group(tiny_model, architecture, pasted, ran, said):
    model = checkpoint(tiny_model(architecture))
    group, (notice,) = as_one_group(model, flags(pasted), NEWEST, on_gpu=True)
    assert (group, said in notice) == (flags(ran), True), notice


def test_the_reference_inherits_them():
    assert flags("-dp 8 -ep --block-size 32").for_reference() == flags("-dp 8 -ep")


def test_a_size_that_is_no_number_is_refused(tiny_model):
    with pytest.raises(QuantcheckError, match="--data-parallel-size"):
        quantcheck.lint(tiny_model(), engine_args="-dp many", progress=False)


def test_lint_splits_experts_over_the_replicas_unless_they_stay_whole(tiny_model, changed):
    model = changed(tiny_model("qwen3_moe"), shipped.int4_experts)
    # Each expert is 64 wide, in groups of 32.
    (found,) = quantcheck.lint(model, engine_args="-dp 4", progress=False).findings
    assert (found.code, found.severity) == ("tensor-parallel", "fail")
    assert "--data-parallel-size 4" in found.message
    assert quantcheck.lint(model, engine_args="-dp 4 -ep", progress=False).findings == []


@pytest.mark.integration
def test_two_ranks_split_the_experts_and_find_one_on_the_second(run, tmp_path):
    sizes = {"vocab_size": 512, "num_hidden_layers": 2}
    reference = tiny.build("qwen3_moe", tmp_path / "moe", tiny.byte_tokenizer(), **sizes)
    copy, module = Copy(reference), "model.layers.1.mlp.experts.6.down_proj"
    # The first layer's experts stay in 16 bits.
    shipped.int4(copy, r"model\.layers\.1\.mlp\.experts\..*_proj")
    copy.multiply(module, 1.5)
    serve = ["--ref-args", "-dp 1", "--", "--data-parallel-size", "2", "--enable-expert-parallel"]
    env = os.environ | {"VLLM_CPU_OMP_THREADS_BIND": "0|1"}
    report = run(copy.save(tmp_path / "int4"), *tiny.ANY_LOSS, *serve, reference=reference, env=env)
    assert (places(report), skipped(report)) == ([module], []), report["stdout"]
    assert "one expert-parallel group of size 2" in finding(report, "engine-notice")["message"]
    assert report["layers"][0]["own_error"] < 0.05
