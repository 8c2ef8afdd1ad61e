"""Flags that can't work, whatever the weights hold."""

import os
import re
from dataclasses import replace

from quantcheck._checkpoint.files import Checkpoint
from quantcheck._engines.registry import capabilities_of
from quantcheck._errors import QuantcheckError
from quantcheck._options import roles
from quantcheck._options.flags import EngineFlags

# These choose which vLLM runs or where models come from, which quantcheck's own process must know.
_OUR_OWN_VARIABLES = re.compile(
    r"PATH|PYTHON(PATH|HOME)|HF_ENDPOINT|QUANTCHECK_\w+"
    r"|VLLM_(USE_MODELSCOPE|MODEL_REDIRECT_PATH|TEST_FORCE_LOAD_FORMAT)"
)
_GENERATING = {
    "--runner": ("auto", "generate"),
    "--task": ("auto", "generate"),
    "--convert": ("auto", "none"),
}


def require_checkable(flags: EngineFlags) -> None:
    """Refuse what no run could honour, whatever the model and the engine."""
    for name, value in flags.environment:
        if _OUR_OWN_VARIABLES.fullmatch(name) and os.environ.get(name) != value:
            raise QuantcheckError(
                f"{name} must hold for quantcheck itself. Set it before `quantcheck`, and not "
                "among the engine flags."
            )
    for name, values in _GENERATING.items():
        if flags.extra_value(name) not in (None, *values):
            shown = " ".join(EngineFlags(extra=flags.only([name]).extra).shown())
            raise QuantcheckError(
                f"With {shown} the model generates no text, so it can't be checked."
            )
    for argument in flags.arguments:
        # Older releases take a number for --compilation-config.
        if argument.kind == "settings" and argument.name != "--compilation-config":
            flags.extra_object(argument.name)


def require_usable(flags: EngineFlags, engine: str, checkpoint: Checkpoint) -> None:
    """Refuse flags that this engine or checkpoint can't honour."""
    capabilities = capabilities_of(engine)
    if not capabilities.takes_vllm_flags and (argv := _vllm_only_argv(flags)):
        raise QuantcheckError(
            f"{' '.join(argv)} needs vLLM, and the engine is {capabilities.title}."
        )
    heads, ranks = checkpoint.size("num_attention_heads"), flags.tensor_parallel_size
    if heads and ranks and heads % ranks:
        raise QuantcheckError(
            f"--tensor-parallel-size {ranks} does not divide the model's {heads} attention heads."
        )
    may_extend_context = (
        checkpoint.text_config.get("rope_scaling") or flags.extra or flags.environment
    )
    may_extend_context = may_extend_context or "factor" in str(
        checkpoint.text_config.get("rope_parameters")
    )
    if (
        not may_extend_context
        and checkpoint.context
        and (flags.max_model_len or 0) > checkpoint.context
    ):
        raise QuantcheckError(
            f"--max-model-len {flags.max_model_len} is more than the {checkpoint.context:,} "
            f"tokens that {checkpoint.source} can take."
        )
    if not flags.trusts_code and _needs_its_own_code(checkpoint):
        raise QuantcheckError(
            f"{checkpoint.source} brings its own code. If you trust it, pass --trust-remote-code."
        )


def _vllm_only_argv(flags: EngineFlags) -> list[str]:
    """The flags and variables that only vLLM can honour, with secrets masked."""
    rest = replace(
        flags.without(roles.ENGINE_INDEPENDENT),
        dtype=None,
        max_model_len=None,
        trust_remote_code=None,
        environment=tuple(pair for pair in flags.environment if pair[0].startswith("VLLM_")),
    )
    return rest.shown()


def _needs_its_own_code(checkpoint: Checkpoint) -> bool:
    if "AutoConfig" not in str(checkpoint.config.get("auto_map")):
        return False
    from transformers.models.auto.configuration_auto import CONFIG_MAPPING_NAMES

    return str(checkpoint.config.get("model_type")) not in CONFIG_MAPPING_NAMES
