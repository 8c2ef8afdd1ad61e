from dataclasses import replace

import pytest

from tests.judge.saved import INT8, judged
from zoo.command import codes
from zoo.frozen import thawed


@pytest.mark.parametrize(
    ("modules", "has_fp8_cache", "is_found"),
    [(0, False, True), (0, True, False), (120, False, False), (None, False, False)],
)
def test_a_config_that_quantizes_nothing_fails_unless_it_is_for_the_kv_cache(
    modules, has_fp8_cache, is_found
):
    evidence = thawed(INT8)
    evidence.measured.engine.quantized_modules = modules
    inventory = replace(evidence.linted.inventory, schemes={}, has_fp8_cache=has_fp8_cache)
    report = judged(replace(evidence, linted=replace(evidence.linted, inventory=inventory)))
    assert ("nothing-quantized" in codes(report)) == is_found


def test_a_quantized_part_that_is_not_loaded_is_not_nothing():
    evidence = thawed(INT8)
    evidence.measured.engine.quantized_modules = 0
    assert judged(evidence)["verdict"] == "pass"
