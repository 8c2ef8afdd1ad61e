"""A tensor on the meta device has no values, so any read by the host raises."""

import pytest
import torch

from quantcheck._checks.layers.capture import ResidualHooks
from quantcheck._checks.logits.metrics import compare_logits
from quantcheck._checks.moe.capture import RoutingHooks
from quantcheck._checks.range.capture import RangeHooks
from quantcheck._engines.transformers.adapter import TransformersAdapter
from quantcheck._hooks.hooked_pass import HookedPass
from quantcheck._hooks.structure import find_structure
from quantcheck._schema.measurements import TokenScores
from zoo import tiny

TOKENS = 5


@pytest.fixture
def sweep():
    with torch.device("meta"):
        host = TransformersAdapter(tiny.model("qwen3_moe"))
    host.requests, host.positions, host.is_last = [0], torch.arange(TOKENS)[None], False
    sweep = HookedPass(host, [TOKENS])
    sweep.follow_steps()
    yield sweep
    sweep.close()


def step(sweep):
    ids = torch.zeros(1, TOKENS, dtype=torch.long, device="meta")
    sweep.host.stepper(input_ids=ids, attention_mask=torch.zeros(1, 1, 5, 5, device="meta"))
    sweep.require_every_token_once()


def test_the_taps_of_scoring_never_wait_for_the_device(sweep):
    structure = find_structure(sweep.host)
    assert structure.mixtures
    RangeHooks().attach(sweep, structure)
    RoutingHooks(sweep, structure)
    step(sweep)
    assert sweep.problems == {}


def test_a_tap_that_does_wait_is_seen(sweep):
    ResidualHooks(sweep, find_structure(sweep.host), {}, torch.arange(TOKENS)).record()
    step(sweep)
    assert "meta" in sweep.problems["streams"]


def test_nor_does_the_comparison_of_logits():
    logits = torch.empty(TOKENS, 1000, dtype=torch.bfloat16, device="meta")
    found = compare_logits(logits, logits, torch.zeros(TOKENS, dtype=torch.long, device="meta"))
    columns = TokenScores.model_fields.keys() - {"prompt", "first_position", "text"}
    assert {name: len(it) for name, it in found.items()} == dict.fromkeys(columns, TOKENS)
