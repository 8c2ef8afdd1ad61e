"""In the workers: the residual stream, recorded on the reference and compared or replayed on QUANT.

Each hook leaves a tensor for each site in the pass's results.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor

from quantcheck._checks.logits.metrics import plain_kl
from quantcheck._errors import UnmeasurableError
from quantcheck._hooks.ranks import own_share, whole
from quantcheck._hooks.residual import RESIDUAL_HOOKS, LayerState, after_layers, before_layers
from quantcheck._hooks.rpc import Tensors, hook, worker_call
from quantcheck._hooks.worker import Worker
from quantcheck._metrics import activations
from quantcheck._metrics.activations import token_errors
from quantcheck._schema import sites

# The channels with the most error, each with its share.
Channels = list[tuple[int, float]]


@dataclass(slots=True)
class _State:
    # By site: the reference's activations [T, H], in this model's basis.
    reference: Tensors = field(default_factory=dict)
    # By layer: its output less the reference's [T, H], in the last `replay_layers`.
    own_errors: Tensors = field(default_factory=dict)


@worker_call
def hold_reference(worker: Worker, name: str, rows: Tensor) -> None:
    """Keep the reference's activations [T, H] at one site, for the passes that follow."""
    worker.state(_State).reference[name] = rows


@hook
def record_layers(worker: Worker, with_sublayers: bool = False) -> None:
    """Capture the embedding's and each layer's output [T, W], and attention's and the MLP's too."""
    hooked = worker.hooked
    on_states(worker, lambda site, state: hooked.store(site, state.read()))
    if with_sublayers:
        _on_sublayers(worker, lambda site, rows: hooked.store(site, whole(worker.adapter, rows)))


@hook
def compare_layers(worker: Worker, sources: list[int] | None = None) -> None:
    """Capture drift: `token_errors` [T, 3] of the residual stream as the model runs.

    `sources` has each token's row in the reference's activations, where that is not its own.
    """
    rows = None if sources is None else torch.tensor(sources)

    def store(site: str, state: LayerState) -> None:
        worker.hooked.store(site, token_errors(state.read(), _expected(worker, site, state, rows)))

    on_states(worker, store)


@hook
def replay_layers(worker: Worker) -> None:
    """Give each layer the reference's input, and capture `token_errors` of its update."""
    hooked, own_errors = worker.hooked, Tensors()

    def store(site: str, actual: Tensor, expected: Tensor) -> None:
        before = reference_input(worker, site, hooked.tokens)
        before = None if before is None else before.to(actual.device)
        hooked.store(site, token_errors(actual, expected, before))
        hooked.store(site, (actual.float() - expected).bfloat16(), into=own_errors)

    def keep_own_errors() -> None:
        if own_errors:
            worker.state(_State).own_errors = own_errors

    feed_reference(worker, store)
    hooked.at_end(keep_own_errors)


@hook
def replay_sublayers(worker: Worker) -> None:
    """Give each attention and MLP the reference's input, and capture its output's errors."""

    def measure_then_correct(site: str, output: Tensor) -> None:
        if site in worker.state(_State).reference:
            expected = reference_rows(worker, site, worker.hooked.tokens).to(output.device)
            worker.hooked.store(site, token_errors(whole(worker.adapter, output), expected))
            output.copy_(own_share(worker.adapter, output, expected))

    feed_reference(worker)
    _on_sublayers(worker, measure_then_correct)


@hook
def jitter(worker: Worker) -> None:
    """Move the first layer's input by its last bit, so that all else rounds another way."""

    def move(state: LayerState) -> None:
        part = state.parts[-1]
        signs = torch.randint(2, part.shape, generator=torch.Generator().manual_seed(0)) - 0.5
        part.copy_(part.float() * (1 + torch.finfo(part.dtype).eps * signs.to(part.device)))

    before_layers(worker.hooked, worker.structure, move)


@hook
def undo_own_error(worker: Worker, layer: str) -> None:
    """Subtract a layer's own error, as `replay_layers` measured it, from its output."""
    hooked, own_errors = worker.hooked, worker.state(_State).own_errors

    def subtract(site: str, state: LayerState) -> None:
        if site == layer and layer in own_errors:
            rows = state.read()
            state.write(rows - own_errors[layer][hooked.tokens].to(rows))

    on_states(worker, subtract)


