"""Where the reference's weights go when they don't fit the device."""

import math
from dataclasses import dataclass

from quantcheck._checkpoint.auxiliary import auxiliary_part
from quantcheck._checkpoint.files import Checkpoint
from quantcheck._checkpoint.naming import layers_prefix
from quantcheck._engines.discovery import Hardware
from quantcheck._engines.registry import disk_offload_engine
from quantcheck._options import roles
from quantcheck._options.flags import EngineFlags
from quantcheck._runner.preflight import memory

# Weights may take this share of a memory. The rest is for the KV cache, activations and hooks.
_WEIGHT_SHARE = 0.75


@dataclass(frozen=True, slots=True)
class Placement:
    engine: str
    flags: EngineFlags
    # Disk offload: the layers are read from disk one at a time.
    disk_offload: bool = False
    # Why the reference can't run at all.
    shortage: str | None = None


def place_reference(
    checkpoint: Checkpoint, flags: EngineFlags, engine: str, hardware: Hardware
) -> Placement:
    """Put the reference on the device if it fits, else partly in main memory, else on disk."""
    capacity = memory.capacity(checkpoint, flags, engine, hardware)
    needed = memory.loaded_bytes(checkpoint, flags)
    if capacity is None or hardware.main_bytes is None or needed <= _WEIGHT_SHARE * capacity:
        return Placement(engine, flags)
    spill = needed - _WEIGHT_SHARE * capacity
    if memory.reserves_gpus(engine, hardware) and spill <= _WEIGHT_SHARE * hardware.main_bytes:
        # vLLM takes it for each GPU, in GiB.
        offload = ["--cpu-offload-gb", str(math.ceil(spill / checkpoint.ranks(flags) / 2**30))]
        return Placement(engine, flags.followed_by(offload))
    if _resident_bytes(checkpoint) > min([hardware.main_bytes, *hardware.gpu_bytes[:1]]):
        return Placement(
            engine, flags, shortage=memory.shortage(checkpoint, flags, engine, hardware)
        )
    if changing := flags.only((*roles.CONFIG, *roles.GENERATION)).names:
        why = f"the reference does not fit in vLLM here, which {' and '.join(changing)} needs"
        return Placement(engine, flags, shortage=why)
    kept = flags.only(roles.ENGINE_INDEPENDENT)
    offload_flags = EngineFlags(
        dtype=flags.dtype,
        max_model_len=flags.max_model_len,
        trust_remote_code=flags.trust_remote_code,
        extra=kept.extra,
        environment=kept.environment,
        folders=kept.folders,
    )
    return Placement(disk_offload_engine().name, offload_flags, disk_offload=True)


def _resident_bytes(checkpoint: Checkpoint) -> int:
    """What disk offload holds at once: the largest layer, and all that is outside the layers."""
    prefix, outside = layers_prefix(checkpoint) + ".", 0
    layers: dict[str, int] = {}
    for name, tensor in checkpoint.tensors.items():
        size = min(tensor.bytes, 2 * tensor.elements)
        if name.startswith(prefix):
            layer = name.removeprefix(prefix).partition(".")[0]
            layers[layer] = layers.get(layer, 0) + size
        elif not auxiliary_part(name):
            outside += size
    return outside + max(layers.values(), default=0)
