"""Which of a checkpoint's tensors are static activation and KV-cache scales."""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

from quantcheck._checkpoint.experts import expert_part
from quantcheck._checks.scales.records import Scaled

_INPUT_LEAVES = ("input_scale", "input_global_scale", "activation_scale")
# By how a name ends. Quark stores the cache's scales as those of k_proj's and v_proj's outputs.
_CACHE_ENDS: dict[str, Scaled] = {
    ".k_scale": "keys",
    ".v_scale": "values",
    ".k_proj.output_scale": "keys",
    ".v_proj.output_scale": "values",
}


class StoredScale(NamedTuple):
    name: str
    # The projection that it is for, or for the cache, the attention block.
    module: str
    scaled: Scaled


def stored_scales(names: Iterable[str]) -> Iterator[StoredScale]:
    for name in names:
        if not name.endswith("scale"):
            continue
        part = expert_part(name)
        module, leaf = (part.module, part.leaf) if part else name.rpartition(".")[::2]
        if leaf in _INPUT_LEAVES:
            yield StoredScale(name, module, "inputs")
        elif end := next((end for end in _CACHE_ENDS if name.endswith(end)), None):
            block = name.removesuffix(end)
            for inner in (".k_proj", ".v_proj", ".attn"):
                block = block.removesuffix(inner)
            yield StoredScale(name, block, _CACHE_ENDS[end])
