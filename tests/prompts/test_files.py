"""Prompts files as editors and spreadsheets save them."""

import csv
import io
import json
from contextlib import suppress

import pytest
from hypothesis import given
from hypothesis import strategies as st

from quantcheck import QuantcheckError
from quantcheck._options.presets import PRESETS
from quantcheck._prompts.sources import MOST_UNASKED_ROWS, load_prompts

ASKED = ["Name three rivers, briefly; thanks", 'Say "café" in 東京', "Why?"]
QUOTED = ['"' + text.replace('"', '""') + '"' for text in ASKED]
ROWS = [{"prompt": text} for text in ASKED]


def table(header, row):
    return (
        "\n".join([header, *(row.format(n=n, cell=cell) for n, cell in enumerate(QUOTED))]) + "\n"
    )


SAVED = {
    "plain.txt": "\n".join(ASKED),
    "spaced.TXT": "\n \n".join(f" {text} " for text in ASKED),
    "rows.json": json.dumps(ROWS, indent=2),
    "strings.json": json.dumps(ASKED),
    "wrapped.json": json.dumps({"version": 2, "data": ROWS}, indent=1),
    "lines.json": "\n".join(map(json.dumps, ROWS)),
    "lines.jsonl.txt": "\n".join(map(json.dumps, ROWS)),
    "array.jsonl": "[\n" + ",\n".join(map(json.dumps, ROWS)) + "\n]",
    "pasted.jsonl": "```jsonl\n// mine\n" + "\n".join(map(json.dumps, ROWS)) + "\n```\n",
    "commas.csv": table("id,prompt", "{n},{cell}"),
    "semicolons.csv": table("sep=;\nPrompt ;Score", "{cell};{n},5") + ";\n;\n",
    "padded.csv": table("id, PROMPT,", "{n}, {cell},\n"),
    "titled.csv": table("# Exported: today, noon\nMy prompts,\n,\nid,prompt", "{n},{cell}"),
    "indexed.csv": table(",prompt,text", "{n},{cell},"),
    "quoted.csv": table("prompt", "{cell}"),
    "unquoted.csv": "\n".join(["prompt", *ASKED]),
    "alone.csv": table("My prompts, for May\nprompt", "{cell}"),
    "spaced.csv": table('My prompts\nFor May\n""\nprompt', "{cell}"),
    "joined.csv": table("id,prompt", "{n},{cell}").replace("\n1,", "\nid,prompt\n1,"),
    "tabs.tsv": "\n".join(f"{text}\tx" for text in ["prompt", *ASKED]),
}


def load(folder, name, data, **options):
    (folder / name).write_bytes(data if isinstance(data, bytes) else data.encode())
    return load_prompts(folder / name, PRESETS["quick"], **options)


@pytest.mark.parametrize("name", SAVED)
def test_the_same_prompts_are_read_however_they_were_saved(tmp_path, name):
    expected = [prompt.digest for prompt in load_prompts(ASKED, PRESETS["quick"])]
    for encoding, line_end in [("utf-8", "\n"), ("utf-8-sig", "\r\n"), ("utf-16", "\r")]:
        prompts = load(tmp_path, name, SAVED[name].replace("\n", line_end).encode(encoding))
        assert [prompt.preview for prompt in prompts] == ASKED
        assert [prompt.digest for prompt in prompts] == expected


