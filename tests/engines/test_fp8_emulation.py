"""Per-tensor FP8 in real vLLM, whose CPU build lacks the operators for it."""

import torch
import transformers

from zoo import short, tiny
from zoo.command import codes, finding, places

CLIPPED = "model.layers.1.mlp.down_proj"


def in_static_fp8(copy):
    """Quantize to static FP8, with input scales for twice a calibration text's largest input."""
    model, peaks = transformers.AutoModelForCausalLM.from_pretrained(copy.source), {}
    for name, module in model.named_modules():
        if name.endswith("_proj"):
            module.register_forward_pre_hook(
                lambda _, inputs, name=name: peaks.update({name: inputs[0].abs().max()})
            )
    tokenizer = transformers.AutoTokenizer.from_pretrained(copy.source)
    with torch.no_grad():
        model(torch.tensor([tokenizer.encode(short.ROWS[-1]["text"])]))
    for name, peak in peaks.items():
        weight = copy.tensors[f"{name}.weight"].float()
        scale = weight.abs().max() / 448
        stored = {"weight": (weight / scale).to(torch.float8_e4m3fn), "weight_scale": scale}
        copy.replace(name, stored | {"input_scale": 2 * peak.float() / 448})
    copy.config["quantization_config"] = {"quant_method": "fp8", "activation_scheme": "static"}


def assert_emulation_is_reported(report):
    if report["run"]["device"].lower().startswith("cpu"):
        assert "per-tensor FP8" in finding(report, "emulated-kernel")["message"]


def test_static_fp8_is_measured_with_its_input_scales(run, tiny_model, changed):
    def clip(copy):
        in_static_fp8(copy)
        copy.tensors[f"{CLIPPED}.input_scale"] /= 64

    report = run(changed(tiny_model(), clip), *tiny.ANY_LOSS, reference=tiny_model())
    assert places(report) == [CLIPPED], report["stdout"]
    assert "Calibrate its input scale" in finding(report, "layer-diverges")["fix"]
    assert "engine-crash" not in codes(report)
    assert 0 < report["logits"]["kl_mean"] < 1
    assert_emulation_is_reported(report)


def test_online_fp8_is_measured_in_linear_layers_and_experts(run, tiny_model):
    model = tiny_model("qwen3_moe")
    report = run(model, "--quantization", "fp8", *tiny.ANY_LOSS, reference=model)
    assert report["verdict"] == "pass", report["stdout"]
    assert report["run"]["format"] == "fp8 weights, fp8 activations"
    assert 0 < report["logits"]["kl_mean"] < 0.01
    assert_emulation_is_reported(report)
