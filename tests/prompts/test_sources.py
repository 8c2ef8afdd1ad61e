import json
from contextlib import suppress

import pytest
from hypothesis import given
from hypothesis import strategies as st

from quantcheck import QuantcheckError
from quantcheck._options.presets import PRESETS
from quantcheck._prompts.long_document import long_document
from quantcheck._prompts.rows import FORMS, Prompt, parse_row
from quantcheck._prompts.sources import load_prompts

ROWS = [
    {"prompt": "Café \u2028 東京?"},
    {"messages": [{"role": "user", "content": "Hi"}], "id": 7},
    {"text": "Some raw text"},
    {"token_ids": [1, 2, 3]},
]
CLEAN = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in ROWS)


def loaded(tmp_path, data):
    (tmp_path / "prompts.jsonl").write_bytes(data)
    prompts = load_prompts(tmp_path / "prompts.jsonl", PRESETS["quick"])
    return [prompt.model_dump(exclude={"origin"}, exclude_none=True) for prompt in prompts]


@pytest.mark.parametrize(
    "data",
    [
        CLEAN.encode(),
        CLEAN.encode("utf-8-sig"),
        CLEAN.encode("utf-16"),
        CLEAN.replace("\n", "\r\n").encode(),
        CLEAN.replace("\n", "\n \n").rstrip().encode(),
        CLEAN.replace('"prompt"', '"Prompt"').encode(),
    ],
)
def test_the_four_kinds_of_row_read_the_same_however_they_were_saved(tmp_path, data):
    assert loaded(tmp_path, data) == [
        {"kind": "chat", "messages": [{"role": "user", "content": "Café \u2028 東京?"}]},
        {"kind": "chat", "messages": [{"role": "user", "content": "Hi"}]},
        {"kind": "text", "text": "Some raw text"},
        {"kind": "text", "token_ids": [1, 2, 3]},
    ]


@pytest.mark.parametrize(
    ("line", "message"),
    [
        (b"Hello", "not JSON"),
        (b'{"question": "Hi"}', "this has question"),
        (b'{"prompt": "a", "text": "b"}', "text and prompt"),
        (b'{"prompt": " "}', "prompt is empty"),
        (b'{"token_ids": [1, -2]}', "token_ids"),
        (b'{"token_ids": [1, true]}', "token_ids"),
        (b'{"messages": [{"content": "Hi"}]}', "needs a role"),
        (b'{"text": "\\ud800 alone"}', "text"),
        (b'{"text": "caf\xe9"}', "not UTF-8"),
    ],
)
def test_a_bad_row_is_named_by_its_line(tmp_path, line, message):
    with pytest.raises(QuantcheckError, match=f"line 2: .*{message}"):
        loaded(tmp_path, b'{"prompt": "Fine"}\n' + line)


KEYS = [*FORMS, "role", "content", "kind", "from", "value", "tools", "tool_calls", "name", "system"]
keys = st.sampled_from(KEYS) | st.text(max_size=3)
values = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=5),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(keys, inner, max_size=3),
)


@given(st.dictionaries(keys, values, max_size=2) | values)
def test_any_row_is_read_or_refused(row):
    with suppress(QuantcheckError):
        prompt = parse_row(row, "here")
        assert Prompt.model_validate_json(prompt.model_dump_json()).preview == prompt.preview


def test_an_answer_that_comes_with_a_row_makes_way_for_the_references():
    turns = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Hello"}]
    assert parse_row({"messages": turns}, "").messages == turns[:1]


def test_each_preset_has_more_built_in_prompts_than_the_last():
    quick, standard, thorough = (load_prompts(None, preset) for preset in PRESETS.values())
    assert len(quick) < len(standard) < len(thorough)
    assert (thorough[-1].kind, thorough[-1].cut_to) == ("long", 32_000)
    assert len(long_document(32_000).split()) >= 32_000
