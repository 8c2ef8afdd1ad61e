"""Large and deep input, and output that nobody takes."""

import json
import os
import resource
import subprocess
import sys

import pytest

import quantcheck
from quantcheck._options.presets import PRESETS
from quantcheck._prompts import text_files
from quantcheck._prompts.sources import load_prompts
from tests.recording.test_record import MODEL
from zoo import short

CAP = 2**30
ROW = json.dumps({"prompt": "Why is the sky blue? " * 40})
LOADING = """
import sys
from quantcheck import QuantcheckError
from quantcheck._options.presets import PRESETS
from quantcheck._prompts.sources import load_prompts
try:
    print(len(load_prompts(sys.argv[1], PRESETS["quick"], split=sys.argv[2])), "prompts")
except QuantcheckError as error:
    print(error)
"""


def larger_than_memory(path, start, piece, pieces):
    """Write a sparse file of four times CAP, of which only the start takes disk."""
    with path.open("w") as file:
        file.write(start + piece * pieces)
        file.truncate(4 * CAP)
    return path


@pytest.mark.parametrize(
    ("name", "start", "piece", "split", "message"),
    [
        ("rows.jsonl", "", ROW + "\n", "[:3]", "3 prompts"),
        ("rows.txt", "", "Why? " * 160 + "\n", "[:3]", "3 prompts"),
        ("rows.csv", "prompt,kind\n", "Why? " * 160 + ",chat\n", "[:3]", "3 prompts"),
        ("rows.json", "[", ROW + ",", "[40000:40003]", "3 prompts"),
        ("rows.json", '{\n "data": [\n', ROW + ",\n", "[:3]", "3 prompts"),
        ("rows.jsonl", "", ROW + "\n", "", "more than 1,000 rows"),
        ("rows.jsonl", "", ROW + "\n", "[:]", "over 64 MB"),
        ("row.txt", "", "a" * 800, "[:3]", "over the limit of 16 MB"),
        ("row.json", '[{"prompt": "', "a" * 800, "[:3]", "over the limit of 16 MB"),
    ],
)
def test_prompts_are_read_only_as_far_as_needed(tmp_path, name, start, piece, split, message):
    path = larger_than_memory(tmp_path / name, start, piece, 80_000 if split == "[:]" else 45_000)
    done = subprocess.run(
        [sys.executable, "-c", LOADING, path, split],
        capture_output=True,
        text=True,
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_DATA, (CAP, CAP)),
    )
    path.unlink()
    assert message in done.stdout, done.stderr


def test_a_streamed_document_gives_the_same_rows(tmp_path, monkeypatch):
    path = tmp_path / "rows.json"
    path.write_text(json.dumps({"rows": short.ROWS * 9}, indent=1))
    whole = load_prompts(path, PRESETS["quick"])
    monkeypatch.setattr(text_files, "LARGEST_ROW", 1000)
    assert load_prompts(path, PRESETS["quick"]) == whole


@pytest.mark.parametrize("depth", [70, 900, 100_000])
def test_deep_nesting_is_refused(command, tmp_path, depth):
    (rows := tmp_path / "rows.jsonl").write_text(
        '{"prompt": "Hi", "tools": ' + "[" * depth + "]" * depth + "}"
    )
    policies = [".".join("a" * depth) + " = 1", "[prompts" + ".'a'" * depth + "]"]
    policies.append("prompts = " + "[" * depth + "]" * depth)
    runs = [["--prompts", rows]]
    for number, text in enumerate(policies):
        (policy := tmp_path / f"{number}.toml").write_text(text)
        runs.append(["--config", policy])
    for argv in runs:
        code, printed = command("smoke", MODEL, *argv)
        assert (code, "nested" in printed) == (2, True), printed[:300]


def test_a_file_with_no_end_is_refused(command):
    assert command("lint", MODEL, "--config", "/dev/zero") == (
        2,
        "Error: /dev/zero is over the limit of 1 MB.",
    )


@pytest.mark.parametrize(
    ("argv", "code"), [(["lint", MODEL], 0), (["--help"], 0), (["lint", "/"], 2)]
)
def test_a_closed_pipe_leaves_the_exit_code_alone(argv, code):
    reading, writing = os.pipe()
    os.close(reading)
    command = [sys.executable, "-m", "quantcheck", *argv]
    assert subprocess.run(command, stdout=writing, stderr=writing).returncode == code
    os.close(writing)


def test_a_full_standard_output_is_no_verdict():
    with open("/dev/full", "w") as full:
        command = [sys.executable, "-m", "quantcheck", "lint", MODEL]
        done = subprocess.run(command, stdout=full, stderr=subprocess.PIPE, text=True)
    assert done.returncode == 2
    assert done.stderr.endswith("Can't write to standard output: No space left on device.\n")


def test_a_policys_relative_paths_stay_relative(engine_here, tmp_path, monkeypatch):
    short.flags(tmp_path)
    (tmp_path / "quantcheck.toml").write_text('prompts = "short.jsonl"\nengine = "transformers"')
    (tmp_path / "below").mkdir()
    monkeypatch.chdir(tmp_path / "below")
    quantcheck.record(MODEL, "recording", json="report.json", max_new_tokens=2, no_cache=True)
    for name in ("report.json", "recording/recording.json"):
        written = (tmp_path / "below" / name).read_text()
        assert ("../short.jsonl" in written, str(tmp_path) in written) == (True, False)
