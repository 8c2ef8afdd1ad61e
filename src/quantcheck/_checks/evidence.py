"""All that a verdict may rest on. What is not here was not measured."""

from dataclasses import dataclass, field
from typing import Literal

from quantcheck._lint.records import Linted
from quantcheck._options.flags import EngineFlags
from quantcheck._prompts.rows import Prompt
from quantcheck._recording.manifest import Manifest
from quantcheck._schema.measurements import CheckResult, Crash, Measurements
from quantcheck._schema.problems import Problem
from quantcheck._schema.report import Results, Run
from quantcheck._schema.served import Served


@dataclass(frozen=True, slots=True)
class Rerun:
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
    # A CheckResult says why it was not run.
    compiled: Measurements | Crash | CheckResult | None = None
    # The reference's compiled run, which is made only if QUANT's fails.
    compiled_reference: Measurements | Crash | None = None
    speculated: Measurements | Crash | None = None
    reruns: tuple[tuple[Rerun, Measurements | Crash], ...] = ()
    # Of the tensors that were not measured, those that are equal to the reference's.
    unchanged: tuple[str, ...] = ()
    # Those of the rest that could be compared with the reference's, each with its relative change.
    changed: dict[str, float] = field(default_factory=dict)
    served: Served | None = None
    # What the steps met themselves, such as a damaged file, and why they went no further.
    problems: tuple[Problem, ...] = ()
    halted: str | None = None
