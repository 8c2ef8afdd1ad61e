"""A layer's experts, written in 16 bits."""

import pytest

import quantcheck
from quantcheck._checkpoint.files import read_checkpoint
from quantcheck._checkpoint.locate import locate
from quantcheck._recording.store import read_manifest
from quantcheck._recording.tensors import TensorFiles
from quantcheck._repair import UnrepairableError
from quantcheck._repair.aligned_reference import AlignedReference
from quantcheck._repair.repairer import Repairer
from zoo import short
from zoo.editing import Copy

EXPERTS = "model.layers.1.mlp.experts"


def read(folder):
    return read_checkpoint(locate(str(folder)))


@pytest.fixture
def repairer(engine_here, tiny_experts, tmp_path):
    model, out = tiny_experts[0], tmp_path / "recording"
    quantcheck.record(model, out, **short.KEYWORDS, engine="transformers")
    recorded = (read_manifest(out), TensorFiles(out))
    return Repairer(
        read(model), lambda module_map: AlignedReference(module_map, read(model), *recorded), False
    )


@pytest.mark.parametrize("recipe", ["w4a16", "fp8", "awq-export", "gptq-export"])
def test_experts_that_are_kept_are_the_references_and_lint_accepts_them(
    repairer, tiny_experts, tmp_path, recipe
):
    model, quantized = tiny_experts[0], tiny_experts[1][recipe]
    patch = repairer.keep_in_16_bits(read(quantized), [EXPERTS])
    patch.write(tmp_path / "kept", may_move=False)
    repairer.sync_ignore_list(read(tmp_path / "kept"), patch).write(
        tmp_path / "out", may_move=False
    )
    ours, theirs = (
        {name: tensor for name, tensor in Copy(folder).tensors.items() if name.startswith(EXPERTS)}
        for folder in (tmp_path / "out", model)
    )
    assert ours.keys() == theirs.keys()
    assert all(tensor.equal(theirs[name].to(tensor.dtype)) for name, tensor in ours.items())
    before, after = (
        {
            finding.code
            for finding in quantcheck.lint(folder, reference=model, progress=False).findings
        }
        for folder in (quantized, tmp_path / "out")
    )
    assert after <= before


def test_a_name_that_holds_no_projection_is_not_passed_over(repairer, tiny_experts):
    with pytest.raises(UnrepairableError, match="holds no projection"):
        repairer.keep_in_16_bits(read(tiny_experts[1]["w4a16"]), ["model.layers.9.mlp.experts"])
