"""`repair` against what the real llm-compressor and AutoRound do. One process exports it all."""

import pytest
import torch

import quantcheck
from zoo import ignore_lists, short, tiny
from zoo.editing import Copy

SCHEMES = ("W8A8", "W4A16", "W4A16_ASYM", "FP8", "FP8_BLOCK", "NVFP4", "MXFP4A16")
TOOLS = ("llm-compressor", "AutoRound")
DOWN = "model.layers.1.mlp.down_proj"


@pytest.fixture(scope="module")
def exports(tmp_path_factory):
    folder = tmp_path_factory.mktemp("quantizers")
    gemma, mixed = ignore_lists.gemma_3(folder)
    sizes = {"vocab_size": 512, "num_hidden_layers": 2, "head_dim": 64}
    llama = tiny.build("llama", folder / "llama", tiny.byte_tokenizer(), **sizes)
    usual = {"tool": "llm-compressor", "source": llama, "argument": 'ignore=["lm_head"]'}
    jobs = [
        usual | {"scheme": name, "out": folder / f"{name}{end}", "save_compressed": not end}
        for name in SCHEMES
        for end in ("", "-dense")
    ]
    ignore_lists.run(jobs + [ignore_lists.job(tool, gemma, mixed, folder / tool) for tool in TOOLS])
    return folder


@pytest.mark.parametrize("tool", TOOLS)
def test_the_quantizer_keeps_exactly_the_listed_modules(exports, tool):
    wanted = ignore_lists.quantized_in(exports / "mixed")
    assert "layers.11.self_attn.q_proj" in wanted
    assert "layers.1.self_attn.q_proj" not in wanted
    assert ignore_lists.quantized_in(exports / tool) == wanted
    findings = quantcheck.lint(exports / tool, progress=False).findings
    assert not [finding for finding in findings if finding.code == "scheme-mismatch"]


@pytest.mark.parametrize("tool", TOOLS)
def test_an_export_tells_its_quantizer_and_gives_the_same_list_again(exports, tool):
    recipe = ignore_lists.recipe_of(exports / tool)
    assert recipe.quantizer == tool
    assert (
        recipe.ignore_lists()[tool]
        == ignore_lists.recipe_of(exports / "mixed").ignore_lists()[tool]
    )


@pytest.mark.parametrize("scheme", SCHEMES)
def test_an_uncompressed_export_becomes_the_compressed_one(exports, one_round, scheme):
    out, changes, refused = one_round(exports / f"{scheme}-dense")
    ours, theirs = Copy(out), Copy(exports / scheme)
    assert (len(changes), refused) == (1, {})
    assert ours.tensors.keys() == theirs.tensors.keys()
    for name, tensor in theirs.tensors.items():
        assert ours.tensors[name].dtype == tensor.dtype
        assert ours.tensors[name].double().equal(tensor.double()), name
    assert ours.quantization == theirs.quantization
    assert (out / "recipe.yaml").exists()


def test_an_uncompressed_w8a8_export_passes_once_repaired(exports, engine_here, tmp_path):
    options = short.KEYWORDS | {"engine": "transformers"}
    assert quantcheck.lint(exports / "W8A8-dense", progress=False).exit_code == 1
    report = quantcheck.repair(
        exports / "llama", exports / "W8A8-dense", out=tmp_path / "out", **options
    )
    assert (report.verdict, report.repair.unmended) == ("pass", []), report


def cast_codes(copy):
    copy.tensors[f"{DOWN}.weight"] /= copy.tensors[f"{DOWN}.weight_scale"]


def shifted(copy):
    copy.tensors[f"{DOWN}.weight_zero_point"] = torch.ones(128, 1, dtype=torch.int8)


def too_few_scales(copy):
    copy.tensors[f"{DOWN}.weight_scale"] = copy.tensors[f"{DOWN}.weight_scale"][:7]


@pytest.mark.parametrize("change", [cast_codes, shifted, too_few_scales])
def test_weights_that_their_scales_do_not_fit_are_not_compressed(
    exports, one_round, changed, change
):
    out, _, refused = one_round(changed(exports / "W8A8-dense", change))
    assert DOWN in refused["scheme-mismatch"]
    assert Copy(out).quantization["format"] == "dense"
