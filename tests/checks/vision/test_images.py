"""Images through the tower, in tiny random models."""

import json

import pytest

import quantcheck
from quantcheck._prompts import builtin_images
from zoo import short, tiny
from zoo.command import codes, defects, finding, places, skipped

pytestmark = pytest.mark.engine

IN_INT8 = r".*visual.*(qkv|attn\.proj|linear_fc\d)"
BLOCK, MERGER = "model.visual.blocks", "model.visual.merger"


def checks(report):
    return {check["name"]: check["status"] for check in report["checks"]}


def image_row(report):
    return next((row for row in report["logits"]["by_kind"] if row["name"] == "image"), None)


@pytest.fixture
def int8_tower(tiny_model, changed):
    return changed(tiny_model("qwen3_vl"), lambda copy: copy.in_int8(IN_INT8))


def test_vllm_measures_a_tower_and_names_its_faults_ahead_of_layer_0(
    run, tiny_model, int8_tower, changed
):
    healthy = run(int8_tower, *tiny.ANY_LOSS, reference=tiny_model("qwen3_vl"))
    assert (healthy["verdict"], checks(healthy)["images"]) == ("pass", "ran"), healthy["stdout"]
    assert healthy["run"]["not_exercised"] == []
    assert 0 < image_row(healthy)["kl_mean"] < 0.05
    rows = {row["module"]: row for row in healthy["tower"]}
    assert 0 < rows[f"{BLOCK}.1"]["own_error"] < 0.1
    assert 0 < rows[f"{BLOCK}.0"]["drift"] < rows[f"{BLOCK}.1"]["drift"] < 0.1

    modules = [f"{BLOCK}.1.attn.qkv", f"{MERGER}.linear_fc2"]
    modules.append("model.language_model.layers.0.mlp.up_proj")

    def spoil(copy):
        for module in modules:
            copy.multiply(module, 1.5)

    report = run(changed(int8_tower, spoil), *tiny.ANY_LOSS, reference=tiny_model("qwen3_vl"))
    assert (places(report), skipped(report)) == (modules, []), report["stdout"]
    assert report["first_divergent"] == {"layer": None, "module": modules[0]}
    assert {defect["evidence"]["blame"] for defect in defects(report)} == {"weights"}


def test_vllm_scores_on_the_references_pixels_and_answers_from_its_own(run, tmp_path, changed):
    def other_scaling(copy):
        copy.files["processor_config.json"]["image_processor"]["do_rescale"] = False

    # With few words, most of what it says is text.
    model = tiny.build("qwen3_vl", tmp_path / "model", vocab_size=320)
    report = run(changed(model, other_scaling), *tiny.ANY_LOSS, reference=model)
    assert "do_rescale from True to False" in finding(report, "prompt-drift")["message"]
    assert (image_row(report)["kl_mean"], skipped(report)) == (pytest.approx(0, abs=1e-3), [])
    seen = [
        answer for answer in report["generations"] if report["prompts"][answer["prompt"]]["images"]
    ]
    assert any(answer["quantized"]["text"] != answer["reference"]["text"] for answer in seen)


def test_a_recording_carries_the_users_images(engine_here, tiny_model, changed, tmp_path):
    model, module = tiny_model("gemma3"), "vision_tower.encoder.layers.1.mlp.fc1"
    builtin_images.chart().save(image := tmp_path / "chart.jpg")
    rows = tmp_path / "rows.jsonl"
    rows.write_text(json.dumps({"prompt": "What is this?", "image": "chart.jpg"}))
    keywords = short.KEYWORDS | {"prompts": rows, "engine": "transformers"}
    quantcheck.record(model, tmp_path / "recording", **keywords).assert_ok()
    quantcheck.compare(tmp_path / "recording", model, **keywords).assert_ok()
    image.unlink()

    broken = changed(model, lambda copy: copy.multiply(module, 2))
    report = quantcheck.compare(tmp_path / "recording", broken, engine="transformers")
    assert report.first_divergent.module == module, report
    data = report.to_dict()
    assert image_row(data)["kl_mean"] > 0
    report.save_html(page := tmp_path / "report.html")
    assert f'<img class="image" src="{data["prompts"][0]["images"][0]}"' in page.read_text("utf-8")


def test_with_images_turned_off_a_tower_is_compared_from_the_files(
    run, tiny_model, int8_tower, changed
):
    module = f"{BLOCK}.0.mlp.linear_fc1"
    broken = changed(int8_tower, lambda copy: copy.multiply(module, 1.5))
    flags = (*tiny.ANY_LOSS, "--", "--language-model-only")
    report = run(broken, *flags, reference=tiny_model("qwen3_vl"))
    assert (places(report), skipped(report)) == ([module], []), report["stdout"]
    assert ("images" not in checks(report), image_row(report)) == (True, None)
    assert report["run"]["not_exercised"] == ["the vision tower"]


def test_smoke_finds_float16_overflow_in_a_tower(engine_here, tiny_model, changed):
    def too_large(copy):
        copy.multiply(f"{BLOCK}.1.mlp.linear_fc1", 1e3)
        copy.multiply(f"{BLOCK}.1.mlp.linear_fc2", 1e3)

    model = changed(tiny_model("qwen3_vl"), too_large)
    report = quantcheck.smoke(model, engine="transformers", dtype="float16", **short.KEYWORDS)
    found = finding(report.to_dict() | {"stdout": str(report)}, "fp16-overflow")
    assert found["location"]["module"] == f"{BLOCK}.1.mlp.linear_fc2"
    assert found["evidence"]["verified"]


def test_a_model_without_a_tower_gets_no_image(compare_here, tiny_model):
    rows = [*short.ROWS, {"prompt": "Hello.", "image": "https://example.org/unread.png"}]
    report = compare_here(tiny_model(), tiny_model(), prompts=rows)
    assert (report["verdict"], len(report["prompts"]), codes(report)) == ("pass", len(rows), [])
    assert "images" not in checks(report)
