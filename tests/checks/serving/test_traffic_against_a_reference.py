"""The traffic prompts in `compare REF URL`, on a tiny model that thinks and calls a tool."""

import pytest
import transformers

import quantcheck
from quantcheck._checks.serving import SERVING_CHECKS
from tests.checks.agent_server import outcome
from tests.checks.serving.model_server import ModelServer
from zoo import reciter, servers

pytestmark = pytest.mark.engine
HERE = {"engine": "transformers", "progress": False, "max_new_tokens": 12}


@pytest.fixture
def compare(engine_here, server, tmp_path, monkeypatch):
    """`compare` against a server that renders tools with the template that `change` gives."""
    monkeypatch.setattr("quantcheck._checks.serving.workflow.check_conditions", lambda *_: None)
    folder = reciter.build(tmp_path, {reciter.START: reciter.THOUGHTS[-6], "</think>": "</s>"})
    model = transformers.AutoModelForCausalLM.from_pretrained(folder).float()

    def run(change):
        tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
        tokenizer.chat_template = change(tokenizer.chat_template)
        url = server(ModelServer(model, tokenizer))
        return quantcheck.compare(folder, url, preset="quick", allow=SERVING_CHECKS, **HERE)

    return run


def test_a_server_is_scored_on_traffic_apart_from_its_mean(compare):
    report = compare(str)
    assert outcome(report) == ("pass", [])
    rows = report.to_dict()
    assert {"agent", "script-han"} < {row["name"] for row in rows["logits"]["by_kind"]}
    assert report.logits.tokens == sum(
        one["tokens"] for one in rows["prompts"] if not one["traffic"]
    )


@pytest.mark.parametrize(
    ("written", "expected"),
    [
        ("", ("fail", ["prompt-drift"])),
        ("{{ tool }}", ("warn", ["prompt-drift"])),
        ("{{ tool.function.name }}, ", ("pass", [])),
    ],
    ids=["ignored", "much longer", "a little longer"],
)
def test_tools_are_held_loosely_to_the_references_rendering(compare, written, expected):
    report = compare(lambda template: template.replace("{{ tool.function.name }} ", written))
    assert outcome(report) == expected


@pytest.mark.integration
def test_vllm_serve_with_its_parsers_is_streamed_and_soaked(tmp_path):
    flags = ("--enable-auto-tool-choice", "--tool-call-parser", "hermes")
    flags += ("--reasoning-parser", "deepseek_r1", "--max-model-len", reciter.CONTEXT)
    with servers.vllm(reciter.build(tmp_path), *flags) as url:
        report = quantcheck.smoke(url, preset="quick", max_new_tokens=60, soak=40, progress=False)
    rows = report.to_dict()
    # It calls get_weather whatever it is offered, which is all that is wrong.
    assert outcome(report) == ("warn", ["broken-tool-calls"]), report
    assert "not offered" in report.findings[0].message
    assert sum(one["quantized"]["parsed_calls"] == 1 for one in rows["generations"]) >= 3
    assert (rows["streaming"]["prompts"] >= 4, rows["soak"]["sent"]) == (True, 40)
    assert rows["soak"]["cancelled"] > 0
