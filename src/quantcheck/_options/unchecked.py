"""What the engine flags ask for and no run can check, so that the verdict is inconclusive."""

from quantcheck._options import roles
from quantcheck._options.flags import EngineFlags
from quantcheck._options.vllm_names import known

# The loaders that read the same safetensors files, and differ only in speed.
_SAME_FILES = ("auto", "hf", "safetensors", "fastsafetensors", "runai_streamer", "instanttensor")


def unchecked(flags: EngineFlags) -> dict[str, str]:
    """Why each check that the flags call for is skipped, by the check's name."""
    reasons = {}
    if lora := _lora_flags(flags):
        reasons["lora"] = (
            f"{' and '.join(lora)} asked for LoRA. Only the base model was checked, and no adapter"
        )
    if formats := _other_formats(flags):
        reasons["load-format"] = (
            f"with {' and '.join(formats)}, vLLM would load other files than the config.json and "
            "safetensors that were checked"
        )
    return reasons


def unchecked_flags(flags: EngineFlags) -> list[str]:
    """The flags behind the skipped checks of `unchecked`."""
    return [*_lora_flags(flags), *_other_formats(flags)]


def withheld_flags(flags: EngineFlags) -> list[str]:
    """The flags that an engine is started without."""
    names = [name for name in flags.names if roles.is_lora(name) or roles.is_deployment(name)]
    if flags.extra_value("--load-format") not in (None, "auto", "hf", "safetensors"):
        # The safetensors loader would refuse another loader's options.
        names.append("--model-loader-extra-config")
    if _other_formats(flags):
        names.append("--config-format")
    return [name for name in names if name in flags.names]


def inert_flags(flags: EngineFlags) -> list[str]:
    """The flags that can't be behind a fault in a run, since its engine does not act on them."""
    served = (name for name in known("server_flags") if name not in roles.CHAT)
    return [*served, *roles.HUB_ACCESS, "--revision", "--served-model-name", *withheld_flags(flags)]


def _lora_flags(flags: EngineFlags) -> list[str]:
    adapters = flags.only(("--lora-modules", "--default-mm-loras")).names
    return ["--enable-lora", *adapters] if flags.is_on("--enable-lora") else adapters


def _other_formats(flags: EngineFlags) -> list[str]:
    """The flags, with their masked values, that make vLLM load other files than were checked."""
    same = {"--load-format": _SAME_FILES, "--config-format": ("auto", "hf")}
    return [
        " ".join(EngineFlags(extra=(name, value)).shown())
        for name, values in same.items()
        if (value := flags.extra_value(name)) and value.lower() not in values
    ]
