"""One engine run: what the child process is told."""

from pathlib import Path
from typing import Any, Literal

from pydantic import BaseModel

from quantcheck._options.flags import EngineFlags
from quantcheck._options.presets import Preset
from quantcheck._prompts.rows import Prompt
from quantcheck._recording.manifest import Sequence
from quantcheck._runner.process import Startup
from quantcheck._schema.engines import Mode
from quantcheck._schema.measurements import Crash
from quantcheck._schema.report import Model
from quantcheck._schema.tasks import TaskRequest

Task = Literal["record", "compare", "smoke", "check", "follow", "explore"]


class Job(BaseModel):
    task: Task
    engine: str
    on_cpu: bool
    source: str
    folder: Path
    flags: EngineFlags
    preset: Preset
    prompts: list[Prompt] = []
    task_requests: list[TaskRequest] = []
    # For `check`: the check that has this run to itself, and the mode that it needs.
    check: str | None = None
    mode: Mode = "eager"
    # Written by `record`, and read by `compare` and `check`.
    recording: Path | None = None
    # For `compare`: where the files of the reference's processor are.
    reference_folder: Path | None = None
    # For `record`: what the recording says it is of, and whether to use disk offload.
    identity: Model | None = None
    disk_offload: bool = False
    # For `record`: keys of the manifest that earlier runs of the reference measured.
    recorded: dict[str, Any] = {}
    # For `follow`: another model's answers, whose hidden states go to `recording`.
    followed: list[Sequence] = []
    # For a rerun: the flags of the run that it is to explain.
    failed_flags: EngineFlags | None = None
    # For a second try: take the GPU memory that a server would, and leave none for the hooks.
    takes_default_memory: bool = False
    # What must hold for the run that follows, checked before this engine starts.
    next_flags: EngineFlags | None = None
    next_context: int | None = None

    @property
    def startup(self) -> Startup:
        return Startup(
            self.engine,
            disables_compilation=self.on_cpu and self.mode != "compiled",
            is_on_one_machine=self.flags.is_on_one_machine,
            variables=self.flags.environment,
            shares_cores=self.task == "explore",
        )

    def scrubbed(self, text: str) -> str:
        """An engine's text, without the secrets in any flags that it was given."""
        for flags in filter(None, (self.flags, self.next_flags, self.failed_flags)):
            text = flags.scrubbed(text)
        return text


class EngineFailedError(Exception):
    """An engine crashed or hung, and gave no result."""

    def __init__(self, crash: Crash) -> None:
        super().__init__(crash.error)
        self.crash = crash
