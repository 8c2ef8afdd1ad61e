"""`repair`'s ignore lists, through the quantizers that have an environment of their own."""

import pytest

from zoo import ignore_lists


@pytest.mark.parametrize("tool", ["ModelOpt", "GPTQModel", "Quark"])
def test_the_quantizer_keeps_exactly_the_listed_modules(tmp_path, tool):
    reference, mixed = ignore_lists.gemma_3(tmp_path)
    ignore_lists.run([ignore_lists.job(tool, reference, mixed, tmp_path / "out")])
    assert ignore_lists.quantized_in(tmp_path / "out") == ignore_lists.quantized_in(mixed)
    assert ignore_lists.recipe_of(tmp_path / "out").quantizer == tool
