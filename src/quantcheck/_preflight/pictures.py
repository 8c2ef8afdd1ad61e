"""Whether a model is shown pictures."""

from quantcheck._checkpoint.files import Checkpoint, has_processor
from quantcheck._checkpoint.side_parts import VISION, sees, side_part
from quantcheck._options.flags import EngineFlags
from quantcheck._options.presets import Preset
from quantcheck._prompts.illustrated import illustrated
from quantcheck._prompts.rows import Prompt


def with_pictures(
    prompts: list[Prompt],
    preset: Preset,
    model: Checkpoint,
    *flags: EngineFlags,
    streamed: bool = False,
) -> list[Prompt]:
    """As many as the model and all of these flags allow."""
    most = min(it.most_pictures for it in flags)
    why = f"the engine's flags allow {most}"
    if not (sees(model.config) and VISION in map(side_part, model.tensors)):
        most, why = 0, f"{model.source} has no vision tower"
    elif not has_processor(model):
        most, why = 0, f"{model.source} has no files for a processor"
    elif streamed:
        most, why = 0, "a reference that is streamed from disk gives no answer to score"
    return illustrated(prompts, preset, most, why)
