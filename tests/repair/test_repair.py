"""`repair` on tiny models, with the transformers engine in this process."""

import json
import random
import signal
import subprocess
import sys
import time

import pytest
import torch
from safetensors.torch import load_file

import quantcheck
from quantcheck._checkpoint.hashes import sha256
from zoo import faults, short
from zoo.editing import Copy

OPTIONS = short.KEYWORDS | {"engine": "transformers"}


def hashes(folder):
    return {path.name: sha256(path) for path in folder.iterdir() if path.is_file()}


def planted(*to_plant):
    return lambda copy: [fault(copy, random.Random(seed)) for seed, fault in enumerate(to_plant)]


@pytest.fixture
def repair(engine_here, tiny_model, tmp_path):
    def run(folder, reference=True, **keyargv):
        before, models = hashes(folder), [folder]
        if reference:
            models, keyargv = [tiny_model(), folder], keyargv | {"max_kl": 1e6}
        report = quantcheck.repair(*models, out=tmp_path / "out", **OPTIONS, **keyargv)
        assert hashes(folder) == before
        assert not list(tmp_path.glob(".*"))
        return report

    return run


def other_rope_theta(copy, _):
    copy.config["rope_parameters"]["rope_theta"] *= 7


def defects(report):
    return [finding.code for finding in report.findings if "blame" in finding.evidence]


@pytest.mark.parametrize(
    ("recipe", "to_plant", "expected"),
    [
        ("w4a16", [faults.scaled(2), other_rope_theta], ["Divided", "rope_parameters"]),
        ("w4a16-asymmetric", [faults.other_packing_order], ["Requantized"]),
        ("smoothed", [faults.bad_rows, faults.stray_tensor], ["Requantized", "Deleted"]),
        ("rotated", [faults.another_layers_tensors], ["Requantized"]),
        ("w4a16", [faults.one_shard_left_in_16_bits], ["16 bits", '"ignore"']),
        ("w8a16", [faults.quantized_module_on_ignore_list], ['"ignore"']),
        ("w8a16", [faults.final_norm_times_8, faults.changed_template], ["Copied", "template"]),
    ],
)
def test_faults_are_repaired_and_listed(
    repair, tiny_quantized, changed, tmp_path, recipe, to_plant, expected
):
    report = repair(changed(tiny_quantized[recipe], planted(*to_plant)))
    assert (report.exit_code, defects(report)) == (0, []), report
    assert report.run.quantized.source == report.repair.out == str(tmp_path / "out")
    assert ".qc-" not in json.dumps(report.to_dict())
    log = json.loads((tmp_path / "out/quantcheck-repair.json").read_text())
    assert log["changes"] == report.to_dict()["repair"]["changes"]
    assert all(any(text in change["change"] for change in log["changes"]) for text in expected), log


def test_a_fault_in_most_of_a_kind_is_repaired_in_all_of_it(repair, tiny_quantized, changed):
    kinds = [f"model.layers.{layer}.self_attn.{role}_proj" for role in "qk" for layer in range(4)]
    report = repair(
        changed(
            tiny_quantized["w8a16"], lambda copy: [copy.multiply(name, 0) for name in kinds[:-1]]
        )
    )
    assert (report.exit_code, defects(report)) == (0, []), report
    assert {name for change in report.repair.changes for name in change.modules} == set(kinds)


def test_only_the_shards_that_change_are_written_again(repair, tiny_quantized, changed, tmp_path):
    def change(copy):
        copy.second_shard = {"model.norm.weight": copy.tensors.pop("model.norm.weight") * 8}

    broken = changed(tiny_quantized["w8a16"], change)
    # transformers would load a file of this name alone.
    (broken / "model.safetensors").rename(broken / "first.safetensors")
    index = broken / "model.safetensors.index.json"
    index.write_text(index.read_text().replace("model.safetensors", "first.safetensors"))
    repair(broken).assert_ok()
    before, after = hashes(broken), hashes(tmp_path / "out")
    assert {name for name in before if before[name] != after.get(name)} == {
        "recipe.yaml",
        "second.safetensors",
        "model.safetensors.index.json",
    }
    modes = {
        (folder / "second.safetensors").stat().st_mode for folder in (broken, tmp_path / "out")
    }
    assert len(modes) == 1


