"""What a check declares in its folder's `__init__.py`, and the functions that it may define.

Every file and function is optional. The registry imports a file only where it is needed.

`records.py`    The records of what it measures, held in `Measurements.of(...)`.
`capture.py`    What runs in each of the engine's workers.
`measure.py`    What runs in the driver, in order of `depends_on`. Each takes a `Session`.
    record(session)            On the reference: fill the recording.
    during_scoring(session)    On the reference: a `Listener` to share the scoring pass.
    repeat(session)            On the reference, if its engine is inexact: its errors against its
                               own recording, by the check's name and then by site.
    compare(session)           On QUANT, against the recording.
    explain(session)           On QUANT, after every `compare`.
    smoke(session)             On QUANT, with no reference.
    run_alone(session)         In an engine run that `workflow.py` asked for.
`workflow.py`   What runs in the command's own process. `steps.py` has the arguments.
    before_recording(reference)             Keys to add to the recording's manifest.
    export(checkpoint, folder, on_progress) Add to the folder that `record` writes.
    read_files(evidence, files)             Evidence with more in it, from both models' files.
    follow_up(evidence, run)                Evidence with more in it, after QUANT's eager run.
    on_server(run)                          Send requests to a server.
`rules.py`      Pure functions of the evidence, with no torch and no engine.
    was_measured(case)                 Whether there is data behind a claim that the check ran.
    defects(case, earlier)             Root causes, in order of `depends_on`.
    assess(case, defects)              An `Assessment` of one engine run, reruns included.
    conclude(evidence, case, so_far)   An `Assessment` once reruns are weighed, with the tables.
    assess_files(evidence, so_far)     An `Assessment` of what the command's own process measured.
    assess_server(evidence)            An `Assessment` of a server's replies.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from quantcheck._schema.codes import Code

if TYPE_CHECKING:
    from quantcheck._checks.evidence import Evidence


@dataclass(frozen=True, slots=True)
class CheckSpec:
    # Its row in the report's `checks`. None if its results count toward other checks' rows.
    name: str | None = None
    # The folders whose results it reads, or that must run before it.
    depends_on: tuple[str, ...] = ()
    # The finding codes that it raises.
    codes: Mapping[str, Code] = field(default_factory=dict)
    # The commands in which it must run. In the others it is not applicable.
    commands: tuple[str, ...] = ("compare",)
    runs_on_servers: bool = False
    needs_engine: bool = True
    # If given, a report has its row only where this holds, or where it gave a result.
    applies: "Callable[[Evidence], bool] | None" = None
    # For a saved report that read the files with a reference, before this check existed.
    note_if_absent: str | None = None
    # More rows, which a report has only where it gave a result for them.
    other_names: tuple[str, ...] = ()
