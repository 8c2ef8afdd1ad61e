"""What the engine itself does to a run is measured, and is not put down to the checkpoint."""

import os

import pytest
import torch

from quantcheck._engines.discovery import find_hardware
from tests.recording.test_record import MODEL
from zoo import tiny
from zoo.command import codes, defects, finding, skipped
from zoo.families import checkpoints


def test_a_method_that_quantizes_no_module_fails(run, tiny_model):
    model = tiny_model()
    report = run(model, "-q", "int8_per_channel_weight_only", reference=model)
    found = finding(report, "nothing-quantized")
    assert (report["exit_code"], found["evidence"]["blame"]) == (1, "flags")
    assert report["run"]["format"] == "unquantized"


def test_the_reference_passes_against_itself(run, tiny_model):
    report = run(tiny_model(), reference=tiny_model())
    assert (report["verdict"], codes(report)) == ("pass", []), report["stdout"]


@pytest.fixture
def engine_that_decodes_wrongly():
    """Make a projection of every model wrong when it is given one token of each sequence."""

    def corrupt(module, args, output):
        if isinstance(module, torch.nn.Linear) and output.ndim == 3 and output.shape[1] == 1:
            output.mul_(-30 if module.out_features == module.in_features else 1)

    with torch.nn.modules.module.register_module_forward_hook(corrupt):
        yield


def test_a_check_that_the_reference_fails_against_itself_blames_the_engine(
    compare_here, changed, engine_that_decodes_wrongly
):
    # A random model's logits are too flat for KL to show a fault.
    model = changed(MODEL, lambda copy: copy.multiply("model.norm", 20))
    report = compare_here(model, model, no_cache=True, max_kl=0.01)
    (check,) = skipped(report)
    assert (report["verdict"], defects(report)) == ("inconclusive", []), report["stdout"]
    assert (check["name"], check["reason"][:22]) == ("decode", "the engine is at fault")


@pytest.mark.long
def test_lfm2_is_not_failed_for_how_vllm_decodes_it(run):
    reference, quantized = checkpoints.build("lfm2")
    report = run(quantized, *tiny.ANY_LOSS, reference=reference)
    assert (report["verdict"] != "fail", defects(report)) == (True, []), report["stdout"]


def test_the_cost_of_an_int8_kernel_that_saturates_is_the_engines(run, small):
    if find_hardware().gpu_bytes:
        pytest.skip("there is no CPU build of vLLM on a machine with a GPU")
    # oneDNN then does without VNNI on any processor.
    report = run(small["w8a8"], env=os.environ | {"ONEDNN_MAX_CPU_ISA": "AVX2"})
    note = finding(report, "kernel-loss")
    assert note["evidence"]["kl_kernel"] > 1.1 * note["evidence"]["kl_exact"], note
    assert (note["severity"], defects(report), skipped(report)) == ("info", [], [])
