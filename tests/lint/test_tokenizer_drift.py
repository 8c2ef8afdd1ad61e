"""Tokenizers and templates are judged by what they encode, decode and render."""

import json
import shutil

import pytest
from transformers import AutoTokenizer

import quantcheck
from zoo import short
from zoo.command import codes, finding

pytestmark = pytest.mark.integration
TEMPLATE = (
    "{% if tools %}{{ tools | tojson }}{% endif %}"
    "{% for message in messages %}{{ message.role }}: {{ message.reasoning_content }}"
    "{{ message.content }}{% for call in message.tool_calls %}{{ call.function.name }}"
    "{% for key, value in call.function.arguments.items() %}{{ value | tojson }}{% endfor %}"
    "{% endfor %}\n{% endfor %}"
    "assistant:{{ ' <no thought>' if enable_thinking is false }}{{ ' Briefly.' if terse }}"
)
MARKERS = {"<repo_name>": "<tool_call>", "<file_sep>": "<think>"}
CALLS = ["a null argument", "arguments of each type", "two calls", "reasoning before a call"]


@pytest.fixture
def with_template(tiny_model, changed):
    def make(text=TEMPLATE, name="chat_template.jinja"):
        return changed(tiny_model(), lambda copy: copy.texts.update({name: text}))

    return make


@pytest.fixture
def drift(lint, with_template):
    """Lints a copy with one replacement in its template."""

    def run(old, new):
        assert old in TEMPLATE
        return lint(with_template(TEMPLATE.replace(old, new)), reference=with_template())

    return run


def differences(report):
    return finding(report, "prompt-drift")["evidence"]["differences"]


def with_markers(*, special):
    """Two unused tokens become the markers of a call and of reasoning."""

    def change(copy):
        definition, settings = copy.file("tokenizer.json"), copy.file("tokenizer_config.json")
        vocab = definition["model"]["vocab"]
        for token in definition["added_tokens"]:
            if (marker := MARKERS.get(token["content"])) is not None:
                vocab[marker] = vocab.pop(token["content"])
                token.update(content=marker, special=special)
        settings.pop("added_tokens_decoder", None)

    return change


@pytest.mark.parametrize(
    ("old", "new", "chats"),
    [
        ("in messages", "in messages if message.role != 'tool'", ["a tool's result", *CALLS]),
        ("{{ call.function.name }}", "", ["a tool's result", *CALLS]),
        (
            "in messages",
            "in messages if message.role != 'system'",
            ["a system prompt", "tools and a system prompt"],
        ),
        ("{{ message.reasoning_content }}", "", ["earlier reasoning", "reasoning before a call"]),
        ("value | tojson", "value if value is none else value | tojson", ["a null argument"]),
        ("value | tojson", "value | tojson(ensure_ascii=true)", ["arguments of each type"]),
        ("message.tool_calls %}", "(message.tool_calls or [])[:1] %}", ["two calls"]),
        ("message.content", "message.content | trim", ["padded text"]),
        (" <no thought>", "", ["no thinking"]),
        (" Briefly.", "", ["terse set"]),
    ],
)
def test_a_change_that_only_some_chats_reach_is_named(drift, old, new, chats):
    assert differences(drift(old, new)) == [f"a chat with {kind}" for kind in chats]


def test_a_template_that_is_only_respelled_passes(drift):
    assert drift("message.role", "message['role']")["findings"] == []


def test_a_lost_template_for_tools_fails(lint, with_template):
    reference = with_template()
    (reference / "additional_chat_templates").mkdir()
    (reference / "additional_chat_templates/tool_use.jinja").write_text(f"Use tools. {TEMPLATE}")
    assert differences(lint(with_template(), reference=reference))[0].endswith("a list of tools")


def test_a_template_given_as_a_flag_is_the_one_that_is_judged(lint, with_template):
    outdated = TEMPLATE.replace("{{ message.reasoning_content }}", "")
    reference = with_template()
    report = lint(reference, reference=reference, engine_args=["--chat-template", outdated])
    assert "Serve without --chat-template" in finding(report, "prompt-drift")["fix"]
    flags = ["--chat-template", str(reference / "chat_template.jinja")]
    assert lint(with_template(outdated), reference=reference, engine_args=flags)["exit_code"] == 0


@pytest.mark.parametrize(("special", "verb"), [(True, "now drops"), (False, "no longer drops")])
def test_markers_that_decoding_treats_otherwise_fail(lint, tiny_model, changed, special, verb):
    reference = changed(tiny_model(), with_markers(special=not special))
    report = lint(changed(tiny_model(), with_markers(special=special)), reference=reference)
    (said,) = (phrase for phrase in differences(report) if "decoding" in phrase)
    assert all(words in said for words in (*MARKERS.values(), verb))


