"""`loss-sources`, and the `repair` command that a finding prints."""

import shlex
from dataclasses import replace

import pytest
import torch

import quantcheck
from quantcheck._checkpoint.ignore_lists import Recipe
from quantcheck._judge.judge import judge
from quantcheck._options.gate import gate_of
from quantcheck._report.report import Report
from zoo import ignore_lists, short, tiny
from zoo.frozen import thawed

INT8, INT4 = "W8A8", "int4, round to nearest"


def loss_sources(report):
    return next((finding for finding in report.findings if finding.code == "loss-sources"), None)


def judged(evidence, **gate):
    return Report(judge(evidence, gate_of(gate)))


def test_loss_sources_is_given_only_where_the_loss_calls_for_advice():
    low = judged(thawed(INT8))
    assert (low.verdict, loss_sources(low), "costliest" in str(low)) == ("pass", None, False)
    over = low.judged(max_kl=1e-4)
    assert loss_sources(over) == loss_sources(judged(thawed(INT8), max_kl=1e-4)) is not None
    assert loss_sources(over.judged(max_kl=1)) is None
    assert loss_sources(judged(thawed(INT4), max_kl=1))


@pytest.mark.parametrize(
    ("quantizer", "expected"),
    [
        ("llm-compressor", 'ignore=["lm_head", "re:model'),
        ("AutoRound", 'layer_config={"lm_head": {"bits": 16'),
        ("GPTQModel", 'dynamic={"-:lm_head$": {}'),
        ("ModelOpt", '{"quantizer_name": "lm_head.*", "enable": False}'),
        ("Quark", 'exclude=["lm_head", "model.layers.'),
        (None, 'left out too: ["model.layers.'),
    ],
)
def test_loss_sources_is_in_the_syntax_of_the_checkpoints_quantizer(quantizer, expected):
    evidence = thawed(INT4)
    files = evidence.linted.inventory
    files = replace(files, recipe=Recipe(quantizer, tuple(files.schemes), ("lm_head",)))
    found = loss_sources(
        judged(replace(evidence, linted=replace(evidence.linted, inventory=files)))
    )
    assert (expected in found.fix, found.evidence["quantizer"]) == (True, quantizer)


@pytest.mark.parametrize(
    ("recipe", "signed", "quantizer"),
    [
        ("w4a16", {}, "llm-compressor"),
        ("awq-export", {}, "AutoRound"),
        ("gptq-export", {}, "AutoRound"),
        ("gptq-export", {"meta": {"quantizer": ["gptqmodel:7.6.0"]}}, "GPTQModel"),
        ("awq-export", {"version": "gemm"}, None),
    ],
)
def test_the_quantizer_is_told_by_its_signature_and_not_its_format(
    tiny_quantized, changed, recipe, signed, quantizer
):
    def sign(copy):
        if signed:
            for key in ("provider", "autoround_version"):
                copy.quantization.pop(key, None)
            copy.quantization.update(signed)

    assert ignore_lists.recipe_of(changed(tiny_quantized[recipe], sign)).quantizer == quantizer


@pytest.fixture
def models(tmp_path, changed):
    def with_an_observer(copy):
        copy.in_int8(".*_proj")
        copy.tensors["model.layers.0.mlp.up_proj.observer_max"] = torch.ones(1)

    reference = tiny.build("llama", tmp_path / "model", tiny.byte_tokenizer(), vocab_size=512)
    return reference, changed(reference, with_an_observer)


def printed_command(report):
    (command,) = {finding.repair for finding in report.findings} - {None}
    return shlex.split(command)


def test_the_printed_command_keeps_every_option_of_the_run(models):
    reference, broken = map(str, models)
    options = {"tensor_parallel_size": 2, "strict": True, "trust_remote_code": True}
    options |= {
        "allow": "tower-quantized",
        "vllm_version": "0.30",
        "engine_args": "--enforce-eager",
    }
    report = quantcheck.lint(broken, reference=reference, headers_only=True, **options)
    assert printed_command(report) == [
        *("quantcheck", "repair", reference, broken, "--out", "repaired", "--vllm-version", "0.30"),
        *("--tensor-parallel-size", "2", "--trust-remote-code", "--strict"),
        *("--allow", "tower-quantized", "--", "--enforce-eager"),
    ]


def test_the_printed_command_keeps_the_workload_and_the_budgets(engine_here, models):
    options = short.KEYWORDS | {"engine": "transformers", "min_top1": 0.5, "no_cache": True}
    command = " ".join(printed_command(quantcheck.compare(*models, **options)))
    assert command.startswith(f"quantcheck repair {models[0]} {models[1]} --out repaired --")
    for option in ("--preset quick", "--max-new-tokens 8", "--min-top1 0.5", "--no-cache"):
        assert option in command


@pytest.mark.parametrize(("gate", "budget"), [({}, "0.15"), ({"max_kl": 0.01234}, "0.01234")])
def test_the_printed_command_names_the_budget_once(gate, budget):
    argv = printed_command(judged(thawed(INT4), **gate))
    assert (argv.count("--max-kl"), argv[argv.index("--max-kl") + 1]) == (1, budget)


def test_a_finding_that_a_flag_causes_prints_no_command(models):
    fewer = ["--hf-overrides", '{"num_hidden_layers": 3}']
    findings = quantcheck.lint(models[0], reference=models[0], engine_args=fewer).findings
    assert {finding.repair for finding in findings if finding.severity == "fail"} == {None}
