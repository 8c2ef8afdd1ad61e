"""An output never takes the place of an input."""

import os
import shutil

import pytest

import quantcheck
from tests.recording.test_record import MODEL, RECORDING


@pytest.fixture
def workdir(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name, source in (("model", MODEL), ("other", MODEL), ("recording", RECORDING)):
        shutil.copytree(source, name)
    (tmp_path / "model/README.md").write_text("My model.")
    (tmp_path / "model/LICENSE").write_text("Mine.")
    (tmp_path / "model/additional_chat_templates").mkdir()
    (tmp_path / "export").mkdir()
    (tmp_path / "export/model.gguf").write_text("GGUF")
    (tmp_path / "export/README.md").write_text("My export.")
    (tmp_path / "serve.yaml").write_text("dtype: bfloat16")
    (tmp_path / "rows").mkdir()
    (tmp_path / "rows/train.jsonl").write_text('{"prompt": "Hi"}')
    os.symlink("model/model.safetensors", "soft.html")
    os.link("model/config.json", "hard.json")
    os.symlink("model", "linked")
    # As in the Hub's cache, where each file is a link to a blob.
    os.rename("model/tokenizer.json", "blob")
    os.symlink("../blob", "model/tokenizer.json")
    return tmp_path


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.mark.parametrize(
    "argv",
    [
        "lint model --html model/model.safetensors",
        "lint model --json model/config.json",
        "lint model --json linked/../model/tokenizer_config.json",
        "lint model --json model/preprocessor_config.json",
        "lint model --markdown model/README.md",
        "lint model --html soft.html",
        "lint model --json hard.json",
        "lint model --json blob",
        "lint model --json other/config.json",
        "lint model --json serve.yaml -- --config serve.yaml",
        "lint model --reference recording --json recording/reference/headers.json",
        "smoke model --prompts rows --json rows/train.jsonl",
        "compare recording model --json recording/recording.json",
        "compare recording model --html recording/report.html",
        "compare other model --json linked/config.json",
        "record model --out new --json model/config.json",
        "show REPORT --html model/model.safetensors",
        "judge REPORT --json model/config.json",
        "show REPORT --model-card model/README.md",
        "judge REPORT --model-card linked/README.md",
        "lint other --model-card model/README.md",
        "show REPORT --markdown model/LICENSE",
        "show REPORT --html model/additional_chat_templates/rag.jinja",
        "judge REPORT --json model/tekken.json",
        "show REPORT --model-card export/README.md",
    ],
)
def test_an_output_over_an_input_is_refused_and_nothing_changes(command, workdir, argv):
    quantcheck.lint("model", json="REPORT")
    before = contents(workdir)
    code, printed = command(*argv.split())
    assert code == 2, printed
    assert "would overwrite" in printed or "inside a recording" in printed
    assert contents(workdir) == before


def test_a_report_may_be_kept_beside_the_model_and_replaced(workdir):
    for _ in range(2):
        report = quantcheck.lint("model", json="model/report.json", html="model/report.html")
    assert quantcheck.load_report("model/report.json").verdict == report.verdict
    with pytest.raises(quantcheck.QuantcheckError, match="a checkpoint's file"):
        report.save("model/config.json")
    with pytest.raises(quantcheck.QuantcheckError, match="a checkpoint's file"):
        report.save_model_card("model/README.md")


def test_a_report_that_is_replaced_keeps_its_mode(workdir):
    (path := workdir / "report.json").touch(0o600)
    quantcheck.lint("model", json=path)
    assert (path.stat().st_mode & 0o777, quantcheck.load_report(path).run.engine) == (0o600, "lint")
