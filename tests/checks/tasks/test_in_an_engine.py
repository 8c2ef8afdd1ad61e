"""`--tasks` through the commands, held to lm-eval's own scores."""

import json

import lm_eval
import pytest
from lm_eval.tasks import TaskManager

import quantcheck
from zoo import short, tasks, tiny
from zoo.command import codes, finding, statuses
from zoo.editing import Copy

pytestmark = pytest.mark.integration
ITEMS = 40


@pytest.fixture(scope="module")
def models(common):
    return tiny.llama_and_w4a16(common / "llama-and-w4a16")


@pytest.fixture(scope="module")
def files(models, tmp_path_factory):
    folder = tmp_path_factory.mktemp("tasks")
    texts = [{"text": f"The {number}th line of a text."} for number in range(3)]
    rolling = {"output_type": "loglikelihood_rolling", "doc_to_text": "", "doc_to_target": "text"}
    return *tasks.for_model(models[0], folder, ITEMS), tasks.write(folder, "text", texts, **rolling)


def lm_evals_own(model, files):
    found = lm_eval.simple_evaluate(
        "hf",
        {"pretrained": str(model), "dtype": "float32"},
        tasks=list(map(str, files)),
        device="cpu",
        bootstrap_iters=0,
        task_manager=TaskManager(include_defaults=False),
    )
    return {
        (name, key.removesuffix(",none")): value
        for name, metrics in found["results"].items()
        for key, value in metrics.items()
        if key.endswith(",none") and "stderr" not in key
    }


def test_scores_equal_lm_evals_own_and_a_broken_model_regresses(
    compare_here, models, files, tmp_path, monkeypatch
):
    monkeypatch.setattr("datasets.config.HF_UPDATE_DOWNLOAD_COUNTS", False)
    broken = Copy(models[0])
    broken.multiply("model.layers.1.mlp.down_proj", 20)
    broken = broken.save(tmp_path / "broken")
    report = compare_here(
        models[0], broken, tasks=files, dtype="float32", ref_args="--dtype float32"
    )
    for side, model in (("reference", models[0]), ("quantized", broken)):
        ours = {(row["name"], row["metric"]): row[side] for row in report["tasks"]}
        assert ours == pytest.approx(lm_evals_own(model, files), rel=1e-4)
    row = next(row for row in report["tasks"] if row["name"] == "go_on")
    assert row["items"] == ITEMS
    assert row["lost"] - row["gained"] == round(ITEMS * (row["reference"] - row["quantized"])) > 10
    assert row["recovery_interval"][0] <= row["recovery"] < row["recovery_interval"][1] < 0.9
    regression = finding(report, "task-regression")
    assert regression["severity"] == "fail"
    assert "go_on" in regression["evidence"]["tasks"]
    assert "recovery" in report["stdout"]


def test_a_recording_keeps_the_references_replies_for_the_tasks_that_it_was_made_with(
    engine_here, models, files, tmp_path
):
    here, out = {"engine": "transformers", "progress": False}, tmp_path / "recording"
    made = quantcheck.record(
        models[0], out, tasks=files[:2], tasks_limit=20, **short.KEYWORDS | here
    )
    assert statuses(made.to_dict())["tasks"] == "ran"
    report = quantcheck.compare(
        out, models[0], tasks=f"{files[0]}, {files[1]}", tasks_limit=16, min_recovery=0.99, **here
    )
    rows = {(row.items, row.recovery, row.lost, row.gained) for row in report.tasks}
    assert rows == {(16, 1, 0, 0)}
    assert (report.verdict, "recovery-uncertain" in codes(report.to_dict())) == ("pass", True)
    assert f"{files[0]},{files[1]}" in report.run.command
    report.save_model_card(tmp_path / "card.md")
    card = (tmp_path / "card.md").read_text()
    assert "Recovery on `go_on`" in card
    assert str(files[0].parent) not in card
    for asked, why in (
        ({"tasks": files[2]}, "without the task text"),
        ({"tasks": files[0]}, "with fewer or other items of the task choose"),
    ):
        with pytest.raises(quantcheck.QuantcheckError, match=why):
            quantcheck.compare(out, models[0], **asked | here)
    assert "tasks" not in statuses(quantcheck.compare(out, models[0], **here).to_dict())


def test_a_task_that_the_reference_does_at_chance_cannot_pass(
    compare_here, models, files, tmp_path
):
    rows = [json.loads(line) for line in files[0].with_suffix(".jsonl").read_text().splitlines()]
    rows = [row | {"label": number % 4} for number, row in enumerate(rows[:16])]
    report = compare_here(
        models[0], models[0], tasks=tasks.choice_task(tmp_path, "guess", rows), min_recovery=0.5
    )
    assert (report["verdict"], statuses(report)["tasks"]) == ("inconclusive", "skipped")
    assert "no better than chance on guess" in " ".join(report["stdout"].split())
