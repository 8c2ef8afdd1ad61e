"""Flags that can't work, whatever the weights hold."""

from dataclasses import replace

from quantcheck._checkpoint.files import Checkpoint
from quantcheck._engines.discovery import installed_vllm
from quantcheck._errors import QuantcheckError
from quantcheck._options.flags import EngineFlags, EngineName

# In this release's CPU build, the experts' kernel ignores their placement and reads out of bounds.
_NO_EXPERT_PARALLELISM_ON_CPU = (0, 32)


def require_usable(
    flags: EngineFlags, engine: EngineName, checkpoint: Checkpoint, *, on_cpu: bool
) -> None:
    rest = replace(flags, dtype=None, max_model_len=None, trust_remote_code=None).shown()
    if engine == "transformers" and rest:
        raise QuantcheckError(f"{' '.join(rest)} needs vLLM, and the engine is transformers.")
    heads, ranks = checkpoint.size("num_attention_heads"), flags.tensor_parallel_size
    if heads and ranks and heads % ranks:
        raise QuantcheckError(
            f"--tensor-parallel-size {ranks} does not divide the model's {heads} attention heads."
        )
    splits_experts = flags.enable_expert_parallel and (ranks or 1) > 1
    if on_cpu and splits_experts and installed_vllm() == _NO_EXPERT_PARALLELISM_ON_CPU:
        raise QuantcheckError(
            "--enable-expert-parallel crashes vLLM's CPU build whatever the checkpoint. Run it on "
            "GPUs, or ask `quantcheck lint` whether the files allow it."
        )
    stretched = checkpoint.text_config.get("rope_scaling") or flags.extra
    stretched = stretched or "factor" in str(checkpoint.text_config.get("rope_parameters"))
    if not stretched and checkpoint.context and (flags.max_model_len or 0) > checkpoint.context:
        raise QuantcheckError(
            f"--max-model-len {flags.max_model_len} is more than the {checkpoint.context:,} "
            f"tokens that {checkpoint.source} can take."
        )
    if not flags.trusts_code and _needs_its_own_code(checkpoint):
        raise QuantcheckError(
            f"{checkpoint.source} brings its own code. If you trust it, pass --trust-remote-code."
        )


def _needs_its_own_code(checkpoint: Checkpoint) -> bool:
    if "AutoConfig" not in str(checkpoint.config.get("auto_map")):
        return False
    from transformers.models.auto.configuration_auto import CONFIG_MAPPING_NAMES

    return str(checkpoint.config.get("model_type")) not in CONFIG_MAPPING_NAMES
