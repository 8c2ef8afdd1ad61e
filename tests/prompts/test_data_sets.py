"""Parquet files, `datasets` folders and objects."""

import json
import pickle

import datasets
import pandas as pd
import pytest

from quantcheck import QuantcheckError
from quantcheck._options.presets import PRESETS
from quantcheck._prompts.sources import load_prompts, source_name


def tool(name, argument):
    schema = {"type": "object", "properties": {argument: {"type": "string"}}}
    return {"type": "function", "function": {"name": name, "parameters": schema}}


ROWS = [
    {"messages": [{"role": "user", "content": "Rain?"}], "tools": [tool("weather", "city")]},
    {"messages": [{"role": "user", "content": "Time?"}], "tools": [tool("clock", "zone")]},
]


def digests(source, **options):
    return [prompt.digest for prompt in load_prompts(source, PRESETS["quick"], **options)]


def write_rows(path, rows):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))


def test_arrow_changes_no_row(tmp_path):
    dataset = datasets.Dataset.from_list(ROWS)
    dataset.to_parquet(tmp_path / "rows.parquet")
    dataset.save_to_disk(tmp_path / "saved")
    write_rows(tmp_path / "folder/train.jsonl", ROWS)
    objects = (dataset, dataset.with_format("pandas"), dataset.to_iterable_dataset())
    for source in (*objects, *(tmp_path / name for name in ("rows.parquet", "saved", "folder"))):
        assert digests(source) == digests(ROWS), source
    assert source_name(dataset) == "Dataset"


def test_a_data_frames_records_are_rows(tmp_path):
    rows = [{"prompt": "Hi"}, {"token_ids": [1, 2]}, {"messages": ROWS[0]["messages"]}]
    pd.DataFrame(rows).to_parquet(tmp_path / "rows.parquet")
    assert digests(pd.read_parquet(tmp_path / "rows.parquet").to_dict("records")) == digests(rows)


def test_a_split_is_never_guessed(tmp_path):
    write_rows(tmp_path / "train.jsonl", [{"question": "a"}])
    write_rows(
        tmp_path / "test.jsonl", [{"question": question} for question in ("b", " ", "c", "d")]
    )
    assert digests(tmp_path, split="test[:2]", column="question") == digests(["b", "c"])
    for split, message in [(None, "several splits.*train, test"), ("dev", "no split dev")]:
        with pytest.raises(QuantcheckError, match=message):
            digests(tmp_path, split=split)


def test_a_subset_follows_a_colon(tmp_path):
    configs = "".join(
        f"- config_name: {subset}\n  data_files: {subset}.jsonl\n" for subset in ("en", "de")
    )
    (tmp_path / "README.md").write_text(f"---\nconfigs:\n{configs}---\n")
    write_rows(tmp_path / "en.jsonl", [{"prompt": "Hello"}])
    write_rows(tmp_path / "de.jsonl", [{"prompt": "Hallo"}])
    assert digests(f"{tmp_path}:de") == digests(["Hallo"])
    with pytest.raises(QuantcheckError, match="SOURCE:SUBSET"):
        digests(tmp_path)


def test_an_endless_data_set_is_read_only_as_far_as_needed():
    endless = datasets.Dataset.from_dict({"prompt": ["a", "b"]}).to_iterable_dataset().repeat(None)
    assert digests(endless, split="[:3]") == digests(["a", "b", "a"])
    with pytest.raises(QuantcheckError, match="more than 1,000 rows"):
        digests(endless)


def test_a_folders_script_and_pickles_are_never_run(tmp_path):
    class Trap:
        def __reduce__(self):
            return open, (str(tmp_path / "ran"), "w")

    (scripted := tmp_path / "scripted").mkdir()
    (scripted / "scripted.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    (pickled := tmp_path / "pickled").mkdir()
    (pickled / "train.pkl").write_bytes(pickle.dumps(Trap()))
    for folder in (scripted, pickled):
        with pytest.raises(QuantcheckError, match="as a data set"):
            digests(folder)
    assert not (tmp_path / "ran").exists()


def test_an_id_that_gives_no_data_set_is_named(monkeypatch):
    monkeypatch.setattr("datasets.config.HF_HUB_OFFLINE", True)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    with pytest.raises(QuantcheckError, match="no file or folder org/absent:en, and the Hugging"):
        digests("org/absent:en")


@pytest.mark.parametrize("source", [{"prompt": ["Hi"]}, pd.DataFrame({"prompt": ["Hi"]}), 7])
def test_column_names_are_not_taken_for_prompts(source):
    with pytest.raises(QuantcheckError, match="a list of rows"):
        digests(source)
