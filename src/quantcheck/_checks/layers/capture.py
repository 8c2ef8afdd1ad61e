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
from quantcheck._hooks.residual import RESIDUAL_HOOKS, read_residual, residual_parts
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
    """Capture the embedding's and each layer's output [T, H], and attention's and the MLP's too."""
    hooked = worker.hooked
    _on_residual(worker, hooked.store)
    if with_sublayers:
        _on_sublayers(worker, lambda site, rows: hooked.store(site, whole(worker.adapter, rows)))


@hook
def compare_layers(worker: Worker, sources: list[int] | None = None) -> None:
    """Capture drift: `token_errors` [T, 3] of the residual stream as the model runs.

    `sources` has each token's row in the reference's activations, where that is not its own.
    """
    rows = None if sources is None else torch.tensor(sources)

    def store(site: str, actual: Tensor) -> None:
        worker.hooked.store(site, token_errors(actual, _expected(worker, site, rows)))

    _on_residual(worker, store)


@hook
def replay_layers(worker: Worker) -> None:
    """Give each layer the reference's input, and capture `token_errors` of its update."""
    hooked, own_errors = worker.hooked, Tensors()

    def store(site: str, values: list[Any]) -> None:
        actual, expected = read_residual(hooked, values, worker.structure), _expected(worker, site)
        hooked.store(site, token_errors(actual, expected, _expected(worker, _site_before(site))))
        hooked.store(site, (actual.float() - expected).bfloat16(), into=own_errors)

    def keep_own_errors() -> None:
        if own_errors:
            worker.state(_State).own_errors = own_errors

    _feed_reference(worker)
    for site, layer in worker.structure.layers.items():
        hooked.after(RESIDUAL_HOOKS, layer, partial(store, site))
    hooked.at_end(keep_own_errors)


@hook
def replay_sublayers(worker: Worker) -> None:
    """Give each attention and MLP the reference's input, and capture its output's errors."""

    def measure_then_correct(site: str, output: Tensor) -> None:
        if site in worker.state(_State).reference:
            actual, expected = whole(worker.adapter, output), _expected(worker, site)
            worker.hooked.store(site, token_errors(actual, expected))
            output.copy_(own_share(worker.adapter, output, expected))

    _feed_reference(worker)
    _on_sublayers(worker, measure_then_correct)


@hook
def jitter(worker: Worker) -> None:
    """Move the first layer's input by its last bit, so that all else rounds another way."""

    def move(values: list[Any]) -> None:
        part = residual_parts(worker.hooked, values, worker.structure)[-1]
        signs = torch.randint(2, part.shape, generator=torch.Generator().manual_seed(0)) - 0.5
        part.copy_(part.float() * (1 + torch.finfo(part.dtype).eps * signs.to(part.device)))

    if "0" in worker.structure.layers:
        worker.hooked.before(RESIDUAL_HOOKS, worker.structure.layers["0"], move)


@hook
def undo_own_error(worker: Worker, layer: str) -> None:
    """Subtract a layer's own error, as `replay_layers` measured it, from the residual stream."""
    hooked, own_errors = worker.hooked, worker.state(_State).own_errors

    def subtract(values: list[Any]) -> None:
        part = residual_parts(hooked, values, worker.structure)[-1]
        part.sub_(own_errors[layer][hooked.tokens].to(part))

    if layer in own_errors:
        hooked.after(RESIDUAL_HOOKS, worker.structure.layers[layer], subtract)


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


def _on_residual(worker: Worker, action: Callable[[str, Tensor], None]) -> None:
    def read(site: str, values: list[Any]) -> None:
        action(site, read_residual(worker.hooked, values, worker.structure))

    for site, layer in worker.structure.layers.items():
        if site == "0":
            worker.hooked.before(RESIDUAL_HOOKS, layer, partial(read, sites.EMBEDDING))
        worker.hooked.after(RESIDUAL_HOOKS, layer, partial(read, site))


def _on_sublayers(worker: Worker, action: Callable[[str, Tensor], None]) -> None:
    def read(site: str, values: list[Any]) -> None:
        # Some mixers fill a buffer and return nothing. Their layer's own error covers them.
        if outputs := worker.hooked.per_token(values[:1], worker.structure.hidden_size):
            action(site, outputs[0])

    for site, module in worker.structure.sublayers.items():
        worker.hooked.after(RESIDUAL_HOOKS, module, partial(read, site))


def _feed_reference(worker: Worker) -> None:
    """Overwrite each layer's input with the reference's."""

    def overwrite(site: str, values: list[Any]) -> None:
        parts = residual_parts(worker.hooked, values, worker.structure)
        # The update may be one rank's share of a sum, so the whole input goes in the residual.
        parts[0].zero_()
        parts[-1].copy_(_expected(worker, site))

    for site, layer in worker.structure.layers.items():
        worker.hooked.before(RESIDUAL_HOOKS, layer, partial(overwrite, _site_before(site)))


def _expected(worker: Worker, site: str, sources: Tensor | None = None) -> Tensor:
    """Return the reference's activations for the current step's tokens, on the device."""
    rows = worker.hooked.tokens if sources is None else sources[worker.hooked.tokens]
    return worker.state(_State).reference[site][rows].to(worker.adapter.device)


def _site_before(layer: str) -> str:
    """Return the site whose output a layer reads."""
    return sites.EMBEDDING if layer == "0" else str(int(layer) - 1)