@pytest.mark.parametrize(
    ("name", "data", "message"),
    [
        ("a.csv", "id,prompt\n1,Fine\n2,Hello, world\n", "line 3: 3 cells under 2 column names"),
        ("a.csv", 'prompt\nFine\n"Never closed\nNext\n', "line 3: a cell opens with a quote"),
        ("a.csv", "question,kind\nHi,text\nHo,chat\n", "this has question, kind.*--prompts-column"),
        ("a.csv", "Why is the sky blue?\nAnd the sea?\n", "header: a row needs one of"),
        ("a.csv", "question\nHello\ntext\nWhy?\n", "this has question"),
        ("a.csv", "prompt\n[{'role': 'user', 'content': 'Hi'}]\n", "text that is not JSON"),
        ("a.csv", "prompt,Prompt\na,b\n", "two columns are named prompt"),
        ("a.csv", "id,prompt\n1,a\n2,\n", "line 3: prompt is empty"),
        ("a.csv", "prompt\n", "holds no prompts"),
        ("a.csv", "prompt\ncafé\n".encode("cp1252"), "line 2: not UTF-8"),
        ("a.json", '[\n"a",\n"b",\n]', "Remove the comma"),
        ("a.json", '{"question": "Which?", "choices": ["a", "b"]}', "this has question, choices"),
        ("a.jsonl", '{"prompt": "a"\n{"prompt": "b"}', "line 1: not JSON"),
        ("a.jsonl", '{"prompt": "a", "Prompt": "b"}', "two columns are named prompt"),
        ("a.parquet", "prompt\nHi\n", "as Parquet"),
        ("a.xlsx", b"PK\x03\x04", "save it as one of .txt"),
        ("a.pkl", b"\x80\x04N.", "save it as one of .txt"),
    ],
)
def test_what_could_be_misread_is_refused_with_its_cause(tmp_path, name, data, message):
    with pytest.raises(QuantcheckError, match=message):
        load(tmp_path, name, data)


def test_a_named_column_is_asked_and_one_named_text_is_scored(tmp_path):
    data = "Question Text,text\nWhy?,Because it is.\n"
    assert load(tmp_path, "a.csv", data, column="question_text")[0].messages[0]["content"] == "Why?"
    assert load(tmp_path, "a.csv", data)[0].text == "Because it is."
    assert load(tmp_path, "a.txt", "As it stands", column="text")[0].text == "As it stands"
    with pytest.raises(QuantcheckError, match="Did you mean question_text"):
        load(tmp_path, "a.csv", data, column="question_txt")


def test_cells_may_hold_json_and_long_texts(tmp_path):
    data = f'token ids,text\n"[1, 2]",\n,{"word " * 40_000}\n'
    ids, text = load(tmp_path, "a.csv", data)
    assert (ids.token_ids, len(text.text)) == ([1, 2], 199_999)
    chat = 'chat\n[{"role": "user", "content": "Hi"}]'
    assert load(tmp_path, "a.csv", chat, column="chat")[0].preview == "Hi"


def test_a_large_source_is_neither_run_nor_cut_unasked(tmp_path):
    count = MOST_UNASKED_ROWS + 1
    data = "\n".join(map(str, range(count)))
    with pytest.raises(QuantcheckError, match=r"more than 1,000 rows.*--prompts-split '\[:200\]'"):
        load(tmp_path, "a.txt", data)
    assert len(load(tmp_path, "a.txt", data, split="[:]")) == count
    assert [prompt.preview for prompt in load(tmp_path, "a.txt", data, split="[7:9]")] == ["7", "8"]
    for split, message in [("[5000:]", "no rows in"), ("test", "no split"), ("[:1%]", "give a")]:
        with pytest.raises(QuantcheckError, match=message):
            load(tmp_path, "a.txt", data, split=split)


cells = st.text("ab ,;\t|\"'\n#é", min_size=1).map(str.strip).filter(bool)


@given(st.lists(st.tuples(cells, cells), min_size=1, max_size=4), st.sampled_from(",;\t"))
def test_whatever_a_spreadsheet_writes_is_read_back(tmp_path_factory, rows, separator):
    csv.writer(saved := io.StringIO(), delimiter=separator).writerows([("note", "prompt"), *rows])
    prompts = load(tmp_path_factory.getbasetemp(), "written.csv", saved.getvalue())
    assert [prompt.messages[0]["content"] for prompt in prompts] == [prompt for _, prompt in rows]


pieces = st.sampled_from([*'[]{}",;:\n\t 1\0', "prompt", '"text"', "messages", "```", "\ufeff"])


@given(st.lists(pieces).map("".join), st.sampled_from(["txt", "csv", "json"]))
def test_any_file_is_read_or_refused(tmp_path_factory, text, suffix):
    with suppress(QuantcheckError):
        prompts = load(tmp_path_factory.getbasetemp(), f"any.{suffix}", text)
        assert all(prompt.preview.strip() for prompt in prompts)
