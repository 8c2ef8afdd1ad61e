"""A command's time and peak memory."""

import subprocess
import sys
from typing import NamedTuple

# A child of this process would count the memory that it was forked with.
_MEASURE = """
import os, subprocess, sys, time
started = time.perf_counter()
child = subprocess.Popen(sys.argv[1:], stdout=sys.stderr)
_, status, usage = os.wait4(child.pid, 0)
print(time.perf_counter() - started, usage.ru_maxrss / 1024)
sys.exit(status != 0)
"""


class Cost(NamedTuple):
    seconds: float
    # Of the largest process, counting the pages of files that it has mapped.
    mebibytes: float
    printed: str


def cost(*command, env=None):
    argv = [sys.executable, "-c", _MEASURE, *map(str, command)]
    done = subprocess.run(argv, capture_output=True, text=True, env=env)
    if done.returncode:
        raise RuntimeError(f"{command} failed:\n{done.stderr[-3000:]}")
    return Cost(*map(float, done.stdout.split()), done.stderr)


def command_cost(*argv, env=None):
    return cost(sys.executable, "-m", "quantcheck", *argv, env=env)


def table(header, rows):
    lines = [header, ["---"] * len(header), *rows]
    return ["| " + " | ".join(map(str, cells)) + " |" for cells in lines]


def growth(few, many):
    return f"{few:,.0f} → {many:,.0f} (×{many / few:.2f})"
