"""The small real model, in real vLLM, through the command."""

import json
import os
import subprocess
import sys

import numpy as np
import pytest

from quantcheck._runner.process import engine_environment
from reference.logits import kl_by_token, perplexity
from zoo import faults, short, store
from zoo.command import codes, defects, finding, places, quantcheck
from zoo.editing import Copy

EXTENSION = "quantcheck._engines.vllm.extension.WorkerExtension"


def assert_healthy(report):
    assert report["verdict"] in ("pass", "warn"), report["stdout"]
    assert report["exit_code"] == 0
    assert report["first_divergent"] is None
    assert defects(report) == []
    coverage = report["coverage"]
    assert coverage["measured"] + coverage["unchanged"] == coverage["tensors"] > 270
    assert coverage["uncovered"] == []


@pytest.fixture(scope="module")
def int4(run, small):
    return run(small["w4a16"])


def test_the_reference_against_its_recording_passes_with_kl_0(recorded, int4):
    report = recorded(store.MODEL)(store.MODEL, "--strict")
    assert (report["verdict"], report["exit_code"]) == ("pass", 0)
    assert report["run"]["engine"] == "vllm"
    assert report["logits"]["kl_mean"] < 1e-6
    assert report["logits"]["top1_agreement"] == 1
    assert [layer["drift"] for layer in report["layers"]] == [0] * 30
    ran = [check["name"] for check in report["checks"] if check["status"] == "ran"]
    measured = ["self-check", "logits", "range", "layers", "probes", "decode", "generation"]
    linted = ["lint-tensors", "lint-format", "lint-values", "lint-reference"]
    assert ran == [*measured, *linted, "coverage", "weights"]


def test_healthy_int4_is_lossy_but_not_broken(int4):
    assert_healthy(int4)
    assert len(int4["modules"]) == 211
    assert all(
        0.03 < module["error"] < 0.2 for module in int4["modules"] if module["layer"] is not None
    )
    assert [end["module"] for end in int4["ends"]] == [
        "model.embed_tokens",
        "model.norm",
        "lm_head",
    ]
    assert finding(int4, "loss-sources")["evidence"]["added_bytes"] == pytest.approx(
        15.3e6, rel=0.02
    )


def test_healthy_w8a8_is_not_broken_and_fits_one_screen(run, small, int4):
    # Its KL is on either side of the default budget's warning, by the processor.
    report = run(small["w8a8"], "--max-kl", 0.25)
    assert_healthy(report)
    assert 0 < report["logits"]["kl_mean"] < 0.25
    assert len(report["stdout"].splitlines()) <= 30, report["stdout"]
    assert report["run"]["reference_cached"]


def test_kl_and_perplexity_match_plain_float64_on_each_engines_own_logprobs(
    int4, small, cache, tmp_path
):
    manifests = (json.loads(path.read_text()) for path in cache.glob("recordings/*/recording.json"))
    sequences = next(
        manifest["sequences"]
        for manifest in manifests
        if manifest["engine"]["name"] == "vllm"
        and manifest["width"] == 576
        and len(manifest["prompts"]) == len(short.ROWS)
    )
    (tmp_path / "sequences.json").write_text(json.dumps(sequences))
    runs = [
        f"{e}={m}" for e in ("vllm", "transformers") for m in (store.reference(), small["w4a16"])
    ]
    command = [sys.executable, "-m", "reference.engines", tmp_path / "sequences.json", tmp_path]
    env = engine_environment() | {"TORCH_COMPILE_DISABLE": "1", "PYTHONPATH": str(store.ROOT)}
    subprocess.run([*command, *runs, "--extension", EXTENSION], check=True, env=env)
    targets = np.array(
        [
            token
            for sequence in sequences
            for token in sequence["token_ids"][sequence["first_scored"] :]
        ]
    )
    measured_logits = int4["logits"]
    assert measured_logits["tokens"] == len(targets)
    for first, tolerance in ((0, 0.001), (2, 0.1)):
        reference, quantized = (np.load(tmp_path / f"{first + n}.npy") for n in (0, 1))
        expected = {
            "kl_mean": kl_by_token(reference, quantized).mean(),
            "perplexity_reference": perplexity(reference, targets),
            "perplexity_quantized": perplexity(quantized, targets),
        }
        print(
            runs[first], {name: (measured_logits[name], value) for name, value in expected.items()}
        )
        assert {name: measured_logits[name] for name in expected} == pytest.approx(
            expected, rel=tolerance
        )


