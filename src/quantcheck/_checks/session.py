"""The driver's handle on a running engine: its passes, its worker calls and what they found."""

import copy
import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Concatenate, ParamSpec, Self, TypeVar

from quantcheck import _thresholds as thresholds
from quantcheck._checks.inputs import Inputs
from quantcheck._engines.encoders import Renderings
from quantcheck._engines.interface import Completion, Engine, Launch, Request
from quantcheck._errors import UnmeasurableError
from quantcheck._hooks import calls
from quantcheck._hooks.rpc import Hook, Tensors
from quantcheck._hooks.worker import Worker
from quantcheck._metrics.alignment import ResidualMap
from quantcheck._prompts.encoder import Encoder
from quantcheck._recording.manifest import Manifest
from quantcheck._recording.manifest import Sequence as ScoredSequence
from quantcheck._recording.tensors import TensorFiles
from quantcheck._schema.measurements import RAN, Measurements, Record, skipped

Item = TypeVar("Item")
_Kind = TypeVar("_Kind", bound=Record)
_Arguments = ParamSpec("_Arguments")
_Call = Callable[Concatenate[Worker, _Arguments], Item | None]


@dataclass(frozen=True, slots=True)
class Captured:
    """The outcome of one hooked pass."""

    completions: list[Completion]
    # The names of the tensors that can be taken. Those on which ranks disagree are left out.
    names: list[str]
    # By the name of a group of hooks: what went wrong in it.
    problems: dict[str, str]
    # By tensor: each rank's checksum. Values that are not finite count as zero.
    checksums: dict[str, list[float]]

    def require(self, name: str) -> None:
        """Raise UnmeasurableError if the hooks of this name failed."""
        if name in self.problems:
            raise UnmeasurableError(self.problems[name])


@dataclass(frozen=True, slots=True)
class Listener:
    """A check's share in the reference's scoring pass: its hooks, and its reader of each batch."""

    hooks: list[Hook]
    read: Callable[[Captured, list[ScoredSequence]], None]


