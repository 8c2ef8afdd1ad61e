"""What an engine run is given: its prompts, encoded and with their images processed."""

from dataclasses import dataclass, field

from quantcheck._errors import UnmeasurableError
from quantcheck._options.presets import Preset
from quantcheck._prompts.processor import ProcessedPrompt
from quantcheck._prompts.rows import Prompt


@dataclass(slots=True)
class ProcessedImages:
    """By prompt: the pictures that one processor could prepare, and why it could not the rest."""

    prepared: dict[int, ProcessedPrompt] = field(default_factory=dict)
    failed: dict[int, str] = field(default_factory=dict)

    def __bool__(self) -> bool:
        return bool(self.prepared or self.failed)

    def require_whole(self) -> None:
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
