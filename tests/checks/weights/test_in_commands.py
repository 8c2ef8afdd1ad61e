"""The `weights` check in lint, compare and repair."""

import json
import random

import pytest
import torch
from transformers import AutoTokenizer

import quantcheck
from tests.hub_cache import add_revision
from zoo import short, weight_faults
from zoo.command import defects, places
from zoo.weights.judging import SOURCES, check

UP = "model.layers.1.mlp.up_proj"


def status_of(report):
    return next((check.status for check in report.checks if check.name == "weights"), None)


def linted(quantized, reference=None, **keywords):
    return quantcheck.lint(quantized, reference=reference, progress=False, **keywords)


@pytest.fixture
def int8(tiny_model, changed):
    return changed(tiny_model(), lambda copy: copy.in_int8(r".*_proj"))


@pytest.mark.parametrize("source", SOURCES)
def test_the_real_quantizers_exports_have_no_fault(tiny_model, tiny_quantized, source):
    for recipe, folder in tiny_quantized.items():
        result = check(tiny_model(), folder, source)
        assert result.problems == [], recipe
        assert not result.not_judged or (recipe, source) == ("rotated", "recording")


def test_the_real_quantizers_experts_have_no_fault(tiny_experts):
    reference, made = tiny_experts
    for recipe, folder in made.items():
        result = check(reference, folder)
        assert (result.problems, result.not_judged) == ([], set()), recipe


def test_lint_names_the_tokens_of_reset_rows_and_older_waivers_cover_it(tiny_model, int8, changed):
    token = AutoTokenizer.from_pretrained(int8).convert_tokens_to_ids("ĠJapan")
    broken = changed(int8, lambda copy: copy.tensors["model.embed_tokens.weight"][token].zero_())
    report = linted(broken, tiny_model())
    (found,) = report.findings
    assert (found.code, found.location.module) == ("tensor-drift", "model.embed_tokens")
    assert f"token {token} (' Japan')" in found.message
    assert (report.verdict, status_of(report)) == ("fail", "ran")
    assert report.judged(allow=["layer-diverges:model.embed_tokens"]).verdict == "pass"
    assert report.judged(allow=["layer-diverges:model.norm"]).verdict == "fail"


def test_a_module_that_lint_names_is_not_reported_twice(tiny_model, int8, changed):
    report = linted(changed(int8, lambda copy: copy.scales(UP).zero_()), tiny_model())
    assert [finding.code for finding in report.findings] == ["bad-scale"]


def test_lint_fails_garbled_scales_with_no_reference(tiny_quantized, changed):
    def garble(copy):
        copy.scales(UP)[7] = torch.tensor([1e-5, 2.0, 40.0, 2500.0])

    (found,) = linted(changed(tiny_quantized["w4a16"], garble)).findings
    assert (found.code, found.severity, found.location.module) == ("bad-scale", "fail", UP)


def test_lint_is_inconclusive_on_weights_in_a_basis_that_nothing_declares(tiny_model, changed):
    def reorder_neurons(copy):
        for name, weight in copy.tensors.items():
            if ".mlp." in name:
                copy.tensors[name] = weight.flip(int("down_proj" in name))

    report = linted(changed(tiny_model(), reorder_neurons), tiny_model())
    assert (report.verdict, status_of(report)) == ("inconclusive", "skipped")
    assert report.judged(allow=["weights"]).verdict == "pass"


def test_a_renamed_lm_head_is_held_to_the_references(tiny_model, changed):
    def rename(copy):
        copy.tensors["lm_head.weight"] = copy.tensors.pop("embed_out.weight")

    result = check(tiny_model("gpt_neox"), changed(tiny_model("gpt_neox"), rename))
    assert (result.problems, result.not_judged) == ([], set())


def test_the_report_counts_parameters_by_scheme(tiny_model, int8, changed):
    counts = {"quantized": 0, "plain": 0}

    def count(copy):
        for name, tensor in copy.tensors.items():
            counts["quantized" if "_proj" in name else "plain"] += tensor.numel()

    changed(tiny_model(), count)
    report = linted(int8)
    assert {row["scheme"]: row["parameters"] for row in report.to_dict()["quantization"]} == {
        "int8 weights, int8 activations": counts["quantized"],
        "unquantized": counts["plain"],
    }
    assert status_of(report) == "not-applicable"


