"""The revision that was asked for is the one that is read, also with no Hub to reach."""

import shutil

import pytest

import quantcheck
from quantcheck import QuantcheckError
from quantcheck._checkpoint.locate import locate
from tests.hub_cache import add_revision

pytestmark = pytest.mark.integration
REPO = "org/model"


@pytest.fixture
def hub(tmp_path, monkeypatch, tiny_model):
    # Building it reads the real cache.
    tiny_model()
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path / "hub"))
    return tmp_path / "hub"


@pytest.fixture
def commits(hub, tiny_model, changed):
    """`main` is healthy, `v2` lacks a tensor, and `bare` has no tokenizer."""
    folders = {
        "main": tiny_model(),
        "v2": changed(tiny_model(), lambda copy: copy.tensors.pop("model.norm.weight")),
        "bare": changed(tiny_model(), lambda copy: copy.left_out.append("tokenizer*")),
    }
    return {name: add_revision(hub, REPO, name, folder) for name, folder in folders.items()}


def linted(source, pasted="", **keywords):
    return quantcheck.lint(source, engine_args=pasted, progress=False, **keywords)


def failures(report):
    return [finding.code for finding in report.findings if finding.severity == "fail"]


def test_the_revision_in_a_pasted_command_is_the_one_that_is_checked(commits):
    assert linted(REPO).verdict == "pass"
    report = linted(REPO, f"vllm serve {REPO} --revision v2", reference=REPO)
    assert failures(report) == ["missing-tensor"]
    assert report.run.quantized.revision == commits["v2"]
    assert report.run.reference.revision == commits["main"]


def test_the_tokenizers_revision_is_the_one_that_is_checked(commits, tiny_model):
    assert failures(linted(REPO, "--revision bare")) == ["damaged-file"]
    assert linted(REPO, "--revision bare --tokenizer-revision main").verdict == "pass"
    report = linted(tiny_model(), f"--tokenizer {REPO} --tokenizer-revision bare")
    assert (report.verdict, report.findings[0].evidence["blame"]) == ("fail", "flags")


@pytest.mark.parametrize(
    "pasted", ["--download-dir {0}/hub", "HF_HOME={0} vllm serve x", "HF_HUB_CACHE={0}/hub"]
)
def test_a_model_is_looked_for_where_the_command_keeps_it(hub, tiny_model, tmp_path, pasted):
    commit = add_revision(tmp_path / "other/hub", REPO, "main", tiny_model())
    assert linted(REPO, pasted.format(tmp_path / "other")).run.quantized.revision == commit


def test_a_revision_that_cannot_be_honoured_is_refused_by_name(commits, hub, tiny_model, tmp_path):
    for revision, code in (("old", "a = 1"), ("same", "a = 1"), ("new", "a = 2")):
        folder = shutil.copytree(tiny_model(), tmp_path / revision)
        (folder / "modeling.py").write_text(code)
        add_revision(hub, REPO, revision, folder)
    trusting = "--trust-remote-code --revision old --code-revision"
    assert linted(REPO, f"{trusting} same").verdict == "pass"
    for source, pasted, said in (
        (REPO, f"{trusting} new", "--code-revision new has other code"),
        (f"{REPO}@main", "--revision v2", "name two revisions"),
        (REPO, "--revision v9", f"{REPO}@v9"),
        (tiny_model(), "--revision v2", "--revision chooses a revision on the Hub"),
        (tiny_model(), "--tokenizer-revision v2", "--tokenizer-revision chooses a revision"),
    ):
        with pytest.raises(QuantcheckError, match=said):
            linted(source, pasted)


def test_a_cached_model_is_found_offline_without_the_files_that_vllm_never_loads(hub, tiny_model):
    commit = add_revision(hub, REPO, "main", tiny_model(), ["README.md", "eval_results.json"])
    assert locate(REPO).revision == commit


def test_a_download_that_stopped_halfway_is_not_a_damaged_checkpoint(hub, tiny_model):
    add_revision(hub, REPO, "main", tiny_model(), ["README.md", "model.safetensors"])
    with pytest.raises(QuantcheckError, match=r"only a part of org/model.*model\.safetensors"):
        linted(REPO)


@pytest.mark.parametrize("name", ["smoke", "compare", "explore"])
def test_each_command_asks_for_the_revision(commits, tiny_model, name):
    models = [REPO] if name == "smoke" else [tiny_model(), REPO]
    with pytest.raises(QuantcheckError, match=f"{REPO}@v9"):
        getattr(quantcheck, name)(*models, engine_args="--revision v9", engine="transformers")