@worker_call
def worst_channels(worker: Worker, count: int) -> dict[int, Channels]:
    """Return each layer's channels with the most own error in the last replay."""
    own_errors = worker.state(_State).own_errors
    return {
        int(site): activations.worst_channels(error, count) for site, error in own_errors.items()
    }


@worker_call
def token_channels(worker: Worker, layers: list[int], count: int) -> dict[int, Channels]:
    """Return each token's worst channels in the last replay, in its layer of `layers`."""
    own_errors = worker.state(_State).own_errors
    return {
        token: activations.worst_channels(own_errors[str(layer)][token : token + 1], count)
        for token, layer in enumerate(layers)
        if str(layer) in own_errors
    }


@worker_call
def logit_lens_kl(worker: Worker, expected: Tensor, actual: Tensor) -> list[float] | None:
    """Return the KL between rows [N, H] of two residual streams, through final norm and lm_head."""
    adapter, norms = worker.adapter, worker.structure.norms
    if not adapter.is_last:
        return None
    if sites.FINAL_NORM not in norms:
        raise UnmeasurableError("the model's final norm could not be found")
    normed = norms[sites.FINAL_NORM](
        torch.cat([expected, actual]).to(adapter.device, adapter.dtype)
    )
    logits = adapter.logits(normed[0] if isinstance(normed, tuple) else normed)
    return plain_kl(*logits.chunk(2)).tolist()


def on_states(worker: Worker, action: Callable[[str, LayerState], None]) -> None:
    """Call `action` with the embedding's and each layer's site and output."""
    hooked = worker.hooked
    hooked.keep(worker.adapter.finishing_layers())
    before_layers(hooked, worker.structure, partial(action, sites.EMBEDDING))
    after_layers(hooked, worker.structure, action)


def feed_reference(
    worker: Worker,
    measure: Callable[[str, Tensor, Tensor], None] | None = None,
    sources: Tensor | None = None,
) -> None:
    """Overwrite the embedding's and each layer's output with the reference's.

    `measure` is first given each layer's site, its own output and the reference's.
    """

    def overwrite(site: str, state: LayerState) -> None:
        expected = _expected(worker, site, state, sources)
        if measure and site != sites.EMBEDDING:
            measure(site, state.read(), expected)
        state.write(expected)

    on_states(worker, overwrite)


def reference_rows(worker: Worker, site: str, rows: Tensor) -> Tensor:
    """Return some rows of the reference's activations at a site, on the CPU."""
    return worker.state(_State).reference[site][rows]


def reference_input(worker: Worker, layer: str, rows: Tensor) -> Tensor | None:
    """Return the reference's input to a layer, or None if its output has another shape."""
    held = worker.state(_State).reference
    before = held[sites.EMBEDDING if layer == "0" else str(int(layer) - 1)]
    return before[rows] if before.shape == held[layer].shape else None


def _on_sublayers(worker: Worker, action: Callable[[str, Tensor], None]) -> None:
    def read(site: str, values: list[Any]) -> None:
        # Some mixers fill a buffer and return nothing. Their layer's own error covers them.
        if outputs := worker.hooked.per_token(values[:1], worker.structure.hidden_size):
            action(site, outputs[0])

    for site, module in worker.structure.sublayers.items():
        worker.hooked.after(RESIDUAL_HOOKS, module, partial(read, site))


def _expected(worker: Worker, site: str, state: LayerState, sources: Tensor | None) -> Tensor:
    """Return the reference's state for the current step's tokens, on the device."""
    tokens = worker.hooked.tokens
    rows = reference_rows(worker, site, tokens if sources is None else sources[tokens])
    if rows.shape[1] != state.width:
        raise UnmeasurableError(
            f"its layers pass {state.width:,} values for each token, and the reference's passed "
            f"{rows.shape[1]:,}. Record the reference in the same engine and release"
        )
    return rows.to(worker.adapter.device)
