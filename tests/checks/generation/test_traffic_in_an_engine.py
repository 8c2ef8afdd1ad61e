"""Traffic prompts, reasoning and vLLM's parsers, on a tiny model that thinks and calls a tool."""

import json

import pytest

import quantcheck
from zoo import reciter, tiny
from zoo.command import codes, finding

HERE = {"engine": "transformers", "progress": False, "max_new_tokens": 12}
PARSERS = "--enable-auto-tool-choice --tool-call-parser hermes --reasoning-parser deepseek_r1"


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return reciter.build(tmp_path_factory.mktemp("reciter"))


def behaviours(report):
    return {
        row["name"]: (row["reference_sound"], row["quantized_sound"])
        for row in report["behaviours"]
    }


def test_in_vllm_reasoning_runs_to_its_end_and_the_parsers_read_it(quickly, model):
    # Small chunks also split the prompts that are sampled with a seed. `decode` needs larger ones.
    flags = (*PARSERS.split(), "--max-num-batched-tokens", 128)
    report = quickly(
        "compare", model, model, "--max-new-tokens", 12, "--allow=decode", "--", *flags
    )
    assert report["verdict"] == "pass", report["stdout"]
    assert "Dropped" not in report["stdout"]
    rows = behaviours(report)
    assert rows["closed thinking blocks"] == (13, 13)
    assert rows["tool calls made as asked"] == (2, 2)
    ended = [one for one in report["generations"] if one["quantized"]["stopped"]]
    assert all(report["prompts"][one["prompt"]]["traffic"] and one["sampled"] for one in ended)
    assert sum(one["quantized"]["parsed_calls"] == 1 for one in ended) >= 7


def test_traffic_stays_out_of_mean_kl_and_a_late_loop_fails(engine_here, model, tmp_path):
    looping = reciter.build(tmp_path, {reciter.THOUGHTS[-1]: reciter.THOUGHTS[-9]})
    report = quantcheck.compare(model, looping, **HERE).to_dict() | {"stdout": ""}
    assert finding(report, "repetition")["severity"] == "fail"
    assert "13 of 13 answers loop" in finding(report, "repetition")["message"]
    pooled = [prompt for prompt in report["prompts"] if not prompt["traffic"]]
    assert len(pooled) == 37 < len(report["prompts"])
    assert report["logits"]["tokens"] == sum(prompt["tokens"] for prompt in pooled)
    kinds = {row["name"] for row in report["logits"]["by_kind"]}
    assert kinds == {prompt["kind"] for prompt in report["prompts"]} >= {"agent", "script-thai"}


def test_a_traffic_prompt_can_be_explored_by_its_index(engine_here, model):
    with quantcheck.explore(model, model, **HERE) as explorer:
        view = explorer.prompt(14)
    assert (view.kl, "weather in Lima" in str(view)) == (pytest.approx(0, abs=1e-3), True)


@pytest.mark.parametrize(
    ("flags", "code"),
    [
        ("--tool-call-parser pythonic", "broken-tool-calls"),
        ("--reasoning-parser deepseek_r1", "unclosed-thinking"),
    ],
)
def test_a_parser_for_another_layout_is_blamed(engine_here, tmp_path, flags, code):
    pytest.importorskip("vllm", reason="this machine has no build of vLLM")
    model = reciter.build(tmp_path, {reciter.START: "<tool_call>"})
    report = quantcheck.compare(model, model, preset="quick", engine_args=flags, **HERE)
    (found,) = [one for one in report.findings if one.severity == "fail"]
    assert (found.code, found.evidence["flag"]) == (code, flags.split()[0])


def test_a_parser_that_vllm_lacks_is_refused_and_a_plugin_needs_trust(engine_here, model, tmp_path):
    pytest.importorskip("vllm", reason="this machine has no build of vLLM")
    short = {"prompts": ["Why?"], "preset": "quick", **HERE}
    with pytest.raises(quantcheck.QuantcheckError, match="Did you mean hermes"):
        quantcheck.smoke(model, engine_args="--tool-call-parser hermez", **short)
    (plugin := tmp_path / "own.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    flags = f"--tool-call-parser own --tool-parser-plugin {plugin}"
    assert "--tool-call-parser was not run" in str(
        quantcheck.smoke(model, engine_args=flags, **short)
    )
    assert not (tmp_path / "ran").exists()


def test_a_model_that_stops_calling_tools_fails(engine_here, tmp_path):
    calling = reciter.build(tmp_path / "calling", {reciter.START: "<tool_call>"})
    silent = reciter.build(
        tmp_path / "silent", {reciter.START: "<tool_call>", reciter.CALL: "</s>"}
    )
    report = quantcheck.compare(calling, silent, **HERE).to_dict() | {"stdout": ""}
    assert finding(report, "broken-tool-calls")["severity"] == "fail"
    assert behaviours(report)["tool calls made as asked"] == (2, 0)


def test_a_sliding_window_that_the_reference_lacks_fails_at_its_position(engine_here, tmp_path):
    sizes = {"vocab_size": 264, "num_hidden_layers": 2, "max_position_embeddings": 2048}
    sizes["initializer_range"] = 0.25
    models = [
        tiny.build(
            "mistral", tmp_path / str(size), tiny.byte_tokenizer(), **sizes, sliding_window=size
        )
        for size in (None, 512)
    ]
    report = quantcheck.compare(*models, allow="config-drift", max_kl=9, **HERE).to_dict()
    assert (report["verdict"], "long-context-diverges" in codes(report)) == ("fail", True)
    assert 512 <= report["context"]["diverges_from"] <= 640, json.dumps(report["context"])
    assert (report["context"]["checked"], report["context"]["limit"]) == (2047, 2048)
    # A random model recalls nothing, with a reference or alone.
    alone = quantcheck.smoke(models[1], **HERE).to_dict()
    for context, reference in ((report["context"], False), (alone["context"], None)):
        recalls = [(one["reference"], one["quantized"]) for one in context["recalls"]]
        assert recalls == [(reference, False)] * 11
