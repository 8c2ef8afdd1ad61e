"""The calls that a worker answers. One that gives None leaves the answer to another stage."""

from collections.abc import Callable
from contextlib import closing
from typing import Any, Literal

import torch
from safetensors.torch import load_file
from torch import Tensor

from quantcheck._checks.decode.capture import TeacherForcing
from quantcheck._checks.layers import capture as streams
from quantcheck._checks.logits.metrics import compare_logits, plain_kl
from quantcheck._checks.logits.same_file import SameFile
from quantcheck._checks.logits.stored_lm_head import TOKENS_AT_ONCE, StoredLMHead
from quantcheck._checks.moe import capture as experts
from quantcheck._checks.probes import capture as probing
from quantcheck._checks.probes.metrics import NOISE, probe_rows
from quantcheck._checks.probes.probe_recording import record_probes
from quantcheck._checks.probes.prober import Prober
from quantcheck._checks.probes.wiring import WiringHooks
from quantcheck._checks.range.capture import RangeHooks
from quantcheck._checks.vision.capture import TowerHooks, TowerPass
from quantcheck._errors import UnmeasurableError
from quantcheck._hooks.adapter import ModelAdapter
from quantcheck._hooks.hooked_pass import HookedPass
from quantcheck._hooks.norms import Affine, measure_norm
from quantcheck._hooks.replies import Finish, Probed, Stage, Tensors
from quantcheck._hooks.structure import ModelStructure, find_structure, find_tower
from quantcheck._metrics.activations import worst_channels
from quantcheck._metrics.alignment import ResidualMap
from quantcheck._repair.layer_cache import LayerCache
from quantcheck._repair.substitutes import Substitutes
from quantcheck._schema import sites
from quantcheck._schema.measurements import ProjectionFacts, Range

Tap = Literal[
    "steps",
    "ranges",
    "wiring",
    "routing",
    "record",
    "record_layers",
    "compare",
    "replay_layers",
    "replay_sublayers",
    "jitter",
    "native_kernels",
    "without_residual",
    "with_residual",
    "tower_ranges",
    "tower_wiring",
    "record_tower",
    "compare_tower",
    "replay_tower",
]


