"""Tokenizers and templates are judged by what they encode and render."""

import pytest

from zoo.command import codes, finding

TEMPLATE = (
    "{% if tools %}{{ tools | tojson }}{% endif %}"
    "{% for message in messages %}{{ message.role }}: {{ message.content }}"
    "{{ message.tool_calls | tojson if message.tool_calls }}\n{% endfor %}"
    "assistant:{{ ' <no thought>' if enable_thinking is false }}"
)


@pytest.fixture
def drift(lint, tiny_model, changed):
    """Lints a copy with one replacement in its template."""

    def with_template(text):
        return changed(tiny_model(), lambda copy: copy.texts.update({"chat_template.jinja": text}))

    def run(old, new):
        assert old in TEMPLATE
        return lint(with_template(TEMPLATE.replace(old, new)), reference=with_template(TEMPLATE))

    return run


@pytest.mark.parametrize(
    ("old", "new", "chats"),
    [
        ("in messages", "in messages if message.role != 'tool'", ["a tool's result"]),
        ("message.tool_calls | tojson", "''", ["a tool's result"]),
        ("in messages", "in messages if message.role != 'system'", ["a system prompt"]),
        ("in messages", "in messages[-2:]", ["a second turn", "a tool's result"]),
        (" <no thought>", "", ["no thinking"]),
        ("tools | tojson", "''", ["a list of tools", "a tool's result"]),
    ],
)
def test_a_change_that_only_some_chats_reach_is_named(drift, old, new, chats):
    found = finding(drift(old, new), "prompt-drift")
    assert found["evidence"]["differences"] == [f"a chat with {it}" for it in chats]


def test_a_template_that_is_only_respelled_passes(drift):
    assert drift("message.role", "message['role']")["findings"] == []


def test_two_swapped_words_fail(lint, tiny_model, changed):
    def swap(copy):
        words = copy.file("tokenizer.json")["model"]["vocab"]
        words["Ġcat"], words["Ġdog"] = words["Ġdog"], words["Ġcat"]

    report = lint(changed(tiny_model(), swap), reference=tiny_model())
    assert "2 of the vocabulary's tokens" in finding(report, "prompt-drift")["message"]


def test_a_tokenizer_with_no_end_token_does_not_stop_on_the_word_none(lint, tiny_model, changed):
    def ending_on(token):
        def change(copy):
            words = copy.file("tokenizer.json")["model"]["vocab"]
            words.setdefault("None", words.get("Ġcat"))
            copy.file("tokenizer_config.json")["eos_token"] = token

        return changed(tiny_model(), change)

    report = lint(ending_on("<|im_end|>"), reference=ending_on(None))
    assert "stop-token-lost" not in codes(report)
