"""A setting that an engine flag changed is that flag's fault, and not the checkpoint's."""

from dataclasses import replace

from quantcheck._checks.probes.records import ProbesRecord
from quantcheck._options.flags import EngineFlags
from tests.judge.saved import INT8, cause, judged, probe, scale
from zoo.command import codes, finding, skipped
from zoo.frozen import thawed


def served_with(pasted, **settings):
    evidence = thawed(INT8)
    evidence.measured.engine.settings.update(settings)
    return judged(replace(evidence, flags=EngineFlags().followed_by(pasted)))


def test_each_changed_setting_is_blamed_on_what_changed_it():
    rope = {"rope_type": "linear", "factor": 4.0}
    pasted = "--hf-overrides.rope_scaling.factor 4.0"
    report = served_with(pasted, rope_parameters=rope, rms_norm_eps=0.5)
    drifts = {
        found["evidence"]["blame"]: found
        for found in report["findings"]
        if found["code"] == "config-drift"
    }
    assert list(drifts["config"]["evidence"]["settings"]) == ["rms_norm_eps"]
    assert "rope_parameters.factor" in drifts["flags"]["evidence"]["settings"]
    assert "--hf-overrides" in drifts["flags"]["fix"]
    assert drifts["flags"]["repair"] is None


def test_norms_that_a_changed_epsilon_shrinks_are_not_blamed_on_their_weights():
    evidence = thawed(INT8)
    evidence.measured.engine.settings["rms_norm_eps"] = 0.5
    norm = next(
        norm
        for norm in evidence.measured.of(ProbesRecord).norms
        if norm.site == "7.post_attention_layernorm"
    )
    norm.gain, norm.error = 0.5, 0.5
    for reader in (probe(evidence, f"7.mlp.{name}_proj") for name in ("gate", "up")):
        reader.without_norm = reader.score.model_copy()
        scale(reader.score, 0.5)
    report = judged(
        replace(evidence, flags=EngineFlags().followed_by("--hf-overrides.rms_norm_eps 0.5"))
    )
    diverging = finding(report, "layer-diverges")
    assert (diverging["evidence"]["blame"], diverging["repair"]) == ("flags", None)
    assert cause(report, diverging) == "config-drift"


def test_a_window_that_vllm_replaces_by_a_shorter_context_is_no_drift():
    evidence = thawed(INT8)
    evidence.manifest.engine.settings["sliding_window"] = 4096
    assert "config-drift" in codes(judged(evidence))
    flags = EngineFlags().followed_by("--disable-sliding-window")
    assert "config-drift" not in codes(judged(replace(evidence, flags=flags)))


def test_a_healthy_base_with_an_adapter_is_inconclusive():
    report = served_with("--enable-lora --lora-modules a=adapter")
    assert (report["verdict"], report["exit_code"]) == ("inconclusive", 2)
    assert [check["name"] for check in skipped(report)] == ["lora"]
    assert "no adapter" in " ".join(report["stdout"].split())
    assert served_with("--enable-lora --no-enable-lora")["verdict"] == "pass"