class Instrument:
    """Every rank runs every call, since the model's modules may wait for each other's ranks."""

    def __init__(self, host: ModelAdapter) -> None:
        self._host, self._structure = host, find_structure(host)
        self._tower = find_tower(host)
        # What the driver has sent of the reference, and how QUANT's stream is turned against it.
        self._reference_head: Tensors = {}
        self._reference_streams: Tensors = {}
        self._reference_tower: Tensors = {}
        self._rotation: Tensor | None = None
        self._ranges = RangeHooks()
        self._mistakes: Tensors = {}
        self._substitutes, self._shortcut = Substitutes(host), LayerCache()
        self._held_logits: Tensor
        self._sweep: HookedPass
        self._streams: streams.ResidualHooks
        self._tower_streams: TowerHooks
        self._routing: experts.RoutingHooks | None
        self._forcer: TeacherForcing | None
        self._wiring: WiringHooks

    def handle(self, call: Callable[..., Any], arguments: dict[str, Any]) -> Any:
        with torch.inference_mode():
            reply = call(self, **arguments)
        # A stage's ranks give the same answer, but for what each has seen of its shard or its disk.
        is_own = call in (Instrument.end, Instrument.ranges, Instrument.map_head)
        return reply if self._host.is_tp_rank0 or is_own else None

    def describe(self) -> Stage:
        structure, count = self._structure, experts.expert_count(self._host.config)
        layers, mixtures = list(structure.layers), list(structure.mixtures)
        tower = list(
            dict.fromkeys(map(sites.group_of, self._tower.projections | self._tower.norms))
        )
        return Stage(layers, mixtures, count, structure.width, *self._host.kernels(), tower)

    def spell_as(self, projections: list[str]) -> None:
        self._structure = self._structure.spelled_as(set(projections))

    def ignore_residual(self) -> None:
        self._structure.has_stale_residual = True

    def map_head(self, file: SameFile) -> bool:
        """False on a machine that lacks the file, which then needs `hold_head`."""
        if is_here := file.is_here():
            self._reference_head = load_file(file.path)
        return is_here

    def hold_head(self, name: str, block: Tensor) -> None:
        self._reference_head[name] = block

    def hold_stream(self, site: str, rows: Tensor) -> None:
        (self._reference_tower if sites.is_auxiliary(site) else self._reference_streams)[site] = (
            rows
        )

    def hold_rotation(self, rotation: Tensor | None) -> None:
        self._rotation = rotation

    def begin(
        self,
        lengths: list[int],
        taps: list[Tap],
        sources: list[int] | None = None,
        forced: list[list[int]] | None = None,
        undo_layer: str | None = None,
        remember_as: str | None = None,
        resume: tuple[str, int] | None = None,
    ) -> None:
        """Attach taps for one batch. `sources` is each token's row in the held streams.

        `resume` names a batch that was remembered, and the first layer to run again.
        """
        sweep = self._sweep = HookedPass(self._host, lengths)
        rows = torch.arange(sweep.size) if sources is None else torch.tensor(sources)
        self._streams = streams.ResidualHooks(sweep, self._structure, self._reference_streams, rows)
        self._routing = experts.RoutingHooks(sweep, self._structure) if "routing" in taps else None
        self._forcer = TeacherForcing(forced) if forced else None
        if "wiring" in taps:
            self._wiring = WiringHooks(sweep, self._structure)
        sweep.keep(closing(patches := TowerPass(sweep)))
        self._tower_streams = TowerHooks(patches, self._tower, self._reference_tower)
        if "tower_wiring" in taps:
            self._wiring = WiringHooks(patches, self._tower)
        attach: dict[Tap, Callable[[], None]] = {
            "steps": sweep.follow_steps,
            "ranges": lambda: self._ranges.attach(sweep, self._structure),
            "record": self._streams.record,
            "record_layers": self._streams.record_layers,
            "compare": self._streams.compare,
            "replay_layers": self._streams.replay_layers,
            "replay_sublayers": self._streams.replay_sublayers,
            "jitter": self._streams.jitter,
            "native_kernels": lambda: sweep.keep(self._host.native_kernels()),
            "without_residual": lambda: self._streams.try_residual(0.0),
            "with_residual": lambda: self._streams.try_residual(1.0),
            "tower_ranges": lambda: self._ranges.attach(patches, self._tower),
            "record_tower": self._tower_streams.record,
            "compare_tower": self._tower_streams.compare,
            "replay_tower": self._tower_streams.replay,
        }
        for tap in filter(taps.__contains__, attach):
            attach[tap]()
        if undo_layer in self._mistakes:
            self._streams.undo(undo_layer, self._mistakes[undo_layer])
        if remember_as:
            self._shortcut.remember(sweep, self._structure.layers, remember_as)
        if resume:
            self._shortcut.skip(sweep, self._structure.layers, *resume)
        if self._forcer:
            sweep.keep(self._host.filtering_logits(self._forcer))

    def end(self, followed: bool) -> tuple[dict[str, str], dict[str, float]]:
        """Detach. Gives what went wrong in each tap, and checksums by which ranks are compared."""
        self._sweep.close()
        self._mistakes = self._streams.mistakes or self._mistakes
        if followed:
            self._sweep.require_every_token_once()
        checksums = {
            name: float(tensor.float().nan_to_num(0, 0, 0).abs().sum())
            for name, tensor in self._captured().items()
        }
        return self._sweep.problems, checksums

    def take(self, names: list[str]) -> Tensors:
        captured = self._captured()
        return {name: captured[name] for name in names if name in captured}

    def ranges(self) -> list[Range]:
        return self._ranges.result()

    def worst_channels(self, count: int) -> dict[int, list[tuple[int, float]]]:
        """By layer, from the last replay: the channels with most own error, and their shares."""
        return {int(site): worst_channels(it, count) for site, it in self._mistakes.items()}

    def token_channels(self, layers: list[int], count: int) -> dict[int, list[tuple[int, float]]]:
        """The same for each token of the last replay, in the layer that `layers` has for it."""
        own = ((n, self._mistakes.get(str(layer))) for n, layer in enumerate(layers))
        return {n: worst_channels(it[n : n + 1], count) for n, it in own if it is not None}

    def read_out(self, theirs: Tensor, ours: Tensor) -> list[float] | None:
        """KL between rows of two streams, each read through the final norm and the head."""
        if not self._host.is_last:
            return None
        if sites.FINAL_NORM not in self._structure.norms:
            raise UnmeasurableError("the model's final norm could not be found")
        rows = torch.cat([theirs, ours]).to(self._host.device, self._host.dtype)
        normed = self._structure.norms[sites.FINAL_NORM](rows)
        logits = self._host.logits(normed[0] if isinstance(normed, tuple) else normed)
        return plain_kl(*logits.chunk(2)).tolist()

    def substitute(self, key: str, tensors: Tensors) -> None:
        self._substitutes.projections(key, self._structure, tensors)

    def substitute_experts(self, key: str, site: str, tensors: Tensors) -> None:
        self._substitutes.experts(key, self._structure.mixtures.get(site), tensors)

    def put_back(self, key: str) -> None:
        self._substitutes.put_back(key)

    def hold_logits(self, rows: list[int]) -> None:
        """Of these rows of the last batch."""
        if self._host.is_last:
            self._held_logits = self._logits(rows)

    def moved(self, rows: list[int]) -> float | None:
        """The mean KL from what was held to the same rows of the last batch."""
        return (
            float(plain_kl(self._logits(rows), self._held_logits).mean())
            if self._host.is_last
            else None
        )

    def embed(self, token_ids: list[int]) -> Tensor | None:
        if not self._host.is_first:
            return None
        return self._host.embed(torch.tensor(token_ids, device=self._host.device)).cpu()

    def head_columns(self, start: int, stop: int) -> tuple[Tensor, Tensor, Finish] | None:
        """Columns of the head, read by passing unit rows through it, and its bias."""
        if not self._host.is_last:
            return None
        unit = torch.nn.functional.one_hot(torch.arange(start, stop), self._hidden().shape[1])
        unit = unit.to(self._host.device, self._host.dtype)
        columns = self._host.head(unit, with_bias=False)
        bias = self._host.head(unit[:1] * 0)[0].nan_to_num(0)
        return columns.cpu(), bias.cpu(), self._host.head_finish()

    def log_probabilities(
        self, rows: list[int], token_ids: list[list[int]]
    ) -> list[tuple[list[float], float]] | None:
        """For some tokens of the last batch, from their captured states, with the peak logit."""
        if not self._host.is_last:
            return None
        logits = self._logits(rows).float().cpu()
        return [
            (row.log_softmax(0)[ids].tolist(), float(row.nan_to_num(0, 0, 0).abs().max()))
            for row, ids in zip(logits, token_ids, strict=True)
        ]

    def score(
        self,
        targets: list[int],
        reference: tuple[Tensor, Finish] | None = None,
        rows: list[int] | None = None,
        steps: list[tuple[int, int]] | None = None,
        watch_range: bool = False,
    ) -> Tensors | None:
        """Score `rows` of the last batch, or its forced (request, step) pairs.

        `reference` has the hidden states for the held head. Without it, the model is scored
        against itself.
        """
        if not self._host.is_last:
            return None
        device = self._host.device

        def own_logits(block: slice) -> Tensor:
            if steps is not None and self._forcer is not None:
                return torch.stack([self._forcer.logits[it] for it in steps[block]]).to(device)
            return self._logits((rows or [])[block])

        expected, scored = None, []
        for start in range(0, len(targets), TOKENS_AT_ONCE):
            block = slice(start, start + TOKENS_AT_ONCE)
            own = own_logits(block)
            if watch_range:
                self._ranges.add(sites.LM_HEAD, own, may_be_masked=True)
            if reference is None:
                expected = own
            else:
                hidden, finish = reference
                expected = self._stored_head(finish).logits(hidden[block].to(device), expected)
            scored.append(
                compare_logits(expected, own, torch.tensor(targets[block], device=device))
            )
        return {name: torch.cat([it[name] for it in scored]).cpu() for name in scored[0]}

    def record_probes(self, group: str) -> tuple[list[ProjectionFacts], Tensors] | None:
        if not self._has(group):
            return None
        prober = Prober(self._host, self._holding(group), group)
        final_rows = self._hidden() if group == sites.LM_HEAD else None
        return record_probes(prober, self._wiring, final_rows)

    def probe(
        self, group: str, facts: list[ProjectionFacts], recorded: Tensors, scale: float
    ) -> Probed | None:
        if not self._has(group):
            return None
        comparison = self._comparison(group, recorded, scale)
        probes = comparison.probes(facts)
        return Probed(comparison.norm_changes(), probes, comparison.unprobed())

    def rows_and_answers(
        self, group: str, facts: list[ProjectionFacts], recorded: Tensors, scale: float
    ) -> list[tuple[Tensor, Tensor]] | None:
        """What each projection's probe gives it, and what it should answer."""
        if not self._has(group):
            return None
        asked = map(self._comparison(group, recorded, scale).rows_and_answer, facts)
        return [(rows.cpu(), answer.cpu()) for rows, answer in asked]

    def written(
        self, group: str, facts: list[ProjectionFacts], recorded: Tensors
    ) -> list[tuple[Tensor, Tensor]] | None:
        return self._comparison(group, recorded, 1.0).written(facts) if self._has(group) else None

    def norm_gain(self, site: str) -> Tensor | None:
        norm = self._structure.norms.get(site)
        return None if norm is None else measure_norm(self._host, norm).gain

    def expert_rows(self, site: str) -> tuple[str | None, Tensor] | None:
        """On the reference: the norm that a mixture reads, and rows to probe it with."""
        if site not in self._structure.mixtures:
            return None
        rows = probe_rows(self._wiring.inputs(site), torch.Generator().manual_seed(0))[NOISE]
        prober = Prober(self._host, self._structure, site.partition(".")[0])
        return self._wiring.norm_before(site, prober.norms), rows[: experts.PROBE_ROWS]

    def expert_answers(
        self, site: str, rows: Tensor, sketch: Tensor, norm: tuple[str, Tensor] | None = None
    ) -> Tensor | None:
        """Each expert's answers [E, T, S], through `sketch` [H, S].

        With the reference's `norm` and its site, the rows are carried over to this model's.
        """
        if site not in self._structure.mixtures:
            return None
        if norm is not None:
            normalized = {f"rows/{norm[0]}": Affine(*norm[1]).undo(rows)}
            rows = self._comparison(site.partition(".")[0], normalized, 1.0).through_norm(norm[0])
        return experts.expert_answers(self._host, self._structure.mixtures[site], rows, sketch)

    def _comparison(self, group: str, recorded: Tensors, scale: float) -> probing.ProbeComparison:
        # Of a tower, only what follows its blocks writes to the stream.
        basis = ResidualMap() if sites.block_of(group) else ResidualMap(self._rotation, scale)
        prober = Prober(self._host, self._holding(group), group)
        return probing.ProbeComparison(prober, recorded, basis)

    def _holding(self, group: str) -> ModelStructure:
        return self._tower if sites.is_auxiliary(group) else self._structure

    def _has(self, group: str) -> bool:
        if sites.is_auxiliary(group):
            return self._host.is_first
        return self._host.is_last if group == sites.LM_HEAD else group in self._structure.layers

    def _hidden(self) -> Tensor:
        if self._sweep.hidden is None:
            raise UnmeasurableError("the last hidden states were not captured")
        return self._sweep.hidden

    def _logits(self, rows: list[int]) -> Tensor:
        return self._host.logits(self._hidden()[rows].to(self._host.device))

    def _stored_head(self, finish: Finish) -> StoredLMHead:
        shelf = self._reference_head
        blocks = [shelf[name] for name in sorted(shelf) if name != "bias"]
        return StoredLMHead(blocks, shelf.get("bias"), *finish)

    def _captured(self) -> Tensors:
        captured = self._streams.results | self._tower_streams.results
        if self._routing:
            captured |= {
                f"routing/{site}": chosen for site, chosen in self._routing.choices().items()
            }
        if self._sweep.hidden is not None:
            captured["hidden"] = self._sweep.hidden
        return captured


CALLS = {
    name: call
    for name, call in vars(Instrument).items()
    if not name.startswith("_") and call is not Instrument.handle
}
