"""One cause gives one finding, however many modules it touches."""

import re
from collections import defaultdict
from collections.abc import Callable, Hashable

from quantcheck import _thresholds as thresholds
from quantcheck._checks.case import Case
from quantcheck._schema import sites


def group_sites(
    case: Case, failing: list[str], alike: Callable[[str], Hashable]
) -> list[list[str]]:
    """Group failing sites into findings, in forward order.

    Sites join if `alike` gives them the same key, there are many, and they follow a pattern.
    """
    groups: list[list[str]] = []
    ungrouped = sorted(failing, key=case.order)
    widespread: dict[Hashable, list[str]] = defaultdict(list)
    # The same module in many layers, then many modules of one layer.
    for pattern in (_path_pattern, layer_or_block):
        buckets = defaultdict(list)
        for site in ungrouped:
            buckets[alike(site), pattern(site)].append(site)
        ungrouped = []
        for (likeness, _), members in buckets.items():
            if len(members) <= thresholds.MOST_SEPARATE_PLACES:
                ungrouped += members
            elif pattern is _path_pattern:
                widespread[likeness] += members
            else:
                groups.append(members)
    for site in ungrouped:
        if alike(site) in widespread:
            widespread[alike(site)].append(site)
        else:
            groups.append([site])
    groups = [sorted(group, key=case.order) for group in (*groups, *widespread.values())]
    return sorted(groups, key=lambda group: case.order(group[0]))


def extent(group: list[str]) -> str:
    """Return a sentence about the rest of a group, or "" for a single site."""
    if len(group) == 1:
        return ""
    layers = set(map(layer_or_block, group))
    kinds = list(dict.fromkeys(_path_pattern(site).rpartition(".")[2] for site in group))
    names = ", ".join("experts" if kind == "N" else kind or "layers" for kind in kinds[:7])
    where = "in this layer" if len(layers) == 1 else f"across {len(layers)} layers"
    return f" {len(group) - 1} more fail the same way {where} ({names})."


def _path_pattern(site: str) -> str:
    """Return a site's path within its layer, with each index replaced by N."""
    return re.sub(r"(?<=\.)\d+\b", "N", sites.path_of(site))


def layer_or_block(site: str) -> str | int | None:
    """Return a site's decoder layer, or its block if it is in an auxiliary module."""
    return sites.group_of(site) if sites.is_auxiliary(site) else sites.layer_of(site)
