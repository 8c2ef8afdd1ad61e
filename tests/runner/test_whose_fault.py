"""Healthy files that the engine, or its cache, gets wrong. In real vLLM."""

import random

import pytest

from tests.engines import faulty_kernels
from zoo import faults, plugins
from zoo.command import defects, finding


@pytest.fixture(scope="module")
def with_faulty_kernels(run, small, tmp_path_factory):
    env = plugins.environment(faulty_kernels, tmp_path_factory.mktemp("plugin"))
    return run(small["w4a16"], env=env)


def test_a_kernel_that_misreads_healthy_weights_is_blamed_on_the_engine(with_faulty_kernels):
    misread = finding(with_faulty_kernels, "layer-diverges")
    assert misread["location"]["module"] == faulty_kernels.MISREAD
    assert misread["evidence"]["blame"] == "engine"


def test_a_fault_only_at_an_odd_decode_batch_is_found_at_its_layer(with_faulty_kernels):
    decode = finding(with_faulty_kernels, "decode-diverges")
    assert decode["location"] == {"layer": 2, "module": "model.layers.2"}
    assert "at batch 3" in decode["message"]


@pytest.mark.long
def test_smoke_blames_bad_cache_scales_on_the_cache(quickly, small, changed):
    broken = changed(small["w4a16"], lambda copy: faults.tiny_cache_scales(copy, random.Random(0)))
    report = quickly("smoke", broken, "--preset", "quick", "--max-new-tokens", "8")
    (cause,) = defects(report)
    assert (cause["code"], cause["evidence"]["verified"]) == ("kv-cache-corrupts", True)
    assert "--kv-cache-dtype bfloat16" in cause["fix"]
    assert report["findings"][finding(report, "word-salad")["caused_by"]] == cause
