"""The dtype that a checkpoint names, and the one that it is served in."""

from typing import Any

from quantcheck._checkpoint.files import Checkpoint, text_config
from quantcheck._checkpoint.headers import WIDE_FLOATS


def serving_dtype(checkpoint: Checkpoint, flag: str | None) -> str:
    """The dtype that vLLM chooses: `--dtype`, else the config's, with float32 as bfloat16."""
    if flag not in (None, "auto"):
        return {"half": "float16", "float": "float32"}.get(str(flag), str(flag))
    named = named_dtype(checkpoint.config)
    if named is None:
        stored = {tensor.dtype for tensor in checkpoint.tensors.values()}
        named = "float16" if stored & WIDE_FLOATS == {"F16"} else None
    return "float16" if named == "float16" else "bfloat16"


def published_dtype(checkpoint: Checkpoint) -> str:
    """The 16-bit dtype that a model was released in, going by its tensors first.

    A model that was trained in float16 may be ruined by bfloat16's three fewer bits.
    """
    has_bf16 = any(tensor.dtype == "BF16" for tensor in checkpoint.tensors.values())
    return "bfloat16" if has_bf16 else serving_dtype(checkpoint, None)


def named_dtype(config: dict[str, Any]) -> str | None:
    """The dtype that a config states, at its top level or in its text config."""
    configs = (config, config.get("thinker_config"), text_config(config))
    named = (
        section.get(key)
        for section in configs
        if isinstance(section, dict)
        for key in ("dtype", "torch_dtype")
    )
    return next((str(name).removeprefix("torch.") for name in named if name), None)
