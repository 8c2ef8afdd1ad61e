"""How much work a run does."""

from pydantic import BaseModel, ConfigDict

from quantcheck._errors import QuantcheckError

SAMPLING_TEMPERATURE = 0.7


class Preset(BaseModel):
    """The sizes of a run. Recordings store it, so its fields' names are fixed."""

    model_config = ConfigDict(frozen=True)

    name: str
    max_new_tokens: int
    sampled_answers: int
    longest_prompt: int
    replay_tokens: int
    decode_steps: int
    measures_layer_effects: bool = False
    # If not, a processor that would cut an image into tiles is asked for one view of it.
    tiles_pictures: bool = True
    # The limit for an answer whose reasoning is run to its end. With 0, none is.
    reasoning_tokens: int = 0
    checks_recall: bool = False


PRESETS = {
    preset.name: preset
    for preset in (
        Preset(
            name="quick",
            max_new_tokens=40,
            sampled_answers=3,
            longest_prompt=256,
            replay_tokens=320,
            decode_steps=24,
            tiles_pictures=False,
        ),
        Preset(
            name="standard",
            max_new_tokens=128,
            sampled_answers=8,
            longest_prompt=2048,
            replay_tokens=1024,
            decode_steps=96,
            reasoning_tokens=4096,
            checks_recall=True,
        ),
        Preset(
            name="thorough",
            max_new_tokens=256,
            sampled_answers=16,
            longest_prompt=32_000,
            replay_tokens=2048,
            decode_steps=256,
            measures_layer_effects=True,
            reasoning_tokens=16_384,
            checks_recall=True,
        ),
    )
}


def preset_named(name: str, max_new_tokens: int | None = None) -> Preset:
    """The preset of this name, with `--max-new-tokens` applied."""
    if name not in PRESETS:
        raise QuantcheckError(f"Unknown preset {name!r}: choose {', '.join(PRESETS)}.")
    preset = PRESETS[name]
    if max_new_tokens is None:
        return preset
    if max_new_tokens < 1:
        raise QuantcheckError(f"--max-new-tokens must be 1 or more: {max_new_tokens}.")
    steps = min(preset.decode_steps, max_new_tokens)
    return preset.model_copy(update={"max_new_tokens": max_new_tokens, "decode_steps": steps})
