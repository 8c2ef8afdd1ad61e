"""A tensor on the meta device has no values, so any read by the host raises."""

import pytest
import torch

from quantcheck._capture.anatomy import find_anatomy
from quantcheck._capture.experts import RoutingTap
from quantcheck._capture.ranges import RangeTap
from quantcheck._capture.streams import StreamTap
from quantcheck._capture.sweep import Sweep
from quantcheck._engines.transformers_engine.host import TransformersHost
from quantcheck._metrics.logits import compare_logits
from quantcheck._schema.measurements import TokenScores
from zoo import tiny

TOKENS = 5


@pytest.fixture
def sweep():
    with torch.device("meta"):
        host = TransformersHost(tiny.model("qwen3_moe"))
    host.requests, host.positions, host.is_last = [0], torch.arange(TOKENS)[None], False
    sweep = Sweep(host, [TOKENS])
    sweep.follow_steps()
    yield sweep
    sweep.close()


def step(sweep):
    ids = torch.zeros(1, TOKENS, dtype=torch.long, device="meta")
    sweep.host.stepper(input_ids=ids, attention_mask=torch.zeros(1, 1, 5, 5, device="meta"))
    sweep.require_every_token_once()


def test_the_taps_of_scoring_never_wait_for_the_device(sweep):
    anatomy = find_anatomy(sweep.host)
    assert anatomy.mixtures
    RangeTap().attach(sweep, anatomy)
    RoutingTap(sweep, anatomy)
    step(sweep)
    assert sweep.problems == {}


def test_a_tap_that_does_wait_is_seen(sweep):
    StreamTap(sweep, find_anatomy(sweep.host), {}, torch.arange(TOKENS)).record()
    step(sweep)
    assert "meta" in sweep.problems["streams"]


def test_nor_does_the_comparison_of_logits():
    logits = torch.empty(TOKENS, 1000, dtype=torch.bfloat16, device="meta")
    found = compare_logits(logits, logits, torch.zeros(TOKENS, dtype=torch.long, device="meta"))
    columns = TokenScores.model_fields.keys() - {"prompt", "first_position", "text"}
    assert {name: len(it) for name, it in found.items()} == dict.fromkeys(columns, TOKENS)
