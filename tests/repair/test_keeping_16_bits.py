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
    draft = repairer.widened(read(quantized), [EXPERTS])
    draft.write(tmp_path / "widened", may_move=False)
    repairer.relisted(read(tmp_path / "widened"), draft).write(tmp_path / "out", may_move=False)
    ours, theirs = (
        {name: it for name, it in Copy(folder).tensors.items() if name.startswith(EXPERTS)}
        for folder in (tmp_path / "out", model)
    )
    assert ours.keys() == theirs.keys()
    assert all(it.equal(theirs[name].to(it.dtype)) for name, it in ours.items())
    before, after = (
        {it.code for it in quantcheck.lint(folder, reference=model, progress=False).findings}
        for folder in (quantized, tmp_path / "out")
    )
    assert after <= before


def test_a_name_that_holds_no_projection_is_not_passed_over(repairer, tiny_experts):
    with pytest.raises(UnrepairableError, match="holds no projection"):
        repairer.widened(read(tiny_experts[1]["w4a16"]), ["model.layers.9.mlp.experts"])
