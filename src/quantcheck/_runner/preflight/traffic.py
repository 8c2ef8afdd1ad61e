"""Which of the built-in traffic prompts a model is given."""

from quantcheck._checkpoint.files import Checkpoint
from quantcheck._engines.encoders import Renderings
from quantcheck._errors import UnmeasurableError
from quantcheck._lint.meta_model import quietly
from quantcheck._options.declared import Workload
from quantcheck._options.flags import EngineFlags
from quantcheck._options.presets import Preset
from quantcheck._prompts.rows import Prompt
from quantcheck._prompts.sources import parse_template_kwargs
from quantcheck._prompts.traffic import recall_prompt, supported_traffic


def with_traffic_prompts(
    prompts: list[Prompt], options: Workload, preset: Preset, model: Checkpoint, flags: EngineFlags
) -> list[Prompt]:
    """The built-in prompts, followed by the traffic prompts that the model supports.

    `prompts` have been fitted to the memory. A user's own prompts are left as they are.
    """
    if options.prompts is not None:
        return prompts
    longest = max(prompt.cut_to or 0 for prompt in prompts)
    context = flags.max_model_len or model.context
    kwargs = parse_template_kwargs(options.chat_template_kwargs)
    try:
        with quietly():
            encoder = Renderings(model.folder, flags).encoder
            chats = supported_traffic(encoder, preset, kwargs, context)
            tokens = min(longest, context - 1) if context else longest
            recall = recall_prompt(encoder, tokens) if preset.checks_recall else None
    except UnmeasurableError:
        # The engine's run meets the same obstacle in the other prompts, and reports it.
        return prompts
    fitted = [chat.model_copy(update={"cut_to": longest}) for chat in chats]
    return [*prompts, *fitted, *filter(None, [recall])]
