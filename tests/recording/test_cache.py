import os
import shutil
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch

from quantcheck._recording.cache import cached_recording, entries, shrink
from quantcheck._recording.export import export
from quantcheck._recording.logs import new_log
from quantcheck._recording.store import open_recording, read_manifest, seal
from quantcheck._recording.tensors import TensorFiles
from zoo import short

RECORDING = Path(__file__).with_name("version-1") / "recording"
MODEL = RECORDING.with_name("model")


@pytest.fixture
def was_cached(compare_here, tmp_path, monkeypatch):
    monkeypatch.setenv("QUANTCHECK_CACHE", str(tmp_path / "cache"))

    def compare(reference=MODEL, **keywords):
        report = compare_here(reference, reference, **keywords)
        assert report["verdict"] == "pass"
        return report["run"]["reference_cached"]

    return compare


def test_the_reference_runs_again_only_when_its_result_could_differ(was_cached, changed):
    assert not was_cached()
    assert was_cached()
    assert was_cached(dtype="float32")
    assert not was_cached(max_new_tokens=3)
    assert not was_cached(prompts=short.ROWS[:2])
    assert not was_cached(changed(MODEL, lambda copy: copy.multiply("model.norm", 2)))
    assert not was_cached(no_cache=True)


def test_a_named_chat_template_is_part_of_the_key_and_a_private_file_is_not(was_cached, tmp_path):
    model = shutil.copytree(MODEL, tmp_path / "model")
    (model / "chat_template.jinja").write_text("{{ messages[0].content }}")
    assert not was_cached(model)
    (model / "token.txt").write_text("secret")
    assert was_cached(model)
    (model / "additional_chat_templates").mkdir()
    (model / "additional_chat_templates/tool_use.jinja").write_text("{{ messages[-1].content }}")
    assert not was_cached(model)


def test_a_damaged_recording_is_made_again(was_cached, tmp_path):
    was_cached()
    (hidden,) = tmp_path.glob("cache/recordings/*/hidden-0.safetensors")
    hidden.write_bytes(hidden.read_bytes()[:-2] + b"\x00\x7f")
    assert not was_cached()
    assert was_cached()


def test_no_cache_keeps_nothing(was_cached, tmp_path):
    was_cached(no_cache=True)
    assert list(tmp_path.glob("cache/recordings/*")) == []


def stored(folder):
    shutil.copytree(
        RECORDING, folder, dirs_exist_ok=True, ignore=shutil.ignore_patterns("reference")
    )
    seal(folder, read_manifest(folder))


def using(root, letter, record=stored):
    return cached_recording(root, {"kind": letter}, dict, record)


def use(root, letter, record=stored):
    with using(root, letter, record) as recording:
        return recording


def kept(root):
    return {entry.folder for entry in entries(root)}


def test_the_cap_removes_the_least_recently_used_and_never_one_in_use(tmp_path, monkeypatch):
    c, b, a = (use(tmp_path, letter).folder for letter in "cba")
    for age, folder in enumerate((c, b, a), start=1):
        os.utime(folder, (0, time.time() - 60 * age))
    monkeypatch.setenv("QUANTCHECK_CACHE_GB", str(3.5 * entries(tmp_path)[0].bytes / 1e9))
    assert use(tmp_path, "a").was_cached
    d = use(tmp_path, "d").folder
    assert kept(tmp_path) == {a, c, d}
    monkeypatch.setenv("QUANTCHECK_CACHE_GB", "0")
    with using(tmp_path, "c"):
        e = use(tmp_path, "e").folder
        assert kept(tmp_path) == {c, e}