def test_with_no_reference_it_repairs_what_it_can_and_says_the_rest(
    repair, tiny_quantized, changed, tmp_path
):
    def second_copy(copy, _):
        copy.second_shard["model.norm.weight"] = copy.tensors["model.norm.weight"]

    to_plant = (second_copy, faults.saved_truncation, faults.tiny_cache_scales)
    broken = changed(tiny_quantized["w8a16"], planted(*to_plant, faults.one_nan_scale))
    report = repair(broken, reference=False)
    repaired = {change.finding for change in report.repair.changes}
    assert repaired == {"index-mismatch", "tokenizer-truncates", "cache-scales"}
    reasons = {entry.finding: entry.reason for entry in report.repair.unmended}
    assert (report.exit_code, reasons["bad-scale"]) == (1, "it needs the reference's weights")
    assert "Not repaired" in str(report)
    names = [name for path in (tmp_path / "out").glob("*.safetensors") for name in load_file(path)]
    assert len(names) == len(set(names))
    assert not any(name.endswith("k_scale") for name in names)


def test_weights_that_cant_be_read_leave_no_folder(repair, tiny_quantized, changed, tmp_path):
    report = repair(changed(tiny_quantized["w8a16"], lambda copy: setattr(copy, "bytes_to_cut", 9)))
    assert (report.exit_code, report.repair.out) == (1, None)
    assert not (tmp_path / "out").exists()


def test_a_finding_that_can_be_repaired_prints_the_command(tiny_quantized, changed):
    broken = changed(tiny_quantized["w8a16"], planted(faults.stray_tensor, faults.one_nan_scale))
    commands = {
        finding.code: finding.repair for finding in quantcheck.lint(broken, progress=False).findings
    }
    assert commands["unexpected-tensor"] == f"quantcheck repair {broken} --out repaired"
    assert commands["bad-scale"] == f"quantcheck repair REF {broken} --out repaired"


@pytest.mark.parametrize(
    ("out", "more", "expected"),
    [
        ("{quant}", [], "never changed"),
        ("{quant}/inner", [], "never changed"),
        ("{tmp}", [], "there already"),
        ("{tmp}/new", ["--max-kl", "0.1"], "needs the reference"),
        ("{tmp}/new", ["--json", "{tmp}/new/report.json"], "can't be written into"),
        (" ", [], "needs the name"),
    ],
)
def test_a_bad_place_to_write_is_refused(command, tiny_model, tmp_path, out, more, expected):
    (tmp_path / "theirs").touch()
    argv = (arg.format(quant=tiny_model(), tmp=tmp_path) for arg in ("--out", out, *more))
    code, printed = command("repair", tiny_model(), *argv)
    assert (code, expected in printed) == (2, True), printed
    assert [path.name for path in tmp_path.iterdir()] == ["theirs"]


def test_a_killed_repair_leaves_no_folder_and_the_next_tidies_up(
    repair, tiny_model, tmp_path, tmp_path_factory
):
    copy = Copy(tiny_model())
    copy.tensors["model.layers.0.mlp.up_proj.observer_max"] = torch.ones(1)
    broken = copy.save(tmp_path_factory.mktemp("killed") / "broken")
    argv = [sys.executable, "-m", "quantcheck", "repair", broken, "--out", tmp_path / "out"]
    with subprocess.Popen(argv, stderr=subprocess.DEVNULL) as run:
        while not list(tmp_path.glob(".*/copy-*/model.safetensors")):
            assert run.poll() is None
            time.sleep(0.02)
        run.send_signal(signal.SIGKILL)
    assert not (tmp_path / "out").exists()
    assert repair(broken).exit_code == 0
