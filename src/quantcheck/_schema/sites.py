"""Names for places in a model that hold across engines and implementations.

A site is `embedding`, `final_norm`, `head` (for `lm_head`), a layer's index (`3`), or the index and
a path inside the layer (`3.self_attn.q_proj`). An auxiliary module goes by its own path, behind
`tower` if it feeds the language model and `tail` if it reads from it. Reports translate sites into
the checkpoint's module names.
"""

import re
from collections.abc import Iterable

EMBEDDING = "embedding"
FINAL_NORM = "final_norm"
LM_HEAD = "head"
TOWER, TAIL = "tower", "tail"
# Appended to a projection's site for what flows into it.
INPUT = ":input"
_BLOCK = re.compile(r".+?\.\d+(?=\.|$)")
_EXPERT = re.compile(r"(\d+\.(?:.+\.)?experts)(?:\.(\d{1,6})(?:\.(\w+))?)?")


def layer_of(site: str) -> int | None:
    index = site.partition(".")[0]
    return int(index) if index.isascii() and index.isdigit() and len(index) < 10 else None


def is_auxiliary(site: str) -> bool:
    """Whether a site is outside the language model, as a vision tower or an MTP head is."""
    return site.startswith((f"{TOWER}.", f"{TAIL}."))


def block_of(site: str) -> str | None:
    """Return the numbered block that an auxiliary site is in."""
    return match[0] if is_auxiliary(site) and (match := _BLOCK.match(site)) else None


def group_of(site: str) -> str:
    """Return a site's layer or block, or else its end of the model or of its tower."""
    return block_of(site) or ".".join(site.split(".")[: 1 + is_auxiliary(site)])


def layer_or_end(site: str) -> str:
    """Return a site's group, with the final norm in that of `lm_head`, which reads it."""
    return LM_HEAD if site == FINAL_NORM else group_of(site)


def path_of(site: str) -> str:
    """The part of a site that repeats from layer to layer."""
    if block := block_of(site):
        return parent_of(block) + site.removeprefix(block)
    return site.partition(".")[2] if layer_of(site) is not None else site


def parent_of(site: str) -> str:
    return site.rpartition(".")[0] or site


def is_within(site: str, outer: str) -> bool:
    return site == outer or site.startswith(outer + ".")


def depth_of(site: str) -> float:
    """Return a site's depth, from towers to tail. Sites in one layer, or in towers, tie."""
    layer = layer_of(site)
    if layer is not None:
        return layer
    depths = {TOWER: -2, EMBEDDING: -1, FINAL_NORM: 1e9, TAIL: 3e9}
    return depths.get(site.removesuffix(INPUT).partition(".")[0], 2e9)


def forward_order(site: str) -> tuple[float, float]:
    """Return a sort key for where no run has shown the order: attention, then the MLP."""
    if is_auxiliary(site):
        # A connector comes after its tower's blocks.
        return depth_of(site), block_of(site) is None
    is_late = any(word in site for word in ("mlp", "moe", "feed_forward", "post_attention"))
    return depth_of(site), 2 * is_late + site.endswith(("o_proj", "out_proj", "down_proj"))


def expert_of(site: str) -> tuple[str, int | None, str | None] | None:
    """Split an expert's site into (experts, index, projection), with None for absent parts."""
    match = _EXPERT.fullmatch(site)
    return (match[1], int(match[2]) if match[2] else None, match[3]) if match else None


def closest_site(site: str, known: Iterable[str]) -> str | None:
    """The one known site that differs from this only by one block around it, or its name."""
    parts = site.split(".")

    def is_alike(other: list[str]) -> bool:
        if (other[0], other[-1]) != (parts[0], parts[-1]):
            return False
        if len(other) == len(parts):
            return sum(map(str.__ne__, other, parts)) == 1
        short, long = sorted((other, parts), key=len)
        return any(long[:index] + long[index + 1 :] == short for index in range(2, len(long) - 1))

    alike = [other for other in known if is_alike(other.split("."))]
    return alike[0] if len(alike) == 1 else None
