"""Where the time of one comparison goes."""

import time
from collections import Counter, defaultdict
from itertools import pairwise
from typing import NamedTuple
from unittest.mock import patch

import quantcheck
from quantcheck._runner.engine_process import run_job


class Timed(NamedTuple):
    seconds: float
    # For "record", "compare" and each check with an engine of its own: the seconds of each stage.
    by_task: dict[str, Counter]
    report: quantcheck.Report

    @property
    def stages(self):
        return sum(self.by_task.values(), Counter())


def timed_stages(reference, quantized, **keywords):
    """A `quick` run, with an empty cache unless the keywords say otherwise."""
    seconds = defaultdict(Counter)

    def timing(job, logs, _):
        marks = []
        found = run_job(job, logs, lambda stage, _: marks.append((stage, time.perf_counter())))
        for (stage, start), (_, stop) in pairwise([*marks, ("", time.perf_counter())]):
            seconds[job.check or job.task][stage] += stop - start
        return found

    started, usual = time.perf_counter(), {"preset": "quick", "no_cache": True, "progress": False}
    with patch("quantcheck._runner.engine_runner.run_job", timing):
        report = quantcheck.compare(reference, quantized, **usual | keywords)
    return Timed(time.perf_counter() - started, seconds, report)
