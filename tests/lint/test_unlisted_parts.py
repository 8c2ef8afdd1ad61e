"""A vision tower or an MTP head that is stored in 16 bits, and that the ignore list misses."""

import pytest

from zoo.command import codes, finding
from zoo.drafting import with_mtp_head

MTP = ["--speculative-config", '{"method": "mtp", "num_speculative_tokens": 1}']
TEXT_MODEL = r"(model\.)?(language_model\.)?(model\.)?layers\.[0-3]\..*proj\w*"


def in_w8a8(*ignore):
    """The text model is quantized, under a config that targets every linear layer."""

    def change(copy):
        copy.in_int8(TEXT_MODEL)
        copy.quantization["config_groups"]["group_0"]["targets"] = ["Linear"]
        copy.quantization["ignore"] += ignore

    return change


@pytest.mark.parametrize(
    ("family", "right", "stale"),
    [
        ("qwen3_vl", r"re:model\.visual\..*", r"re:model\.language_model\.visual\..*"),
        ("qwen3_vl", r"re:visual\..*", r"re:vision_tower\..*"),
        ("gemma3", r"re:model\.vision_tower\..*", r"re:vision_model\..*"),
        ("gemma3", r"re:vision_tower\..*", r"re:model\.text_model\.vision_tower\..*"),
    ],
)
def test_a_tower_that_the_ignore_list_misses_fails(lint, tiny_model, changed, family, right, stale):
    assert lint(changed(tiny_model(family), in_w8a8(right)), headers_only=True)["verdict"] == "pass"
    missed = changed(tiny_model(family), in_w8a8(stale))
    report = lint(missed, headers_only=True)
    found = finding(report, "scheme-mismatch")
    assert (report["exit_code"], found["severity"]) == (1, "fail")
    assert all("vis" in module for module in found["evidence"]["modules"])
    text_only = lint(missed, headers_only=True, engine_args="--language-model-only")
    assert text_only["verdict"] == "warn"


def test_a_tower_may_be_listed_by_the_names_of_its_fused_modules(lint, tiny_model, changed):
    listed = in_w8a8(r"re:.*vision_tower.*(qkv_proj|out_proj|fc[12]|embedding)$")
    assert lint(changed(tiny_model("gemma3"), listed), headers_only=True)["verdict"] == "pass"


def test_a_tower_fails_in_fp8_too(lint, tiny_model, changed):
    def in_fp8(copy):
        ignored = ["lm_head", *(name.rpartition(".")[0] for name in copy.tensors if "lang" in name)]
        settings = {"activation_scheme": "dynamic", "ignored_layers": ignored}
        copy.config["quantization_config"] = {"quant_method": "fp8", **settings}

    found = finding(lint(changed(tiny_model("qwen3_vl"), in_fp8)), "scheme-mismatch")
    assert found["severity"] == "fail"
    assert all("visual.blocks" in module for module in found["evidence"]["modules"])


def test_a_tensor_that_one_of_a_towers_layers_lacks_fails(lint, tiny_model, changed):
    def lose(copy):
        in_w8a8("re:.*visual.*")(copy)
        del copy.tensors["model.visual.blocks.1.mlp.linear_fc1.weight"]

    report = lint(changed(tiny_model("qwen3_vl"), lose), headers_only=True)
    assert (report["exit_code"], codes(report)) == (1, ["missing-tensor"])


@pytest.fixture
def mtp_export(tiny_model, changed):
    whole = changed(tiny_model("qwen3_5"), with_mtp_head)
    return lambda *ignore: changed(whole, in_w8a8("re:.*visual.*", *ignore))


@pytest.mark.parametrize("flags", [MTP, ["--speculative-config.method", "qwen3_next_mtp"]])
def test_an_mtp_head_that_the_ignore_list_forgets_fails(lint, mtp_export, flags):
    report = lint(mtp_export(), engine_args=flags)
    modules = finding(report, "scheme-mismatch")["evidence"]["modules"]
    assert (report["exit_code"], len(modules)) == (1, 8)
    assert {"mtp.fc", "mtp.layers.0.self_attn.q_proj"} <= set(modules)


def test_an_mtp_head_that_is_listed_or_not_loaded_passes(lint, mtp_export):
    assert lint(mtp_export(r"re:mtp\..*"), engine_args=MTP)["exit_code"] == 0
    forgotten = mtp_export()
    for config in ('{"method": "ngram"}', '{"method": "mtp", "model": "org/other-mtp"}'):
        report = lint(forgotten, engine_args=["--speculative-config", config])
        assert "scheme-mismatch" not in codes(report)
    assert lint(forgotten)["exit_code"] == 0


def test_an_mtp_head_that_is_stored_as_a_last_layer_is_named_alone(lint, tiny_model, changed):
    def with_head(copy):
        for name in [name for name in copy.tensors if name.startswith("model.layers.3.")]:
            copy.tensors[name.replace(".3.", ".4.")] = copy.tensors[name].clone()
        for module in ("eh_proj", "shared_head.head", "embed_tokens"):
            copy.tensors[f"model.layers.4.{module}.weight"] = copy.tensors["lm_head.weight"].clone()
        copy.config["num_nextn_predict_layers"] = 1
        in_w8a8()(copy)

    found = finding(lint(changed(tiny_model(), with_head), engine_args=MTP), "scheme-mismatch")
    assert len(found["evidence"]["modules"]) == 7
    assert '"model.layers.4.self_attn.q_proj"' in found["fix"]
    assert "re:" not in found["fix"]
