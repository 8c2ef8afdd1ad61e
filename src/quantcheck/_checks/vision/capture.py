"""In the workers: a vision tower's activations, recorded, or compared and replayed on QUANT."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from torch import Tensor, nn

from quantcheck._checks.probes.capture import ProbeState
from quantcheck._checks.probes.wiring import WiringHooks
from quantcheck._checks.range.capture import RangeHooks
from quantcheck._errors import UnmeasurableError
from quantcheck._hooks.hooked_pass import HookedPass, as_list, wrapping
from quantcheck._hooks.rpc import Tensors, hook, worker_call
from quantcheck._hooks.structure import ModelStructure
from quantcheck._hooks.worker import Worker
from quantcheck._metrics.activations import token_errors
from quantcheck._schema import sites

TOWER_HOOKS = "tower"


class TowerPass(HookedPass):
    """A pass of the tower, which runs before the engine's step on patches that are no tokens."""

    def __init__(self, outer: HookedPass) -> None:
        super().__init__(outer.adapter, [])
        self.problems, self.results = outer.problems, outer.results
        outer.at_end(self.close)

    # Wrapped, not hooked: vLLM's compile decorator calls a block's forward past any hook.
    def before(self, name: str, module: nn.Module, action: Callable[[list[Any]], None]) -> None:
        def forward(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
            self._guarded(name, lambda: action([*args, *kwargs.values()]))
            return original(*args, **kwargs)

        self.keep(wrapping(module, "forward", forward))

    def after(self, name: str, module: nn.Module, action: Callable[[list[Any]], None]) -> None:
        def forward(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
            output = original(*args, **kwargs)
            self._guarded(name, lambda: action(as_list(output)))
            return output

        self.keep(wrapping(module, "forward", forward))

    def per_token(self, values: list[Any], width: int | None = None) -> list[Tensor]:
        return [
            value.flatten(0, -2)
            for value in _activations(values)
            if width in (None, value.shape[-1])
        ]

    def sample(self, rows: Tensor, count: int) -> Tensor:
        return rows[:: max(1, len(rows) // count)]


class TowerHooks:
    """Hooks on the tower's layers, for one image. They leave tensors by site in the results."""

    def __init__(
        self, hooked: TowerPass, tower: ModelStructure, reference: dict[str, Tensor]
    ) -> None:
        self._hooked, self._tower, self._reference = hooked, tower, reference
        self.results = hooked.results

    def record(self) -> None:
        """Capture each layer's output [T, H], and its input unless that is the last output."""

        def inputs(site: str, given: Tensor) -> None:
            rows = given.flatten(0, -2).to("cpu", copy=True)
            # A tensor with no rows stands for the last output.
            is_passed_on = bool(last) and rows.equal(self.results[last[-1]])
            self._keep(site + sites.INPUT, rows[:0] if is_passed_on else rows)

        def outputs(site: str, given: Tensor) -> None:
            self._keep(site, given.flatten(0, -2).to("cpu", copy=True))
            last.append(site)

        last: list[str] = []
        self._attach(inputs, outputs)

    def compare(self) -> None:
        """Capture drift: `token_errors` of each layer's output as the tower runs."""
        self._attach(lambda *_: None, partial(self._keep_errors, {}))

    def replay(self) -> None:
        """Give each layer the reference's input, and capture `token_errors` of its update."""

        def feed(site: str, given: Tensor) -> None:
            fed[site] = self._expected(given, site + sites.INPUT)
            given.copy_(fed[site].view(given.shape))

        fed: dict[str, Tensor] = {}
        self._attach(feed, partial(self._keep_errors, fed))

    def _keep_errors(self, fed: dict[str, Tensor], site: str, given: Tensor) -> None:
        expected, before = self._expected(given, site), fed.get(site)
        is_update = before is not None and before.shape == expected.shape
        errors = token_errors(given.flatten(0, -2), expected, before if is_update else None)
        self._keep(site, errors.cpu())

    def _expected(self, given: Tensor, name: str) -> Tensor:
        """Return the reference's tensor of this name, which must have the shape of `given`."""
        if self._reference[name].shape != given.flatten(0, -2).shape:
            raise UnmeasurableError(f"the reference's {name} has another shape")
        return self._reference[name].to(given.device)

    def _keep(self, name: str, rows: Tensor) -> None:
        if name in self.results:
            raise UnmeasurableError("its tower runs more than once for one image")
        self.results[name] = rows

    def _attach(
        self, on_input: Callable[[str, Tensor], None], on_output: Callable[[str, Tensor], None]
    ) -> None:
        def first(action: Callable[[str, Tensor], None], site: str, values: list[Any]) -> None:
            for given in _activations(values)[:1]:
                action(site, given)

        for site, layer in self._tower.layers.items():
            # Two engines need not run the same layers.
            if not self._reference or site in self._reference:
                self._hooked.before(TOWER_HOOKS, layer, partial(first, on_input, site))
                self._hooked.after(TOWER_HOOKS, layer, partial(first, on_output, site))


@dataclass(slots=True)
class _State:
    # By site: the activations of the reference's tower.
    reference: Tensors = field(default_factory=dict)


@worker_call
def hold_tower_activations(worker: Worker, name: str, rows: Tensor) -> None:
    """Keep the input or the output of one layer of the reference's tower."""
    worker.state(_State).reference[name] = rows


@hook
def watch_tower_ranges(worker: Worker) -> None:
    worker.state(RangeHooks).attach(TowerPass(worker.hooked), worker.tower)


@hook
def trace_tower_wiring(worker: Worker) -> None:
    worker.state(ProbeState).wiring = WiringHooks(TowerPass(worker.hooked), worker.tower)


@hook
def record_tower(worker: Worker) -> None:
    _tower_hooks(worker).record()


@hook
def compare_tower(worker: Worker) -> None:
    _tower_hooks(worker).compare()


@hook
def replay_tower(worker: Worker) -> None:
    _tower_hooks(worker).replay()


def _tower_hooks(worker: Worker) -> TowerHooks:
    return TowerHooks(TowerPass(worker.hooked), worker.tower, worker.state(_State).reference)


def _activations(values: list[Any]) -> list[Tensor]:
    return [
        value
        for value in values
        if isinstance(value, Tensor) and value.is_floating_point() and value.ndim > 1
    ]