def test_a_hub_reference_is_downloaded_only_when_asked(tiny_model, int8, tmp_path, monkeypatch):
    """The Hub is a cache that lacks the weights until they are asked for."""
    original, hub = tiny_model(), tmp_path / "hub"
    commit = add_revision(hub, "org/model", "main", original, undownloaded=["model.safetensors"])
    folder = hub / "models--org--model/snapshots" / commit

    def download(*_, weights, **__):
        if weights:
            (folder / "model.safetensors").symlink_to(original / "model.safetensors")
        return folder

    def read(_, name, start, length):
        data = (original / name).read_bytes()
        return data[start : start + length], len(data)

    monkeypatch.setattr("quantcheck._checkpoint.locate.download", download)
    monkeypatch.setattr("quantcheck._checkpoint.hub.Remote.read", read)
    monkeypatch.setattr("quantcheck._checkpoint.hub.Remote.files", lambda _: ["model.safetensors"])
    report = linted(int8, "org/model")
    assert (report.verdict, status_of(report)) == ("pass", "not-applicable")
    assert "--download-reference" in report.findings[0].message
    report = linted(int8, "org/model", download_reference=True)
    assert (report.findings, status_of(report)) == ([], "ran")
    with pytest.raises(quantcheck.QuantcheckError, match="needs --reference"):
        linted(int8, download_reference=True)


def test_a_report_from_before_the_check_keeps_its_verdict_with_a_note(tiny_model, int8, tmp_path):
    saved = linted(int8, tiny_model()).to_dict()
    saved["checks"] = [check for check in saved["checks"] if check["name"] != "weights"]
    (path := tmp_path / "report.json").write_text(json.dumps(saved))
    report = quantcheck.load_report(path).judged(strict=True).judged()
    (note,) = report.findings
    assert (report.exit_code, note.code, status_of(report)) == (0, "not-checked", "not-applicable")


def test_progress_is_shown(command, tiny_model, int8):
    code, printed = command("lint", int8, "--reference", tiny_model())
    assert (code, "comparing the weights" in printed) == (0, True), printed


def test_what_no_probe_sees_is_found_once_and_repaired(
    compare_here, tiny_model, int8, changed, tmp_path
):
    seen, thinned = "model.layers.0.mlp.down_proj", "model.layers.2.mlp.gate_proj"

    def spoil(copy):
        copy.scales(seen)[3:5] *= 4
        copy.multiply(UP, 1.03)
        copy.tensors[f"{thinned}.weight"][9, 40:44] = 0
        weight_faults.embedding_rows_reset(copy, random.Random(0))

    broken = changed(int8, spoil)
    report = compare_here(tiny_model(), broken)
    assert places(report) == ["model.embed_tokens", seen, UP, thinned], report["stdout"]
    probed = defects(report)[1]
    assert (probed["code"], probed["evidence"]["rows"]["count"]) == ("layer-diverges", 2)
    assert "In the files, the weights of rows 3 to 4 are 4" in probed["message"]
    keywords = short.KEYWORDS | {"engine": "transformers", "max_kl": 1e6}
    repaired = quantcheck.repair(tiny_model(), broken, out=tmp_path / "repaired", **keywords)
    changes = repaired.to_dict()["repair"]["changes"]
    assert {module for change in changes for module in change["modules"]} == set(places(report))
    assert "Divided its scale by 1.03." in str(changes)
    assert repaired.verdict == "pass", repaired


def test_another_fine_tune_is_one_finding_though_probes_see_part(
    compare_here, tiny_model, int8, changed
):
    def tune(copy):
        weight_faults.made_from_another_finetune(copy, random.Random(0), tiny_model(), size=0.15)

    (found,) = defects(compare_here(tiny_model(), changed(int8, tune)))
    assert found["code"] == "not-from-reference"
