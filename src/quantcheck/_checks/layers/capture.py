"""The residual stream: recorded on the reference, compared and replayed on QUANT."""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from quantcheck._errors import UnmeasurableError
from quantcheck._hooks.hooked_pass import HookedPass
from quantcheck._hooks.ranks import own_share, whole
from quantcheck._hooks.structure import ModelStructure
from quantcheck._metrics.activations import token_errors
from quantcheck._schema import sites

TAP = "streams"


def stream_parts(sweep: HookedPass, values: list[Any], structure: ModelStructure) -> list[Tensor]:
    """The stream is one tensor, or an update and a residual that the next norm will add."""
    parts = sweep.per_token(values, structure.width)
    if len(parts) not in (1, 2):
        raise UnmeasurableError("its layers don't pass one residual stream along")
    return parts[:1] if structure.has_stale_residual else parts


def read_stream(sweep: HookedPass, values: list[Any], structure: ModelStructure) -> Tensor:
    """A copy of the stream [T, H] in the engine's dtype. The engine overwrites its own."""
    parts = stream_parts(sweep, values, structure)
    return parts[0].clone() if len(parts) == 1 else whole(sweep.host, parts[0]) + parts[1]


def site_before(layer: str) -> str:
    """Whose output a layer reads."""
    return sites.EMBEDDING if layer == "0" else str(int(layer) - 1)


class ResidualHooks:
    """Reads each layer's output, or each sublayer's, and leaves tensors by site in `results`.

    `reference` holds the reference's tensors by site, and `sources` each token's row in them.
    """

    def __init__(
        self,
        sweep: HookedPass,
        structure: ModelStructure,
        reference: dict[str, Tensor],
        sources: Tensor,
    ) -> None:
        self._sweep, self._structure = sweep, structure
        self._reference, self._sources = reference, sources
        self.results: dict[str, Tensor] = {}
        self.mistakes: dict[str, Tensor] = {}

    def record(self) -> None:
        """results: the activations [T, H]."""
        self._on_streams(self._store)
        self._on_sublayers(lambda site, rows: self._store(site, whole(self._sweep.host, rows)))

    def record_layers(self) -> None:
        """The same, without the sublayers'."""
        self._on_streams(self._store)

    def compare(self) -> None:
        """results: `token_errors` [T, 3] of the stream as it runs, which is drift."""
        self._on_streams(self._store_drift)

    def replay_layers(self) -> None:
        """Each layer gets the reference's input. results: `token_errors` of its update."""
        self._feed_reference()
        for site, layer in self._structure.layers.items():
            self._sweep.after(TAP, layer, partial(self._store_own_error, site))

    def replay_sublayers(self) -> None:
        """Each mixer and MLP gets the reference's input. results: `token_errors` of its output."""

        def measure_then_correct(site: str, output: Tensor) -> None:
            if site in self._reference:
                self._store_drift(site, whole(self._sweep.host, output))
                output.copy_(own_share(self._sweep.host, output, self._expected(site)))

        self._feed_reference()
        self._on_sublayers(measure_then_correct)

    def try_residual(self, size: float) -> None:
        """Each layer gets a fixed update, and a residual this large. results: what it hands on."""

        def overwrite(site: str, values: list[Any]) -> None:
            parts = self._sweep.per_token(values, self._structure.width)
            if not parts:
                return
            noise = torch.randn(2, *parts[0].shape, generator=torch.Generator().manual_seed(0))
            parts[0].copy_(noise[0])
            if len(parts) == 2 and parts[0].data_ptr() != parts[1].data_ptr():
                parts[1].copy_(noise[1] * size)
                paired.add(site)

        def store(site: str, values: list[Any]) -> None:
            if site in paired:
                self._store(
                    site, torch.cat(self._sweep.per_token(values, self._structure.width), 1)
                )

        paired: set[str] = set()
        for site, layer in self._structure.layers.items():
            self._sweep.before(TAP, layer, partial(overwrite, site))
            self._sweep.after(TAP, layer, partial(store, site))

    def jitter(self) -> None:
        """Move the first layer's input by its last bit, so that all else rounds another way."""

        def move(values: list[Any]) -> None:
            part = stream_parts(self._sweep, values, self._structure)[-1]
            signs = torch.randint(2, part.shape, generator=torch.Generator().manual_seed(0)) - 0.5
            part.copy_(part.float() * (1 + torch.finfo(part.dtype).eps * signs.to(part.device)))

        if "0" in self._structure.layers:
            self._sweep.before(TAP, self._structure.layers["0"], move)

    def undo(self, site: str, mistake: Tensor) -> None:
        """Take one layer's own error [T, H], as `replay_layers` measured it, out of the stream."""

        def subtract(values: list[Any]) -> None:
            part = stream_parts(self._sweep, values, self._structure)[-1]
            part.sub_(mistake[self._sweep.tokens].to(part))

        self._sweep.after(TAP, self._structure.layers[site], subtract)

    def _on_streams(self, action: Any) -> None:
        def read(site: str, values: list[Any]) -> None:
            action(site, read_stream(self._sweep, values, self._structure))

        for site, layer in self._structure.layers.items():
            if site == "0":
                self._sweep.before(TAP, layer, partial(read, sites.EMBEDDING))
            self._sweep.after(TAP, layer, partial(read, site))

    def _on_sublayers(self, action: Any) -> None:
        def read(site: str, values: list[Any]) -> None:
            # Some mixers fill a buffer and return nothing. Their layer's own error covers them.
            if outputs := self._sweep.per_token(values[:1], self._structure.width):
                action(site, outputs[0])

        for site, module in self._structure.sublayers.items():
            self._sweep.after(TAP, module, partial(read, site))

    def _feed_reference(self) -> None:
        def overwrite(site: str, values: list[Any]) -> None:
            parts = stream_parts(self._sweep, values, self._structure)
            # The update may be one rank's share of a sum, so the stream goes in the residual.
            parts[0].zero_()
            parts[-1].copy_(self._expected(site))

        for site, layer in self._structure.layers.items():
            self._sweep.before(TAP, layer, partial(overwrite, site_before(site)))

    def _store_drift(self, site: str, actual: Tensor) -> None:
        self._store(site, token_errors(actual, self._expected(site)))

    def _store_own_error(self, site: str, values: list[Any]) -> None:
        actual = read_stream(self._sweep, values, self._structure)
        expected = self._expected(site)
        self._store(site, token_errors(actual, expected, self._expected(site_before(site))))
        self._scatter(self.mistakes, site, (actual.float() - expected).bfloat16())

    def _expected(self, site: str) -> Tensor:
        return self._reference[site][self._sources[self._sweep.tokens]].to(self._sweep.host.device)

    def _store(self, site: str, rows: Tensor) -> None:
        self._scatter(self.results, site, rows)

    def _scatter(self, into: dict[str, Tensor], site: str, rows: Tensor) -> None:
        if site not in into:
            into[site] = torch.zeros(self._sweep.size, rows.shape[1], dtype=rows.dtype)
        into[site][self._sweep.tokens] = rows.cpu()
