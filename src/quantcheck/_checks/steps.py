"""What a command hands to the functions in a check's `workflow.py`."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from quantcheck._checkpoint.files import Checkpoint
from quantcheck._checkpoint.hashes import Hashes
from quantcheck._engines.openai.client import Server
from quantcheck._options.flags import EngineFlags
from quantcheck._options.presets import Preset
from quantcheck._progress import OnProgress
from quantcheck._prompts.rows import Prompt
from quantcheck._recording.manifest import Sequence
from quantcheck._recording.store import Recording
from quantcheck._schema.engines import Capabilities, Mode
from quantcheck._schema.measurements import Crash, Measurements

if TYPE_CHECKING:
    from quantcheck._tasks.suite import TaskSuite


@dataclass(frozen=True, slots=True)
class OwnRun:
    """An engine run for one check alone, which calls `run_alone` in its `measure.py`."""

    folder: str
    mode: Mode
    # What the progress bar calls it.
    title: str
    # If None, it runs against the recording.
    prompts: list[Prompt] | None = None


@dataclass(frozen=True, slots=True)
class ReferenceEngine:
    """The reference, before it is recorded."""

    capabilities: Capabilities
    flags: EngineFlags
    preset: Preset
    # A crash ends the command, as it would while recording.
    run: Callable[[OwnRun], Measurements]


@dataclass(frozen=True, slots=True)
class BothModels:
    """Both models' files, in `compare` and in `lint --reference`. No engine is running."""

    quantized: Checkpoint
    # Its weights may be on the Hub, and a recording has none.
    reference: Checkpoint
    on_progress: OnProgress


@dataclass(frozen=True, slots=True)
class FollowUp:
    """Both models, once QUANT's eager run has ended."""

    on_cpu: bool
    preset: Preset
    hashes: Hashes
    quantized: Checkpoint
    run_quantized: Callable[[OwnRun], Measurements | Crash]
    # None without a reference. A recording has the reference's headers, and no weights.
    reference: Checkpoint | None
    # It gives None if the reference's weights are not here, or its engine lacks the mode.
    run_reference: Callable[[OwnRun], Measurements | Crash | None]
    tasks: "TaskSuite | None" = None


@dataclass(frozen=True, slots=True)
class ServerReference:
    """The reference that a server is held to."""

    recording: Recording
    # Where its tokenizer is, and the flags that it is loaded with.
    folder: Path
    flags: EngineFlags
    # Teacher-force it on other sequences, and store its hidden states in a folder. None for a
    # recording.
    follow: Callable[[list[Sequence], Path], None] | None


@dataclass(frozen=True, slots=True)
class ServerRun:
    server: Server
    # None stands for a prompt that the server can't take.
    prompts: list[Prompt | None]
    preset: Preset
    on_progress: OnProgress
    reference: ServerReference | None = None
    tasks: "TaskSuite | None" = None
    soak: int | None = None
