"""The calls that a worker answers. Each takes and gives plain JSON values and named tensors."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from quantcheck._capture import experts, probing, ranges, streams
from quantcheck._capture.anatomy import find_anatomy
from quantcheck._capture.forcing import Forcer
from quantcheck._capture.host import Host
from quantcheck._capture.norms import Affine
from quantcheck._capture.scoring import TOKENS_AT_ONCE, StoredHead, score_blocks
from quantcheck._capture.sweep import Sweep
from quantcheck._capture.wiring import WiringTap
from quantcheck._errors import UnmeasurableError
from quantcheck._metrics.activations import channel_shares
from quantcheck._metrics.alignment import StreamMap
from quantcheck._metrics.probes import NOISE, probe_rows
from quantcheck._schema import sites
from quantcheck._schema.measurements import ProjectionFacts

Tensors = dict[str, Tensor]


@dataclass(frozen=True, slots=True)
class Reply:
    value: Any = None
    tensors: Tensors = field(default_factory=dict)


class Instrument:
    """Every rank runs every call, since the model's modules may wait for each other's ranks."""

    def __init__(self, host: Host) -> None:
        self._host, self._anatomy = host, find_anatomy(host)
        # Tensors that the driver sent, on named shelves.
        self._held: dict[str, Tensors] = {}
        self._ranges = ranges.RangeTap()
        self._mistakes: Tensors = {}
        self._sweep: Sweep
        self._streams: streams.StreamTap
        self._routing: experts.RoutingTap | None
        self._forcer: Forcer | None
        self._wiring: WiringTap

    def handle(self, call: str, arguments: dict[str, Any], tensors: Tensors) -> Reply:
        self._held["call"] = tensors
        with torch.inference_mode():
            reply: Reply = getattr(self, call)(**arguments) or Reply()
        return reply if self._host.speaks else Reply(reply.value)

    def describe(self) -> Reply:
        kernels, emulated = self._host.kernels()
        return Reply(
            {
                "layers": list(self._anatomy.layers),
                "mixtures": list(self._anatomy.mixtures),
                "experts": experts.expert_count(self._host.config),
                "width": self._anatomy.width,
                "kernels": kernels,
                "emulated": emulated,
            }
        )

    def hold(self, shelf: str) -> None:
        self._held.setdefault(shelf, {}).update(self._held["call"])

    def begin(
        self,
        lengths: list[int],
        taps: list[str],
        sources: list[int] | None = None,
        forced: list[list[int]] | None = None,
        undo_layer: str | None = None,
    ) -> None:
        """Attach taps for one batch. `sources` is each token's row on the `streams` shelf."""
        sweep = self._sweep = Sweep(self._host, lengths)
        rows = torch.arange(sweep.size) if sources is None else torch.tensor(sources)
        self._streams = streams.StreamTap(sweep, self._anatomy, self._held.get("streams", {}), rows)
        self._routing = experts.RoutingTap(sweep, self._anatomy) if "routing" in taps else None
        self._forcer = Forcer(forced) if forced else None
        if "steps" in taps:
            sweep.follow_steps()
        if "ranges" in taps:
            self._ranges.attach(sweep, self._anatomy)
        if "wiring" in taps:
            self._wiring = WiringTap(sweep, self._anatomy)
        for mode in ("record", "compare", "replay_layers", "replay_sublayers"):
            if mode in taps:
                getattr(self._streams, mode)()
        if undo_layer in self._mistakes:
            self._streams.undo(undo_layer, self._mistakes[undo_layer])
        if self._forcer:
            sweep.keep(self._host.filtering_logits(self._forcer))

    def end(self, followed: bool) -> Reply:
        """Detach. The checksums let the driver see whether ranks agree."""
        self._sweep.close()
        self._mistakes = self._streams.mistakes or self._mistakes
        if followed:
            self._sweep.require_every_token_once()
        checksums = {
            name: float(tensor.float().nan_to_num(0, 0, 0).abs().sum())
            for name, tensor in self._captured().items()
        }
        return Reply({"problems": self._sweep.problems, "checksums": checksums})

    def take(self, names: list[str]) -> Reply:
        captured = self._captured()
        return Reply(tensors={name: captured[name] for name in names if name in captured})

    def ranges(self) -> Reply:
        return Reply([found.model_dump() for found in self._ranges.result()])

    def worst_channels(self, count: int) -> Reply:
        """By layer, from the last replay: the channels with most own error, and their shares."""
        found = {}
        for site, mistake in self._mistakes.items() if self._host.speaks else ():
            shares, channels = channel_shares(mistake).topk(min(count, mistake.shape[1]))
            pairs = zip(channels.tolist(), shares.tolist(), strict=True)
            found[site] = [pair for pair in pairs if pair[1] > 0]
        return Reply(found)

    def embed(self, token_ids: list[int]) -> Reply | None:
        if not self._host.is_first:
            return None
        rows = self._host.embed(torch.tensor(token_ids, device=self._host.device))
        return Reply(tensors={"rows": rows.cpu()})

    def head_columns(self, start: int, stop: int) -> Reply | None:
        """Columns of the head, read by passing unit rows through it, however it is stored."""
        if not self._host.is_last:
            return None
        unit = torch.nn.functional.one_hot(torch.arange(start, stop), self._hidden().shape[1])
        unit = unit.to(self._host.device, self._host.dtype)
        columns = self._host.head(unit, with_bias=False)
        bias = self._host.head(unit[:1] * 0)[0].nan_to_num(0)
        return Reply(self._host.head_finish(), {"columns": columns.cpu(), "bias": bias.cpu()})

    def log_probabilities(self, rows: list[int], token_ids: list[list[int]]) -> Reply | None:
        """For some tokens of the last batch, from their captured hidden states."""
        if not self._host.is_last:
            return None
        logits = self._host.logits(self._hidden()[rows].to(self._host.device)).float().cpu()
        picked = [
            row.log_softmax(0)[ids].tolist() for row, ids in zip(logits, token_ids, strict=True)
        ]
        return Reply({"values": picked, "peaks": logits.nan_to_num(0, 0, 0).abs().amax(1).tolist()})

    def score(
        self,
        targets: list[int],
        rows: list[int] | None = None,
        steps: list[list[int]] | None = None,
        finish: list[Any] | None = None,
        watch_range: bool = False,
    ) -> Reply | None:
        """Score `rows` of the last batch, or its forced (request, step) pairs.

        The reference's hidden states come with the call, and its head is on the `head` shelf.
        Without `finish`, there is no reference and the model is scored against itself.
        """
        if not self._host.is_last:
            return None
        device = self._host.device

        def own_logits(block: slice) -> Tensor:
            if steps is not None and self._forcer is not None:
                kept = self._forcer.logits
                return torch.stack([kept[request, step] for request, step in steps[block]]).to(
                    device
                )
            return self._host.logits(self._hidden()[(rows or [])[block]].to(device))

        def blocks() -> Iterator[tuple[Tensor, Tensor, Tensor]]:
            for start in range(0, len(targets), TOKENS_AT_ONCE):
                block = slice(start, start + TOKENS_AT_ONCE)
                reference = own = own_logits(block)
                if watch_range:
                    self._ranges.add(sites.HEAD, own, may_be_masked=True)
                if finish is not None:
                    hidden = self._held["call"]["hidden"][block].to(device)
                    reference = self._stored_head(finish).logits(hidden)
                yield reference, own, torch.tensor(targets[block], device=device)

        return Reply(tensors=score_blocks(blocks()))

    def record_probes(self, group: str) -> Reply | None:
        if not self._has(group):
            return None
        prober = probing.Prober(self._host, self._anatomy, group)
        final_rows = self._hidden() if group == sites.HEAD else None
        facts, tensors = probing.record_probes(prober, self._wiring, final_rows)
        return Reply([fact.model_dump() for fact in facts], tensors)

    def probe(
        self, group: str, facts: list[dict[str, Any]], scale: float, show: list[str]
    ) -> Reply | None:
        """For the sites in `show`, the rows and the reference's answer come back too."""
        if not self._has(group):
            return None
        comparison = self._comparison(group, scale)
        projections = [ProjectionFacts(**fact) for fact in facts]
        shown = {}
        for fact in projections:
            if fact.site in show:
                rows, expected = comparison.rows_and_answer(fact)
                shown[f"rows/{fact.site}"], shown[f"expected/{fact.site}"] = rows, expected
        found = {
            "norms": [change.model_dump() for change in comparison.norm_changes()],
            "probes": [comparison.probe(fact).model_dump() for fact in projections],
        }
        return Reply(found, shown)

    def expert_rows(self, site: str) -> Reply | None:
        """On the reference: the norm that a mixture reads, and rows to probe it with."""
        if site not in self._anatomy.mixtures:
            return None
        norm, real = self._wiring.norm_of.get(site), self._wiring.inputs(site)
        rows = probe_rows(real, torch.Generator().manual_seed(0))[NOISE]
        return Reply({"norm": norm}, {"rows": rows[: experts.PROBE_ROWS]})

    def expert_answers(self, site: str, norm: str | None) -> Reply | None:
        """Sent `rows` and `sketch` [H, S], gives each expert's answers [E, T, S].

        With `norm`, the rows are carried from the reference's norm over to this model's.
        """
        if site not in self._anatomy.mixtures:
            return None
        sent = self._held["call"]
        rows = sent["rows"]
        if norm is not None:
            sent[f"rows/{norm}"] = Affine(*sent[f"norm/{norm}"]).undo(rows)
            rows = self._comparison(site.partition(".")[0], 1.0).through_norm(norm)
        answers = experts.expert_answers(self._host, self._anatomy.mixtures[site], rows)
        return Reply(tensors={"answers": answers @ sent["sketch"]})

    def _comparison(self, group: str, scale: float) -> probing.ProbeComparison:
        prober = probing.Prober(self._host, self._anatomy, group)
        rotation = self._held.get("basis", {}).get("rotation")
        basis = StreamMap(rotation if rotation is not None and rotation.numel() else None, scale)
        return probing.ProbeComparison(prober, self._held["call"], basis)

    def _has(self, group: str) -> bool:
        return self._host.is_last if group == sites.HEAD else group in self._anatomy.layers

    def _hidden(self) -> Tensor:
        if self._sweep.hidden is None:
            raise UnmeasurableError("the last hidden states were not captured")
        return self._sweep.hidden

    def _stored_head(self, finish: list[Any]) -> StoredHead:
        shelf = self._held["head"]
        blocks = [shelf[name] for name in sorted(shelf) if name != "bias"]
        return StoredHead(blocks, shelf.get("bias"), *finish)

    def _captured(self) -> Tensors:
        captured = dict(self._streams.results)
        if self._routing:
            captured |= {
                f"routing/{site}": chosen for site, chosen in self._routing.choices().items()
            }
        if self._sweep.hidden is not None:
            captured["hidden"] = self._sweep.hidden
        return captured
