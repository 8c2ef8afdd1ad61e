"""Where the time of one comparison goes."""

import time
from collections import Counter
from itertools import pairwise
from unittest.mock import patch

import quantcheck
from quantcheck._measure.job import run_job


def timed_stages(reference, quantized, **keywords):
    """A `quick` run with an empty cache: its seconds, and those of each stage that it shows."""
    seconds = Counter()

    def timing(job, logs, _):
        marks = []
        found = run_job(job, logs, lambda stage, _: marks.append((stage, time.perf_counter())))
        for (stage, start), (_, stop) in pairwise([*marks, ("", time.perf_counter())]):
            seconds[stage] += stop - start
        return found

    started = time.perf_counter()
    with patch("quantcheck._workflows.bench.run_job", timing):
        report = quantcheck.compare(
            reference, quantized, preset="quick", no_cache=True, progress=False, **keywords
        )
    report.assert_ok()
    return time.perf_counter() - started, seconds
