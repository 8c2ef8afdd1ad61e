"""What an engine run is given: its prompts, encoded and with their images processed."""

from dataclasses import dataclass, field

from quantcheck._errors import UnmeasurableError
from quantcheck._options.presets import Preset
from quantcheck._prompts.processor import ProcessedPrompt
from quantcheck._prompts.rows import Prompt
from quantcheck._schema.tasks import TaskRequest


@dataclass(slots=True)
class ProcessedImages:
    """By prompt: the images that one processor prepared, and why it failed on the others."""

    prepared: dict[int, ProcessedPrompt] = field(default_factory=dict)
    failed: dict[int, str] = field(default_factory=dict)

    def __bool__(self) -> bool:
        return bool(self.prepared or self.failed)

    def require_all(self) -> None:
        """Raise UnmeasurableError if any prompt's images could not be prepared."""
        for why in self.failed.values():
            raise UnmeasurableError(why)


@dataclass(frozen=True, slots=True)
class Inputs:
    preset: Preset
    prompts: list[Prompt]
    prompt_ids: list[list[int]]
    # By this model's own processor, and in a comparison by the reference's too.
    images: ProcessedImages = field(default_factory=ProcessedImages)
    reference_images: ProcessedImages = field(default_factory=ProcessedImages)
    task_requests: list[TaskRequest] = field(default_factory=list)