@pytest.mark.parametrize("variant", [0, *(pytest.param(n, marks=pytest.mark.long) for n in (1, 2))])
def test_a_zeroed_nan_or_tenfold_scale_fails_at_its_projection(run, small, tmp_path, variant):
    copy = Copy(small["w4a16"])
    ruined = faults.three_ruined_scales(copy, variant)
    report = run(copy.save(tmp_path / "broken"))
    assert report["exit_code"] == 1
    assert report["first_divergent"] == {"layer": 1, "module": next(iter(ruined))}
    measured = [defect for defect in defects(report) if defect["code"] != "bad-scale"]
    assert [defect["location"]["module"] for defect in measured] == list(ruined)
    for found, factor in zip(measured, ruined.values(), strict=True):
        assert found["code"] == ("non-finite" if np.isnan(factor) else "layer-diverges")
        # Lint can see the first two in the files, and then gives their cause.
        cause = found if found["caused_by"] is None else report["findings"][found["caused_by"]]
        assert cause["code"] == ("layer-diverges" if factor == 10 else "bad-scale")
        assert cause["location"] == found["location"]
    assert {defect["evidence"]["blame"] for defect in defects(report)} == {"weights"}
    assert report["logits"]["kl_mean"] is None


@pytest.mark.long
def test_the_final_norm_times_8_collapses_entropy(run, small, changed):
    report = run(changed(small["w4a16"], lambda copy: copy.multiply("model.norm", 8)))
    assert report["first_divergent"] == {"layer": None, "module": "model.norm"}
    collapse = finding(report, "entropy-collapse")
    assert collapse["severity"] == "fail"
    assert report["findings"][collapse["caused_by"]]["location"]["module"] == "model.norm"


@pytest.fixture(scope="module")
def overflowing(tmp_path_factory):
    """A bf16 model whose activations pass 65,504, and its quantized copy that says float16."""
    folder = tmp_path_factory.mktemp("overflow")
    copy = Copy(store.reference())
    faults.residual_stream_times_4(copy)
    reference = copy.save(folder / "reference")
    copy = Copy(store.quantize(reference, {"w4a16": folder / "w4a16"})["w4a16"])
    copy.set_dtype("float16")
    return reference, copy.save(folder / "quantized")


def assert_overflow_is_diagnosed(report):
    assert report["exit_code"] == 1
    assert report["first_divergent"] == {"layer": 11, "module": "model.layers.11.mlp.down_proj"}
    (overflow,) = defects(report)
    assert overflow["code"] == "fp16-overflow"
    assert 'Set "dtype": "bfloat16" in config.json' in overflow["fix"]
    assert overflow["evidence"]["verified"]
    assert overflow["evidence"]["peak"] > 65_504
    for code in ("empty-output", "dtype-narrowed"):
        assert report["findings"][finding(report, code)["caused_by"]] == overflow


@pytest.mark.long
def test_float16_overflow_is_named_with_its_one_line_fix(run, overflowing):
    reference, quantized = overflowing
    assert_overflow_is_diagnosed(run(quantized, reference=reference))


@pytest.mark.long
def test_the_same_files_are_healthy_in_bfloat16(run, overflowing):
    reference, quantized = overflowing
    report = run(quantized, "--dtype", "bfloat16", reference=reference)
    assert_healthy(report)
    assert finding(report, "fp16-headroom")["severity"] == "info"


@pytest.mark.long
def test_smoke_diagnoses_float16_overflow_without_the_reference(overflowing, short_flags):
    assert_overflow_is_diagnosed(quantcheck("smoke", overflowing[1], *short_flags))


def test_a_checkpoint_that_kills_the_engine_gives_its_root_error(run, small, changed):
    def add_a_tensor(copy):
        copy.tensors["model.layers.3.mlp.stowaway.weight"] = copy.tensors[
            "model.norm.weight"
        ].clone()

    broken = changed(small["w4a16"], add_a_tensor)
    stopped = run(broken)
    assert (stopped["exit_code"], codes(stopped)) == (1, ["unexpected-tensor"])
    assert stopped["run"]["version"] is None

    report = run(broken, "--allow", "unexpected-tensor")
    assert (report["exit_code"], codes(report)) == (1, ["engine-crash", "unexpected-tensor"])
    crash = finding(report, "engine-crash")
    assert "ValueError" in crash["message"]
    assert "stowaway" in crash["evidence"]["error"]
    assert (
        "Lint explains it as unexpected-tensor at model.layers.3.mlp.stowaway" in crash["message"]
    )
    assert report["logits"] is None


@pytest.mark.long
def test_vllms_own_processes_and_its_transformers_backend_find_the_same_fault(run, small, changed):
    module = "model.layers.9.self_attn.k_proj"
    report = run(
        changed(small["w4a16"], lambda copy: copy.multiply(module, 1.5)),
        *["--", "--model-impl", "transformers", "--port", "8123", "--api-key", "hunter2"],
        env=os.environ | {"VLLM_ENABLE_V1_MULTIPROCESSING": "1"},
    )
    assert report["run"]["quantized"]["implementation"] == "TransformersForCausalLM"
    assert report["run"]["reference"]["implementation"] == "LlamaForCausalLM"
    assert places(report) == [module]
    assert defects(report)[0]["evidence"]["gain"] == pytest.approx(1.5, abs=0.05)
    assert not [check for check in report["checks"] if check["status"] == "skipped"]
    assert "--port" in finding(report, "engine-notice")["message"]
    assert "hunter2" not in json.dumps(report)