def test_the_hashes_are_waited_for_first_only_if_a_recording_could_match(tmp_path):
    def steps(kind, weights):
        taken = []

        def files():
            taken.append("hashes")
            return {"model.safetensors": weights}

        def record(folder):
            taken.append("engine")
            stored(folder)

        with cached_recording(tmp_path, {"kind": kind}, files, record):
            return list(dict.fromkeys(taken))

    assert steps("a", "1") == steps("b", "1") == ["engine", "hashes"]
    assert steps("a", "2") == ["hashes", "engine"]
    assert steps("a", "1") == steps("a", "2") == ["hashes"]


def test_a_new_checks_tensor_file_is_exported_and_removed_with_its_recording(tmp_path):
    root, out, values = tmp_path / "cache", tmp_path / "out", torch.arange(4.0)

    def record(folder):
        TensorFiles(folder).write("check-toy_1", {"values": values})
        stored(folder)

    recording = use(root, "a", record)
    # The second export replaces the first, so it must know the file for the recording's own.
    for _ in range(2):
        export(recording.folder, recording.manifest, out, lambda folder: None)
    assert "check-toy_1.safetensors" in open_recording(out).manifest.files
    assert TensorFiles(out).read("check-toy_1")["values"].equal(values)
    shrink(root, None)
    assert not recording.folder.exists()


def test_two_runs_at_once_record_once(tmp_path):
    def slowly(folder):
        time.sleep(0.2)
        stored(folder)

    with ThreadPoolExecutor(2) as pool:
        both = list(pool.map(lambda _: use(tmp_path, "a", slowly), range(2)))
    assert sorted(recording.was_cached for recording in both) == [False, True]


@pytest.mark.parametrize("how", ["rotation", "eviction", "clear"])
def test_other_peoples_files_are_kept(command, tmp_path, monkeypatch, how):
    monkeypatch.setenv("QUANTCHECK_CACHE", str(tmp_path))
    root = tmp_path / "recordings"
    ours = use(root, "a").folder
    theirs = [
        *(tmp_path / f"logs/{name}.log" for name in ("train", "compare-20260115", *range(60))),
        root / ("1" * 32) / "meeting.wav",
        root / ("2" * 32) / "recording.json",
        root / f"{'3' * 32}.partial" / "download.bin",
        shutil.copytree(RECORDING, root / ("4" * 32)) / "head.safetensors",
        ours / "notes.txt",
        ours / "checkpoint.safetensors",
    ]
    for path in theirs:
        path.parent.mkdir(exist_ok=True)
        path.write_text("theirs")
        os.utime(path, (0, 0))
    if how == "rotation":
        logs = [new_log(tmp_path / "logs", "compare") for _ in range(55)]
        assert sum(log.exists() for log in logs) == 50
    elif how == "eviction":
        monkeypatch.setenv("QUANTCHECK_CACHE_GB", "0")
        use(root, "b")
    else:
        assert "Removed 1 recording," in command("cache", "clear")[1]
    assert {path.read_text() for path in theirs} == {"theirs"}
    assert use(root, "a").was_cached == (how == "rotation")
    assert (ours / "notes.txt").exists()


def test_the_command_lists_and_clears_only_what_is_ours(command, tmp_path, monkeypatch):
    monkeypatch.setenv("QUANTCHECK_CACHE", str(tmp_path))
    root = tmp_path / "recordings"
    with using(root, "b") as in_use:
        idle = use(root, "a").folder
        (root / f"{'c' * 32}.partial").mkdir()
        # Left by a run that was killed.
        idle.with_suffix(".0.use").touch()
        (root / "holiday").mkdir()
        code, printed = command("cache", "list")
        assert (code, printed.count("quick 3 transformers")) == (0, 2)
        assert "unfinished or damaged" in printed
        assert "3 recordings" in printed
        assert "Removed 2 recordings" in command("cache", "clear")[1]
    assert kept(root) == {in_use.folder}
    assert (root / "holiday").exists()
    monkeypatch.setenv("QUANTCHECK_CACHE_GB", "lots")
    assert command("cache") == (2, "Error: QUANTCHECK_CACHE_GB must be a number, 0 or more: lots.")