@pytest.mark.engine
def test_decoding_and_reasoning_are_held_to_a_recording(
    lint, compare_here, with_template, changed, tmp_path
):
    def outdated(copy):
        with_markers(special=True)(copy)
        copy.texts["chat_template.jinja"] = TEMPLATE.replace("message.reasoning_content", "''")

    reference, recording = changed(with_template(), with_markers(special=False)), tmp_path / "kept"
    quantcheck.record(reference, out=recording, engine="transformers", **short.KEYWORDS)
    quantized = changed(with_template(), outdated)
    for report in (lint(quantized, reference=recording), compare_here(recording, quantized)):
        said = " ".join(differences(report))
        assert (report["exit_code"], "now drops" in said, "reasoning" in said) == (1, True, True)


def test_a_tokenizer_that_was_only_saved_again_passes(lint, tiny_model, changed, tmp_path):
    reference = changed(tiny_model(), with_markers(special=False))
    again = shutil.copytree(reference, tmp_path / "again")
    # As quantizers leave it, with a padding token of their own choice.
    tokenizer = AutoTokenizer.from_pretrained(reference, pad_token="<think>", padding_side="left")
    tokenizer.save_pretrained(again, save_jinja_files=False)
    (again / "chat_template.jinja").unlink()
    assert lint(again, reference=reference)["findings"] == []


@pytest.mark.parametrize(
    ("change", "words"),
    [
        (lambda definition: definition["model"]["merges"].pop(), "sample texts"),
        (lambda definition: definition.update(normalizer={"type": "NFKC"}), "sample texts"),
        (lambda definition: definition.update(decoder={"type": "Fuse"}), "the decoding of"),
    ],
)
def test_a_change_that_few_texts_reach_fails(lint, tiny_model, changed, change, words):
    def as_saved(copy):
        copy.file("tokenizer_config.json")["tokenizer_class"] = "TokenizersBackend"

    reference = changed(tiny_model(), as_saved)
    report = lint(
        changed(reference, lambda copy: change(copy.file("tokenizer.json"))), reference=reference
    )
    assert words in differences(report)[0]


def test_mistrals_tokenizer_file_is_compared(lint, with_template):
    def with_tekken(indent=None, **content):
        folder = with_template()
        (folder / "chat_template.jinja").unlink()
        if content:
            (folder / "tekken.json").write_text(json.dumps(content, indent=indent))
        return folder

    reference = with_tekken(version="v7")
    assert lint(with_tekken(indent=2, version="v7"), reference=reference)["verdict"] == "pass"
    assert "tekken.json" in differences(lint(with_tekken(version="v3"), reference=reference))[0]
    assert "no template" in differences(lint(with_tekken(), reference=reference))[0]
    assert lint(with_template(), reference=reference)["verdict"] == "inconclusive"


def with_tokens(folder, tmp_path, *tokens, **named):
    copy = shutil.copytree(folder, tmp_path / str(len(list(tmp_path.iterdir()))))
    tokenizer = AutoTokenizer.from_pretrained(folder, extra_special_tokens=named)
    tokenizer.add_tokens(list(tokens))
    tokenizer.save_pretrained(copy)
    return copy


def test_token_ids_past_the_embedding_fail(lint, tiny_model, changed, tmp_path):
    grown = with_tokens(tiny_model(), tmp_path, "<order>", "</order>")
    for report in (lint(grown), lint(grown, reference=tiny_model())):
        assert (report["exit_code"], codes(report)) == (1, ["tokens-past-embedding"])
        assert report["findings"][0]["evidence"]["tokens"] == {"<order>": 49152, "</order>": 49153}
    named = changed(
        tiny_model(), lambda copy: copy.file("tokenizer_config.json").update(pad_token="[P]")
    )
    assert codes(lint(named)) == ["tokens-past-embedding"]


def test_ids_past_the_embedding_that_were_published_so_pass(lint, tiny_model, tmp_path):
    published = with_tokens(tiny_model(), tmp_path, "<spare>")
    assert lint(with_tokens(published, tmp_path), reference=published)["findings"] == []
    report = lint(with_tokens(published, tmp_path, "<order>"), reference=published)
    assert list(finding(report, "tokens-past-embedding")["evidence"]["tokens"]) == ["<order>"]
    # As in Gemma 3 without its tower.
    assert lint(with_tokens(tiny_model(), tmp_path, image_token="<soft>"))["findings"] == []


def test_two_swapped_tokens_fail(lint, tiny_model, changed):
    def swap(copy):
        vocab = copy.file("tokenizer.json")["model"]["vocab"]
        vocab["Ġcat"], vocab["Ġdog"] = vocab["Ġdog"], vocab["Ġcat"]

    report = lint(changed(tiny_model(), swap), reference=tiny_model())
    assert "2 of the vocabulary's tokens" in finding(report, "prompt-drift")["message"]


def test_a_tokenizer_with_no_end_token_does_not_stop_on_the_word_none(lint, tiny_model, changed):
    def ending_on(token):
        def change(copy):
            vocab = copy.file("tokenizer.json")["model"]["vocab"]
            vocab.setdefault("None", vocab.get("Ġcat"))
            copy.file("tokenizer_config.json")["eos_token"] = token

        return changed(tiny_model(), change)

    report = lint(ending_on("<|im_end|>"), reference=ending_on(None))
    assert "stop-token-lost" not in codes(report)
