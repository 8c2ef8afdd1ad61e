"""A batch run again from some layer on, with what the layers before it gave the first time."""

from collections.abc import Callable
from functools import partial
from typing import Any

from torch import Tensor, nn

from quantcheck._hooks.hooked_pass import HookedPass, wrapping

TAP = "shortcut"


class LayerCache:
    def __init__(self) -> None:
        # By the batch's name, the step's tokens and the layer.
        self._outputs: dict[tuple[str, bytes, str], Any] = {}

    def remember(self, sweep: HookedPass, layers: dict[str, nn.Module], batch: str) -> None:
        def forward(site: str, original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
            output = original(*args, **kwargs)
            self._outputs[batch, sweep.tokens.numpy().tobytes(), site] = _copied(output, "cpu")
            return output

        for site, layer in layers.items():
            sweep.keep(wrapping(layer, "forward", partial(forward, site)))

    def skip(self, sweep: HookedPass, layers: dict[str, nn.Module], batch: str, until: int) -> None:
        def forward(site: str, original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
            kept = self._outputs.get((batch, sweep.tokens.numpy().tobytes(), site))
            if kept is None:
                sweep.problems[TAP] = "the engine split the batch in another way"
                return original(*args, **kwargs)
            return _copied(kept, sweep.host.device)

        for site, layer in layers.items():
            if int(site) < until:
                sweep.keep(wrapping(layer, "forward", partial(forward, site)))


def _copied(output: Any, device: Any) -> Any:
    if isinstance(output, tuple):
        return tuple(_copied(it, device) for it in output)
    return output.to(device, copy=True) if isinstance(output, Tensor) else output
