"""Which files a repair takes from the reference, and what becomes of the rest of QUANT."""

import os
import shutil

import pytest

import quantcheck
from quantcheck._checkpoint.files import read_checkpoint
from quantcheck._checkpoint.locate import locate
from quantcheck._checkpoint.weightless import read_weightless, write_weightless
from quantcheck._repair import config_files
from quantcheck._repair.patch import CheckpointPatch
from quantcheck._schema.report import Finding
from tests.checkpoint.test_model_files import names, write
from tests.recording.test_record import HERE, MODEL, RECORDING
from zoo import short

DRIFT = Finding(code="prompt-drift", severity="fail", message="", fix="")
TEMPLATE = "{% for message in messages %}{{ message.content }} {% endfor %}"
RAG = "additional_chat_templates/rag.jinja"


def model(folder, files):
    write(shutil.copytree(MODEL, folder), files)
    return read_checkpoint(locate(str(folder)))


def with_prompt_files(quantized, reference, out):
    config_files.copy_prompt_files(patch := CheckpointPatch(quantized), DRIFT, reference)
    patch.write(out, may_move=False)
    return out


def mode(path):
    return path.stat().st_mode & 0o777


@pytest.mark.parametrize("from_a_recording", [False, True])
def test_only_the_tokenizers_own_files_move(engine_here, tmp_path, from_a_recording):
    private = dict.fromkeys(("token.txt", "tokenize_data.py", "reward.model"), "secret")
    theirs = {"chat_template.jinja": TEMPLATE, RAG: "the reference's", **private}
    reference = model(tmp_path / "reference", theirs).folder
    kept = dict.fromkeys(("token_counts.csv", ".eval/scores.yaml", "serve.sh", RAG), "QUANT's")
    quantized = model(tmp_path / "quant", kept | {"chat_template.jinja": "w1"}).folder
    write(tmp_path, {"elsewhere/figure.svg": "QUANT's"})
    (quantized / "assets").symlink_to("../elsewhere")
    for name, bits in (("serve.sh", 0o755), (".eval", 0o700), ("chat_template.jinja", 0o640)):
        (quantized / name).chmod(bits)
    options = short.KEYWORDS | HERE
    if from_a_recording:
        quantcheck.record(reference, reference := tmp_path / "recording", **options)
        assert not names(reference / "reference") & private.keys()

    report = quantcheck.repair(reference, quantized, out=(out := tmp_path / "out"), **options)
    assert report.verdict == "pass", report
    assert names(out) == names(quantized) | {"assets/figure.svg", "quantcheck-repair.json"}
    changed = {
        name
        for name in names(quantized)
        if (out / name).read_bytes() != (quantized / name).read_bytes()
    }
    assert (changed, (out / RAG).read_text()) == ({"chat_template.jinja", RAG}, "the reference's")
    for name in (*names(quantized), ".eval"):
        assert mode(out / name) == mode(quantized / name), name


def test_a_file_is_deleted_only_if_the_reference_is_known_to_lack_it(tmp_path):
    newer = {RAG, "tekken.json"}
    quantized = model(tmp_path / "quant", dict.fromkeys((*newer, "chat_template.jinja"), "{}"))
    old = read_weightless(RECORDING / "reference", "model", None)
    assert names(with_prompt_files(quantized, old, tmp_path / "a")) == names(MODEL) | newer
    write_weightless(read_checkpoint(locate(str(MODEL))), tmp_path / "weightless")
    new = read_weightless(tmp_path / "weightless", "model", None)
    assert names(with_prompt_files(quantized, new, tmp_path / "b")) == names(MODEL)


def test_a_reference_with_no_tokenizer_or_processor_costs_quant_neither(tmp_path):
    quantized = model(tmp_path / "quant", {"preprocessor_config.json": "{}"})
    reference = model(tmp_path / "reference", {})
    for path in reference.folder.glob("tokenizer*"):
        path.unlink()
    assert names(with_prompt_files(quantized, reference, tmp_path / "out")) == names(
        quantized.folder
    )


def test_odd_entries_survive_two_rounds_and_nothing_is_written_through_a_link(tmp_path):
    write(tmp_path, {"templates/rag.jinja": "QUANT's"})
    files = {".git/HEAD": "ref", ".git/lfs/objects/ab": "weights", "sealed/notes.md": "mine"}
    quantized = model(tmp_path / "quant", files)
    links = {"latest": ".", "gone": "nowhere", "up": str(tmp_path.resolve())}
    for name, target in (links | {"additional_chat_templates": "../templates"}).items():
        (quantized.folder / name).symlink_to(target)
    (quantized.folder / "empty").mkdir()
    os.mkfifo(quantized.folder / "pipe")
    (quantized.folder / "sealed").chmod(0o555)
    reference = model(tmp_path / "reference", {RAG: "the reference's"})

    first = with_prompt_files(quantized, reference, tmp_path / "first")
    CheckpointPatch(read_checkpoint(locate(str(first)))).write(
        out := tmp_path / "out", may_move=True
    )
    assert names(out) == names(MODEL) | {".git/HEAD", "sealed/notes.md", RAG}
    assert {path.name: os.readlink(path) for path in out.iterdir() if path.is_symlink()} == links
    assert ((out / "empty").is_dir(), mode(out / "sealed")) == (True, 0o755)
    assert (tmp_path / "templates/rag.jinja").read_text() == "QUANT's"
