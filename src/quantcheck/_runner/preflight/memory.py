"""Whether a model can fit, and how long a prompt can be beside it."""

from dataclasses import replace

from quantcheck._checkpoint.files import Checkpoint
from quantcheck._engines.discovery import Hardware
from quantcheck._engines.registry import capabilities_of
from quantcheck._options.flags import EngineFlags
from quantcheck._prompts.rows import Prompt

# Of what the weights leave free, the share that one sequence's KV cache may take.
_CACHE_SHARE = 0.25
_SHORTEST_LONG_PROMPT = 256
# Of the memory: what two models' weights may take at once, and what their engines may.
_WEIGHTS_SHARE, _BOTH_SHARE = 0.5, 0.8
_Model = tuple[Checkpoint, EngineFlags]
_OFFLOADING_FLAGS = ("--cpu-offload-gb", "--offload-group-size", "--distributed-executor-backend")


def shortage(
    checkpoint: Checkpoint, flags: EngineFlags, engine: str, hardware: Hardware
) -> str | None:
    """A message if the weights alone exceed the memory. Anything closer is the engine's call."""
    room, needed = capacity(checkpoint, flags, engine, hardware), loaded_bytes(checkpoint, flags)
    if room is None or needed <= room:
        return None
    if reserves_gpus(engine, hardware):
        where = "GPU memory"
        advice = "Raise --tensor-parallel-size, or pass --cpu-offload-gb to vLLM."
    else:
        where, advice = "memory", "Use a larger machine."
    return (
        f"{checkpoint.source} can't fit: its weights take {needed / 2**30:,.1f} GiB, and there is "
        f"{room / 2**30:,.1f} GiB of {where}. {advice}"
    )


def fit_prompts(
    prompts: list[Prompt],
    checkpoint: Checkpoint,
    flags: EngineFlags,
    engine: str,
    hardware: Hardware,
    *,
    disk_offload: bool = False,
) -> list[Prompt]:
    """The prompts, with the built-in ones' length halved until the longest one's KV cache fits."""
    whole, longest = (
        capacity(checkpoint, flags, engine, hardware),
        max(prompt.cut_to or 0 for prompt in prompts),
    )
    if whole is not None:
        # A reference on disk keeps no KV cache, but QUANT will, beside weights a quarter the size.
        room = _CACHE_SHARE * (whole - loaded_bytes(checkpoint, flags) / (4 if disk_offload else 1))
        while longest > _SHORTEST_LONG_PROMPT and longest * checkpoint.kv_bytes_per_token > room:
            longest //= 2
    return [
        prompt.model_copy(update={"cut_to": longest}) if prompt.is_builtin else prompt
        for prompt in prompts
    ]


def side_by_side(models: list[_Model], engine: str, hardware: Hardware) -> list[_Model]:
    """The models, with flags under which all can be loaded at once. Empty if they can't be."""
    sizes = [loaded_bytes(*model) for model in models]
    rooms = [capacity(*model, engine, hardware) for model in models]
    if None in rooms or sum(sizes) > _WEIGHTS_SHARE * min(room or 0 for room in rooms):
        return []
    if not reserves_gpus(engine, hardware):
        return models
    # Each has its weights, and an equal part of what is left.
    shares = [size / (room or 1) for size, room in zip(sizes, rooms, strict=True)]
    spare = (_BOTH_SHARE - sum(shares)) / len(models)
    return [
        (checkpoint, replace(flags, gpu_memory_utilization=round(share + spare, 3)))
        for (checkpoint, flags), share in zip(models, shares, strict=True)
    ]


def reserves_gpus(engine: str, hardware: Hardware) -> bool:
    """Whether the weights must fit in the share of its ranks' GPUs that the engine reserves."""
    return bool(hardware.gpu_bytes) and capabilities_of(engine).reserves_gpu_memory


def loaded_bytes(checkpoint: Checkpoint, flags: EngineFlags) -> int:
    """A lower bound on the loaded weights' size.

    Float32 is cast to 16 bits on loading, and online quantization may go down to 4.
    """
    most = 0.5 if flags.quantization else 2
    return int(
        sum(min(tensor.bytes, most * tensor.elements) for tensor in checkpoint.tensors.values())
    )


def capacity(
    checkpoint: Checkpoint, flags: EngineFlags, engine: str, hardware: Hardware
) -> int | None:
    """The bytes of memory that the weights can go in. None if that is not known."""
    if hardware.main_bytes is None or any(map(flags.extra_value, _OFFLOADING_FLAGS)):
        return None
    if not reserves_gpus(engine, hardware):
        return hardware.main_bytes + sum(hardware.gpu_bytes)
    # More ranks than GPUs means other machines.
    ranks = checkpoint.ranks(flags)
    return sum(hardware.gpu_bytes[:ranks]) if ranks <= len(hardware.gpu_bytes) else None
