"""In the workers: cache each layer's output, so that a batch can run again from some layer on."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from torch import Tensor

from quantcheck._hooks.hooked_pass import wrapping
from quantcheck._hooks.rpc import hook
from quantcheck._hooks.worker import Worker


@dataclass(slots=True)
class _State:
    # By the batch's name, the step's tokens and the layer.
    outputs: dict[tuple[str, bytes, str], Any] = field(default_factory=dict)


@hook
def cache_layers(worker: Worker, batch: str) -> None:
    """Keep every layer's output in main memory, under the name `batch`."""
    hooked, outputs = worker.hooked, worker.state(_State).outputs

    def forward(site: str, original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        output = original(*args, **kwargs)
        outputs[batch, hooked.tokens.numpy().tobytes(), site] = _copied(output, "cpu")
        return output

    for site, layer in worker.structure.layers.items():
        hooked.keep(wrapping(layer, "forward", partial(forward, site)))


@hook
def skip_layers(worker: Worker, batch: str, until: int) -> None:
    """Have the layers before `until` return their cached outputs for `batch` without running."""
    hooked, outputs = worker.hooked, worker.state(_State).outputs

    def forward(site: str, original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        cached = outputs.get((batch, hooked.tokens.numpy().tobytes(), site))
        if cached is None:
            hooked.problems["layer cache"] = "the engine split the batch in another way"
            return original(*args, **kwargs)
        return _copied(cached, worker.adapter.device)

    for site, layer in worker.structure.layers.items():
        if int(site) < until:
            hooked.keep(wrapping(layer, "forward", partial(forward, site)))


def _copied(output: Any, device: Any) -> Any:
    if isinstance(output, tuple):
        return tuple(_copied(part, device) for part in output)
    return output.to(device, copy=True) if isinstance(output, Tensor) else output
