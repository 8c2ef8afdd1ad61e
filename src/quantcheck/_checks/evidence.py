"""All that a verdict may rest on. What is not here was not measured."""

from dataclasses import dataclass, field, replace
from typing import Literal, Self

from quantcheck._engines.registry import capabilities_of
from quantcheck._lint.records import Linted
from quantcheck._options.flags import EngineFlags
from quantcheck._prompts.rows import Prompt
from quantcheck._recording.manifest import Manifest
from quantcheck._schema.engines import Capabilities
from quantcheck._schema.measurements import Crash, Measurements, Record, Records
from quantcheck._schema.problems import Problem
from quantcheck._schema.report import Results, Run
from quantcheck._schema.served import Served


@dataclass(frozen=True, slots=True)
class Rerun:
    """A second run of QUANT, with `flags` that leave out one suspect setting."""

    suspect: Literal["dtype", "kv-cache", "flags"]
    flags: EngineFlags


@dataclass(frozen=True, slots=True)
class Evidence:
    command: str
    # What was asked for, and of which models. The judge adds what the evidence shows of the run.
    run: Run
    flags: EngineFlags = field(default_factory=EngineFlags)
    prompts: list[Prompt] = field(default_factory=list)
    baseline: Results | None = None
    linted: Linted | None = None
    manifest: Manifest | None = None
    measured: Measurements | Crash | None = None
    reruns: tuple[tuple[Rerun, Measurements | Crash], ...] = ()
    # What checks measured outside that run: in runs of their own, or from the files.
    common: Records = field(default_factory=Records)
    served: Served | None = None
    # Problems that the command met itself, such as a damaged file, and why it stopped early.
    problems: tuple[Problem, ...] = ()
    halted: str | None = None

    @property
    def capabilities(self) -> Capabilities:
        """What QUANT's engine can do."""
        return capabilities_of(self.run.engine)

    def having(self, *records: Record) -> Self:
        """Return the evidence with these records in `common`."""
        return replace(self, common=self.common.having(*records))
