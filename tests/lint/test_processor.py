"""The processor's files, and a tower that was quantized."""

import shutil

import pytest

import quantcheck

pytestmark = pytest.mark.integration
CONFIG, TEMPLATE = "processor_config.json", "chat_template.jinja"


def found(model, **keywords):
    report = quantcheck.lint(model, progress=False, **keywords)
    return {finding.code: finding for finding in report.findings if finding.code != "not-checked"}


def pixels(**settings):
    return lambda copy: copy.files[CONFIG]["image_processor"].update(settings)


def without_its_mark(copy):
    copy.texts[TEMPLATE] = copy.texts[TEMPLATE].replace("<|image_pad|>", "")


@pytest.mark.parametrize(
    ("change", "code", "words", "needs_reference"),
    [
        (lambda copy: copy.left_out.append(CONFIG), "damaged-file", "no files for a", False),
        (lambda copy: copy.texts.update({CONFIG: '{"image_'}), "damaged-file", CONFIG, False),
        (pixels(image_processor_type="Absent"), "damaged-file", "can't be loaded", False),
        (without_its_mark, "prompt-drift", "chat template", False),
        (pixels(do_rescale=False), "prompt-drift", "do_rescale from True to False", True),
        (
            pixels(size={"shortest_edge": 64**2, "longest_edge": 128**2}),
            "prompt-drift",
            "size from",
            True,
        ),
    ],
)
def test_a_fault_is_named_and_its_fix_passes(
    tiny_model, changed, change, code, words, needs_reference
):
    model = tiny_model("qwen3_vl")
    broken = changed(model, change)
    for keywords in [{"reference": model}, {}][: 2 - needs_reference]:
        finding = found(broken, **keywords)[code]
        assert (finding.severity, words in finding.message) == ("fail", True), finding
        assert "Copy the processor's files" in finding.fix
    for name in (CONFIG, TEMPLATE):
        shutil.copyfile(model / name, broken / name)
    assert found(broken, reference=model) == {}


def test_the_same_processor_in_its_older_files_is_no_drift(tiny_model, changed):
    def older(copy):
        settings = copy.files.pop(CONFIG)
        copy.left_out.append(CONFIG)
        copy.files["preprocessor_config.json"] = settings["image_processor"] | {
            "return_tensors": None
        }
        copy.files["video_preprocessor_config.json"] = settings["video_processor"]

    model = tiny_model("qwen3_vl")
    assert found(changed(model, older), reference=model) == {}


def test_a_server_that_takes_no_images_needs_no_processor(tiny_model, changed):
    bare = changed(tiny_model("qwen3_vl"), lambda copy: copy.left_out.append(CONFIG))
    assert found(bare, engine_args="--language-model-only") == {}


def test_a_quantized_tower_warns_only_if_the_ignore_list_meant_to_spare_it(tiny_model, changed):
    model = changed(tiny_model("qwen3_vl"), lambda copy: copy.in_int8(r".*visual.*linear_fc\d"))
    assert found(model)["tower-quantized"].severity == "info"
    (model / "recipe.yaml").write_text("ignore: ['re:.*(vision_tower|visual.*attn).*']\n")
    assert found(model)["tower-quantized"].severity == "info"
    (model / "recipe.yaml").write_text("ignore: [lm_head, 're:vision_tower.*']\n")
    finding = found(model)["tower-quantized"]
    assert (finding.severity, "re:vision_tower.*" in finding.message) == ("warn", True)
    assert '"re:.*visual.*"' in finding.fix
