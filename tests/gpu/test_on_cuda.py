"""The transformers engine, capture, probes and metrics, on a GPU."""

import pytest
import torch

import quantcheck
from quantcheck._checkpoint.files import read_checkpoint
from quantcheck._checkpoint.locate import locate
from quantcheck._checks.logits.metrics import compare_logits
from quantcheck._commands.planted import planted_copy
from quantcheck._metrics.activations import token_errors
from quantcheck._options.flags import EngineFlags
from quantcheck._runner.preflight.placement import Placement
from reference import logits as plain
from tests.recording.test_record import MODEL, RECORDING
from zoo import short, tiny
from zoo.command import defects, finding, places
from zoo.command import quantcheck as in_a_shell

pytestmark = pytest.mark.gpu
LLAMA_8B = {
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "head_dim": 128,
    "num_hidden_layers": 2,
    "initializer_range": 0.02,
}


def assert_healthy(report):
    assert report["run"]["device"] == torch.cuda.get_device_name()
    assert (report["verdict"], defects(report)) == ("pass", []), report["stdout"]


def in_int8(model, folder):
    reference = read_checkpoint(locate(str(model)))
    return planted_copy(reference, folder, "W8A8", {})


@pytest.mark.parametrize("architecture", sorted(tiny.FAULTY_MODULES))
def test_each_architecture_passes_and_its_fault_is_placed(
    compare_here, build, changed, architecture
):
    model, module = build(architecture), tiny.FAULTY_MODULES[architecture]
    healthy = compare_here(model, model)
    assert_healthy(healthy)
    assert healthy["logits"]["kl_mean"] < 1e-6
    broken = compare_here(model, changed(model, lambda copy: copy.multiply(module, 1.5)))
    assert places(broken) == [module], broken["stdout"]


def test_int8_passes_at_llama_8bs_width_and_two_bad_rows_are_found(
    compare_here, build, changed, tmp_path
):
    model, module = build("llama", **LLAMA_8B), "model.layers.1.mlp.down_proj"
    healthy = in_int8(model, tmp_path / "int8")
    assert_healthy(compare_here(model, healthy))
    broken = compare_here(model, changed(healthy, lambda copy: copy.scales(module)[7:9].mul_(3)))
    assert places(broken) == [module], broken["stdout"]
    assert defects(broken)[0]["evidence"]["blame"] == "weights"


def test_float16_overflow_is_named_and_its_fix_verified(compare_here, build, changed):
    module = "model.layers.2.mlp.down_proj"
    model = changed(build("llama"), lambda copy: copy.multiply(module, 1e5))
    report = compare_here(model, changed(model, lambda copy: copy.set_dtype("float16")))
    assert report["first_divergent"]["module"] == module
    assert finding(report, "fp16-overflow")["evidence"]["verified"]


def test_a_reference_offloaded_to_disk_finds_the_same_expert(
    compare_here, build, changed, monkeypatch
):
    place = Placement("transformers", EngineFlags(dtype="bfloat16"), disk_offload=True)
    monkeypatch.setattr("quantcheck._commands.live_reference.place_reference", lambda *_: place)
    model, module = build("qwen3_moe"), tiny.FAULTY_MODULES["qwen3_moe"]
    assert_healthy(compare_here(model, model))
    report = compare_here(model, changed(model, lambda copy: copy.multiply(module, 2)))
    assert report["run"]["reference"]["streamed"]
    assert places(report) == [module], report["stdout"]


def test_a_recording_from_a_cpu_serves_a_gpu(engine_here):
    report = quantcheck.compare(RECORDING, MODEL, engine="transformers", progress=False)
    assert (report.verdict, report.run.device) == ("pass", torch.cuda.get_device_name()), report
    assert report.logits.kl_mean < 1e-3


def test_the_command_runs_in_processes_of_its_own(build, tmp_path):
    model, flags = build("llama"), ["--engine", "transformers", *short.flags(tmp_path)]
    int8 = in_int8(model, tmp_path / "int8")
    assert_healthy(in_a_shell("compare", model, int8, *flags, *tiny.ANY_LOSS))
    smoke = in_a_shell("smoke", int8, *flags)
    assert {check["name"] for check in smoke["checks"] if check["status"] == "skipped"} == set()
    assert all(layer["absmax"] > 0 for layer in smoke["layers"])


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_kl_matches_the_float64_definition(dtype):
    source = torch.Generator().manual_seed(0)
    reference = torch.randn(64, 151_936, generator=source) * 4
    quantized = reference + torch.randn(reference.shape, generator=source) * 0.3
    pair = [logits.to("cuda", dtype) for logits in (reference, quantized)]
    found = compare_logits(*pair, torch.zeros(64, dtype=torch.long, device="cuda"))
    exact = [logits.double().cpu().numpy() for logits in pair]
    assert found["kl"].tolist() == pytest.approx(plain.kl_by_token(*exact), rel=1e-3, abs=2e-5)
    assert found["entropy_quantized"].tolist() == pytest.approx(plain.entropy(exact[1]), rel=1e-4)


def test_token_errors_are_the_cpus():
    rows = torch.randn(3, 50, 4096, generator=torch.Generator().manual_seed(0)).bfloat16()
    torch.testing.assert_close(token_errors(*rows.cuda()).cpu(), token_errors(*rows))
