"""A tensor on the meta device has no values, so any read by the CPU raises."""

import pytest
import torch

from quantcheck._checks.layers.capture import record_layers
from quantcheck._checks.logits.metrics import compare_logits
from quantcheck._checks.moe.capture import RoutingHooks
from quantcheck._checks.range.capture import watch_ranges
from quantcheck._engines.transformers.adapter import TransformersAdapter
from quantcheck._hooks import rpc
from quantcheck._hooks.calls import begin_pass
from quantcheck._hooks.residual import RESIDUAL_HOOKS
from quantcheck._hooks.worker import Worker
from quantcheck._schema.measurements import TokenScores
from zoo import tiny

TOKENS = 5


@pytest.fixture
def worker():
    with torch.device("meta"):
        adapter = TransformersAdapter(tiny.model("qwen3_moe"))
    adapter.requests, adapter.positions, adapter.is_last = [0], torch.arange(TOKENS)[None], False
    worker = Worker(adapter)
    begin_pass(worker, [TOKENS], hooks=[], followed=True, clears_cache=False)
    yield worker
    worker.hooked.close()


@torch.inference_mode()
def step(worker):
    ids = torch.zeros(1, TOKENS, dtype=torch.long, device="meta")
    mask = torch.zeros(1, 1, 5, 5, device="meta")
    worker.adapter.forward_module(input_ids=ids, attention_mask=mask)
    worker.hooked.require_every_token_once()


def test_the_hooks_of_scoring_never_wait_for_the_device(worker):
    assert worker.structure.moe_blocks
    watch_ranges().attach(worker)
    # `watch_routing` would read the choices when the pass ends, where a sync is allowed.
    RoutingHooks(worker.hooked, worker.structure)
    step(worker)
    assert worker.hooked.problems == {}


def test_a_hook_that_does_wait_is_seen(worker):
    worker.hooked.close()
    # As it reaches a worker in another process.
    arguments = {
        "lengths": [TOKENS],
        "hooks": [record_layers(with_sublayers=True)],
        "clears_cache": False,
        "followed": True,
    }
    rpc.serve(worker, rpc.qualified_name(begin_pass), rpc.pack(arguments))
    step(worker)
    assert "meta" in worker.hooked.problems[RESIDUAL_HOOKS]


def test_the_comparison_of_logits_never_waits_for_the_device():
    logits = torch.empty(TOKENS, 1000, dtype=torch.bfloat16, device="meta")
    found = compare_logits(logits, logits, torch.zeros(TOKENS, dtype=torch.long, device="meta"))
    columns = TokenScores.model_fields.keys() - {"prompt", "first_position", "text"}
    assert {name: len(column) for name, column in found.items()} == dict.fromkeys(columns, TOKENS)
