"""Run the `weights` check on two folders, and say whether it named a known place."""

import tempfile
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import NamedTuple

from quantcheck._checkpoint.files import read_checkpoint
from quantcheck._checkpoint.locate import locate
from quantcheck._checkpoint.weightless import WEIGHT_SKETCHES
from quantcheck._checks.weights.comparison import compare_weights
from quantcheck._checks.weights.faults import Verdicts, judge_weights
from quantcheck._checks.weights.findings import weight_problems
from quantcheck._checks.weights.sketches import write_sketches
from quantcheck._schema.problems import Problem

FILES, RECORDING = SOURCES = ("files", "recording")


class Result(NamedTuple):
    matrices: int
    verdicts: Verdicts
    problems: list[Problem]

    @property
    def not_judged(self):
        return {name for names in self.verdicts.not_judged.values() for name in names}

    def modules(self, severity):
        """The modules that the findings of this severity name."""
        problems = (problem for problem in self.problems if problem.severity == severity)
        return {module for problem in problems for module in problem.modules}


def _read(folder):
    return read_checkpoint(locate(str(folder)))


@cache
def _sketched(reference):
    """A reference as a recording holds it, and the folder whose life its sketches share."""
    scratch = tempfile.TemporaryDirectory()
    path = Path(scratch.name, WEIGHT_SKETCHES)
    write_sketches(_read(reference), path, lambda _: None)
    return replace(_read(reference), sketches=path), scratch


def check(reference, quantized, source=FILES):
    """Compare a checkpoint with the reference's files, or with a recording's sketches of them."""
    reference = _read(reference) if source == FILES else _sketched(reference)[0]
    comparison = compare_weights(reference, _read(quantized), lambda _: None)
    verdicts = judge_weights(comparison)
    return Result(len(comparison.matrices), verdicts, weight_problems(verdicts))


def check_copy(reference, copy, sources=SOURCES):
    """Check a checkpoint that is in memory. Return the results by source."""
    with tempfile.TemporaryDirectory() as scratch:
        folder = copy.save(Path(scratch, "copy"))
        return {source: check(reference, folder, source) for source in sources}


def outcome(result, place):
    """One of "named", "warned", "module" (it fails, but not at that row or column) or "missed".

    A row of a smoothed pair's first projection is named if its column in the second is.
    """
    own = [matrix.site for matrix in result.verdicts.judged if matrix.module == place.module]
    faults = [fault for fault in result.verdicts.faults if fault.matrix.module == place.module]
    tied = [fault for fault in result.verdicts.faults if fault.matrix.partner in own]
    if not any(fault.is_defect for fault in (*faults, *tied)):
        return "warned" if faults else "missed"
    is_there = any(_points_to(fault.place, place) for fault in faults) or (tied and not faults)
    return "named" if is_there else "module"


def _points_to(found, place):
    if place.row is None and place.column is None:
        return found is None
    if found is None:
        return False
    span, index = (found.columns, place.column) if place.row is None else (found.rows, place.row)
    return span is not None and any(start <= index < stop for start, stop in span.runs)
