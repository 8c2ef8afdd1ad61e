"""Whether a model is given image prompts."""

from quantcheck._checkpoint.auxiliary import VISION, auxiliary_part, has_vision
from quantcheck._checkpoint.files import Checkpoint, has_processor
from quantcheck._options.flags import EngineFlags
from quantcheck._options.presets import Preset
from quantcheck._prompts.image_prompts import with_image_prompts
from quantcheck._prompts.rows import Prompt


def with_vision_prompts(
    prompts: list[Prompt],
    preset: Preset,
    model: Checkpoint,
    *flags: EngineFlags,
    disk_offload: bool = False,
) -> list[Prompt]:
    """The prompts, with as many images as the model and all of these flags allow."""
    most = min(each.max_images for each in flags)
    why = f"the engine's flags allow {most}"
    if not (has_vision(model.config) and VISION in map(auxiliary_part, model.tensors)):
        most, why = 0, f"{model.source} has no vision tower"
    elif not has_processor(model):
        most, why = 0, f"{model.source} has no files for a processor"
    elif disk_offload:
        most, why = 0, "a reference that is offloaded to disk gives no answer to score"
    return with_image_prompts(prompts, preset, most, why)
