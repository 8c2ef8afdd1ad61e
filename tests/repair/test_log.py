"""What a repaired copy says of itself."""

import json
import shutil
from pathlib import Path

import pytest
import torch

import quantcheck
from zoo import short, tiny

VERSION_1 = Path(__file__).with_name("repair-version-1.json")
DOWN, RECIPE = "model.layers.1.mlp.down_proj", "default_stage: {}\n"


@pytest.fixture
def repair(engine_here, changed, tmp_path):
    reference = tiny.build("llama", tmp_path / "model", tiny.byte_tokenizer(), vocab_size=512)

    def run(parameter, tensor):
        def change(copy):
            copy.in_int8(".*_proj")
            copy.tensors[f"{DOWN}.{parameter}"] = tensor
            copy.texts["recipe.yaml"] = RECIPE

        broken, out = changed(reference, change), tmp_path / "out"
        shutil.copy(VERSION_1, broken / "quantcheck-repair.json")
        options = short.KEYWORDS | {"engine": "transformers", "max_kl": 1e6}
        report = quantcheck.repair(reference, broken, out=out, **options)
        recipes = {path.name: path.read_text() for path in out.glob("recipe*")}
        return report, json.loads((out / "quantcheck-repair.json").read_text()), recipes

    return run


def test_the_log_has_the_verdict_and_keeps_version_1(repair):
    report, log, recipes = repair("observer_max", torch.ones(1))
    frozen = json.loads(VERSION_1.read_text())
    assert (log["verdict"], log["checked_by"], log["gate"]) == ("pass", "compare", {"max_kl": 1e6})
    assert (log["format_version"], log["earlier"]) == (1, frozen)
    assert log["changes"] == report.to_dict()["repair"]["changes"]
    assert [change.keys() for change in log["changes"]] == [frozen["changes"][0].keys()]
    assert recipes == {"recipe.yaml": RECIPE}


def test_the_log_of_a_copy_that_fails_says_so(repair):
    _, log, _ = repair("pre_quant_scale", torch.rand(256))
    assert (log["verdict"], log["unmended"][0]["finding"]) == ("fail", "unexpected-tensor")
    assert log["findings"] == [{"code": "unexpected-tensor", "severity": "fail", "allowed": False}]


def test_the_recipe_is_renamed_when_weights_change(repair):
    _, log, recipes = repair("weight_scale", torch.full((128, 1), torch.nan).bfloat16())
    assert (log["verdict"], recipes) == ("pass", {"recipe.before-repair.yaml": RECIPE})
    assert "recipe.yaml" in log["changes"][-1]["change"]
