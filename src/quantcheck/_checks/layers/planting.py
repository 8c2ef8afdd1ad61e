"""The hooks' self-check: plant a change in each layer, and see that replay finds it there alone.

One pass replays four copies of a few tokens. Two are left alone, which shows the engine's noise.
The third has a change planted in the even layers, and the fourth in the odd ones.
"""

from collections.abc import Iterator
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from quantcheck import _thresholds as thresholds
from quantcheck._checkpoint.fusion import SPLIT_BY_INPUTS
from quantcheck._checks.layers.capture import feed_reference, reference_input, reference_rows
from quantcheck._checks.session import Session
from quantcheck._errors import UnmeasurableError
from quantcheck._hooks.residual import RESIDUAL_HOOKS
from quantcheck._hooks.rpc import Tensors, hook
from quantcheck._hooks.structure import ModelStructure
from quantcheck._hooks.worker import Worker
from quantcheck._metrics.activations import token_errors
from quantcheck._schema import sites

_TOKENS, _COPIES = 12, 4
# As a share of the residual stream, so that it shows beside the smallest update.
_PLANTED_SIZE = 0.25


class Errors(NamedTuple):
    """One layer's own error for the median token, in each copy."""

    # Between the two copies that were left alone, and from one of them to the recording.
    noise: float
    replayed: float
    # With the change in this layer, and with it in the layers on either side.
    planted: float
    leaked: float


def require_found_in_place(session: Session, *, is_reference: bool) -> None:
    """Raise UnmeasurableError unless each layer's own error is its own.

    The workers must hold the reference's residual stream.
    """
    token_ids = session.manifest.replayed_ids()[0][:_TOKENS]
    captured = session.prefill([token_ids] * _COPIES, [plant_changes(tokens=len(token_ids))])
    captured.require(RESIDUAL_HOOKS)
    # Where a broken model gives NaN, no change can show.
    layers = {
        site: Errors(*figures.tolist())
        for site, figures in session.take(captured, session.manifest.layers).items()
        if is_reference or figures.isfinite().all()
    }
    missed = []
    for site, errors in layers.items():
        noise = thresholds.NOISE_MARGIN * errors.noise
        if is_reference and not errors.replayed < thresholds.REPLAY_NOISE + noise:
            raise UnmeasurableError(
                f"replaying the reference's own input changes layer {site} by {errors.replayed:.0%}"
            )
        if not errors.leaked < thresholds.REPLAY_NOISE + noise:
            raise UnmeasurableError(
                f"a change planted in other layers moves layer {site} by {errors.leaked:.0%}, so "
                "its layers pass on more than the hooks see"
            )
        if not errors.planted > thresholds.LEAST_PLANTED_ERROR + noise:
            missed.append(site)
    # Some layers add next to nothing, and a broken one may be dead.
    if 2 * len(missed) > len(layers):
        raise UnmeasurableError(
            f"the hooks missed a change planted in {len(missed)} of {len(layers)} layers"
        )


@hook
def plant_changes(worker: Worker, tokens: int) -> None:
    """Replay the copies of the reference's first `tokens`, and capture each layer's `Errors`."""
    hooked, outputs, rows = worker.hooked, Tensors(), torch.arange(tokens)

    def planted_copy(layer: str) -> int:
        return 2 + int(layer) % 2

    def plant(layer: str, values: list[Any]) -> None:
        # It changes no key or value that a later layer might share, and two can't cancel.
        state = reference_rows(worker, layer, hooked.tokens % tokens).float()
        shift = _PLANTED_SIZE * state.square().mean(1, keepdim=True).sqrt()
        for output in hooked.per_token(values[:1], worker.structure.hidden_size):
            is_planted = (hooked.tokens // tokens == planted_copy(layer)).to(output.device)
            output.copy_(torch.where(is_planted[:, None], output.abs() + shift.to(output), output))

    def measure() -> None:
        for layer, output in outputs.items():
            copies, own = output.split(tokens), planted_copy(layer)
            others = copies[1], reference_rows(worker, layer, rows), copies[own], copies[5 - own]
            before = reference_input(worker, layer, rows)
            errors = [token_errors(other, copies[0], before)[:, 0].median() for other in others]
            hooked.results[layer] = torch.stack(errors)

    def keep(layer: str, actual: Tensor, _: Tensor) -> None:
        hooked.store(layer, actual, into=outputs)

    for site, module in _writers(worker.structure):
        hooked.after(RESIDUAL_HOOKS, module, partial(plant, sites.group_of(site)))
    feed_reference(worker, keep, rows.repeat(_COPIES))
    hooked.at_end(measure)


def _writers(structure: ModelStructure) -> Iterator[tuple[str, nn.Module]]:
    """Yield the modules whose outputs a layer adds up. Some mixers return none of their own."""
    yield from structure.sublayers.items()
    for site, projection in structure.projections.items():
        if site.rpartition(".")[2] in SPLIT_BY_INPUTS:
            yield site, projection.module