class Session:
    """One engine run, as each check's `measure.py` sees it."""

    # The recording, if there is one: the reference fills it, and QUANT is compared with it.
    manifest: Manifest
    files: TensorFiles
    inputs: Inputs
    # How this model encodes prompts, and the ways in which the reference's files would.
    encoder: Encoder
    reference_renderings: Renderings | None = None

    def __init__(
        self, engine: Engine, launch: Launch, tokenizer: Any, send: Callable[..., None]
    ) -> None:
        self.engine, self.tokenizer, self._send = engine, tokenizer, send
        self.checkpoint, self.context, self.flags = launch.checkpoint, launch.context, launch.flags
        self._scrubbed = launch.flags.scrubbed
        self.info = engine.info()
        self.found = Measurements(engine=self.info)
        self._shared: dict[Callable[..., Any], Any] = {}
        # The rotation and scale of QUANT's residual stream against the reference's.
        self.basis = ResidualMap()
        self.layers: list[str] = []
        self.moe_blocks: list[str] = []
        self.tower: list[str] = []
        self.expert_count = self.hidden_size = 0
        self._stage, self._window = "", (0.0, 1.0)
        self._has_given_nan = False
        with self.attempt("self-check"):
            stages = self.call_all(calls.describe)
            self.layers = sorted({site for stage in stages for site in stage.layers}, key=int)
            self.moe_blocks = list(
                dict.fromkeys(site for stage in stages for site in stage.moe_blocks)
            )
            self.tower = [site for stage in stages for site in stage.tower]
            self.expert_count, self.hidden_size = stages[0].expert_count, stages[0].hidden_size
            self.info.kernels = sorted({name for stage in stages for name in stage.kernels})
            self.info.emulated = sorted({name for stage in stages for name in stage.emulated})

    def against(self, manifest: Manifest, folder: Path) -> Self:
        """Return a session on the same engine, with this recording and no measurements yet."""
        other = copy.copy(self)
        other.manifest, other.files = manifest, TensorFiles(folder)
        other.found = Measurements(engine=self.info, checks=self.found.checks)
        other._shared = {}
        return other

    def of(self, kind: type[_Kind]) -> _Kind:
        """Return a check's record of this run, to be read or filled."""
        return self.found.of(kind)

    def shared(self, compute: Callable[["Session"], Item]) -> Item:
        """Return a result that several checks read. It is computed for the first that asks."""
        if compute not in self._shared:
            self._shared[compute] = compute(self)
        return self._shared[compute]

    def unless_skipped(
        self, step: Callable[["Session"], None], check: str, *dependents: str
    ) -> None:
        """Run a check's step, unless it is skipped already. Its dependents are skipped if it is."""
        with self.attempt(check, *dependents):
            if check in self.skipped:
                raise UnmeasurableError(self.skipped[check])
            step(self)

    @contextmanager
    def attempt(self, check: str, *dependents: str) -> Iterator[None]:
        """Skip these checks, and go on with the run, if the body raises UnmeasurableError."""
        try:
            yield
        except UnmeasurableError as error:
            for name in (check, *dependents):
                if self.found.checks.get(name, RAN) == RAN:
                    self.found.checks[name] = skipped(self._scrubbed(str(error)))

    @contextmanager
    def optional(self, what: str) -> Iterator[None]:
        """Wrap a step that no verdict rests on. If it can't be done, a note says so.

        A bug in it casts doubt on the other measurements, and so skips the self-check.
        """
        with self.attempt("self-check"):
            try:
                yield
            except UnmeasurableError as error:
                if error.is_bug:
                    raise
                note = self._scrubbed(f"{what} could not be measured: {error}.")
                if note not in self.found.notes:
                    self.found.notes.append(note)

    def ran(self, *checks: str) -> None:
        """Mark these checks as run, unless part of one was skipped already."""
        self.found.checks = dict.fromkeys(checks, RAN) | self.found.checks

    @property
    def skipped(self) -> dict[str, str]:
        """The reason for each skipped check, by name."""
        checks = self.found.checks.items()
        return {name: result.reason or "" for name, result in checks if result.status == "skipped"}

    def track(self, stage: str, items: Sequence[Item]) -> Iterator[Item]:
        """Yield the items, and report each as an equal part of a stage's progress."""
        for index, item in enumerate(items):
            self._stage, self._window = stage, (index / len(items), 1 / len(items))
            self._report(0.0)
            yield item
        if items:
            self._send(stage=stage, done=1.0)

    def run(self, requests: list[Request]) -> list[Completion]:
        completions = self.engine.run(requests, self._report)
        self._has_given_nan |= any(math.isnan(sum(one.logprobs)) for one in completions)
        return completions

    def run_hooked(
        self,
        requests: list[Request],
        hooks: list[Hook],
        *,
        followed: bool = True,
        lengths: list[int] | None = None,
    ) -> Captured:
        """Run requests with hooks attached. Unless `followed`, no row is traced to its token.

        `lengths` is for requests that grow as their image placeholders are expanded.
        """
        lengths = lengths or [
            len(request.token_ids) + request.max_tokens - 1 for request in requests
        ]
        self.call_all(
            calls.begin_pass,
            lengths=lengths,
            hooks=hooks,
            followed=followed,
            clears_cache=self._has_given_nan,
        )
        completions = self.run(requests)
        problems: dict[str, str] = {}
        checksums: dict[str, list[float]] = {}
        for rank_problems, rank_checksums in self.call_all(calls.end_pass, followed=followed):
            problems |= rank_problems
            for name, checksum in rank_checksums.items():
                checksums.setdefault(name, []).append(checksum)
        agreed = [
            name
            for name, sums in checksums.items()
            if math.isclose(min(sums), max(sums), rel_tol=thresholds.RANKS_AGREE, abs_tol=1e-6)
        ]
        return Captured(completions, agreed, problems, checksums)

    def prefill(self, sequences: list[list[int]], hooks: list[Hook]) -> Captured:
        return self.run_hooked([Request(ids) for ids in sequences], hooks)

    def take(self, captured: Captured, names: list[str], *, at_once: int = 256) -> Tensors:
        """Fetch tensors that the last pass captured, `at_once` to each RPC."""
        if lost := [name for name in names if name not in captured.names]:
            raise UnmeasurableError(f"{lost[0]} was not captured, or the ranks disagree on it")
        taken: Tensors = {}
        for start in range(0, len(names), at_once):
            for held in self.call_all(calls.take, names=names[start : start + at_once]):
                taken |= held
        return taken

    def call(
        self,
        function: _Call[_Arguments, Item],
        /,
        *_: _Arguments.args,
        **arguments: _Arguments.kwargs,
    ) -> Item:
        """Run a worker call, and return the first pipeline stage's reply. Pass keywords only."""
        for reply in self.call_all(function, *_, **arguments):
            return reply
        raise UnmeasurableError(f"no part of the model replies to {function.__name__}")

    def call_all(
        self,
        function: _Call[_Arguments, Item],
        /,
        *_: _Arguments.args,
        **arguments: _Arguments.kwargs,
    ) -> list[Item]:
        """Run a worker call, and return every reply but None. Pass keywords only."""
        replies = self.engine.call(function, arguments)
        self._send(stage=self._stage or "starting the engine")
        return [reply for reply in replies if reply is not None]

    def _report(self, share: float) -> None:
        start, size = self._window
        self._send(stage=self._stage, done=start + size * share)
