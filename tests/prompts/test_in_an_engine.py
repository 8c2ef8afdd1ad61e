"""Tools and template arguments, through the recording and both models into the report."""

import shutil

TEMPLATE = (
    "{{ tools | tojson }}{% for it in messages %}{{ it.content }}{% endfor %}"
    "{% if enable_thinking %}<think>\n{% endif %}"
)
ROWS = [{"prompt": "Rain?", "tools": [{"name": "weather"}]}, {"prompt": "Why?"}]


def test_a_block_that_the_limit_cuts_off_in_both_models_is_not_counted(
    compare_here, tiny_model, tmp_path
):
    model = shutil.copytree(tiny_model(), tmp_path / "model")
    (model / "chat_template.jinja").write_text(TEMPLATE)
    report = compare_here(
        model, model, prompts=ROWS, chat_template_kwargs={"enable_thinking": True}
    )
    answers = [
        generation[side]
        for generation in report["generations"]
        for side in ("reference", "quantized")
    ]
    assert {answer["text"][:7] for answer in answers} == {"<think>"}
    assert [
        (behaviour["name"], behaviour["quantized_begun"]) for behaviour in report["behaviours"]
    ] == [
        ("closed thinking blocks", 0),
        ("tool calls that parse", 0),
    ]
    assert report["verdict"] == "pass", report["stdout"]
