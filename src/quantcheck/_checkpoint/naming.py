"""Sites, spelled as the checkpoint spells its modules."""

import re
from collections import Counter, defaultdict
from functools import cached_property

from quantcheck._checkpoint.auxiliary import INDEXED, MTP_HEAD, auxiliary_part, auxiliary_site
from quantcheck._checkpoint.experts import ExpertPart, expert_part
from quantcheck._checkpoint.files import Checkpoint
from quantcheck._checkpoint.fusion import FUSED_INTO
from quantcheck._checkpoint.headers import TensorInfo
from quantcheck._schema import sites

CACHE_SCALE = re.compile(r"(^|\.)([qkv]|kv|prob)_(scale|zero_point)$|_cache\.scale$")


class Naming:
    def __init__(self, checkpoint: Checkpoint) -> None:
        self._by_module: dict[str, dict[str, TensorInfo]] = defaultdict(dict)
        for name, tensor in checkpoint.tensors.items():
            module, _, leaf = name.rpartition(".")
            self._by_module[module][leaf] = tensor
        self._modules = {
            ".".join(parts[:end])
            for parts in (module.split(".") for module in self._by_module)
            for end in range(1, len(parts) + 1)
        }
        self._layers = layers_prefix(checkpoint)
        self._depth = checkpoint.size("num_hidden_layers")
        self._ends = self._find_ends(checkpoint)
        # By layer, since engines and files call the block around them by different names.
        self._experts: dict[int | None, dict[str, ExpertPart]] = defaultdict(dict)
        for name in checkpoint.tensors:
            if name.startswith(f"{self._layers}.") and (part := expert_part(name)):
                self._experts[sites.layer_of(name[len(self._layers) + 1 :])][name] = part

    def module(self, site: str) -> str:
        """The site's module, or the nearest one above it that the checkpoint has."""
        site = site.removesuffix(sites.INPUT)
        if site in self._ends:
            return self._ends[site]
        if sites.is_auxiliary(site):
            site = site.partition("[")[0]
            while site not in self._side_modules and site.count(".") > 1:
                site = sites.parent_of(site)
            return self._side_modules.get(site) or site.partition(".")[2]
        if name := self._expert_module(site):
            return name
        name = self._in_layer(site)
        while name not in self._modules and name.count(".") > self._layers.count(".") + 1:
            parent, _, last = name.rpartition(".")
            # A block that an engine knows by a shorter or longer name.
            blocks = [it for it in self._blocks[parent] if it.endswith(last) or last.endswith(it)]
            name = f"{parent}.{blocks[0]}" if len(blocks) == 1 else parent
        return name

    def exact(self, site: str) -> str | None:
        """The site's module, if the checkpoint has that very one."""
        if sites.is_auxiliary(site):
            return self._side_modules.get(site.partition("[")[0])
        name = self._ends.get(site) or self._in_layer(site)
        return self._expert_module(site) or (name if name in self._modules else None)

    def whole(self, site: str) -> str:
        """The site as it is stored: one tensor may hold what an engine runs as several parts."""
        site = site.partition("[")[0]
        parent, _, last = site.rpartition(".")
        spellings = (site, f"{parent}.{FUSED_INTO.get(last, last)}")
        return next((it for it in spellings if f"{self._layers}.{it}" in self._modules), site)

    def site(self, module: str) -> str:
        part = self.part_of(module)
        return auxiliary_site(module, part) if part else module.removeprefix(f"{self._layers}.")

    def part_of(self, name: str) -> str | None:
        """As `side_part`. Layers past the last one are a draft head's."""
        layer = sites.layer_of(name.removeprefix(f"{self._layers}."))
        return MTP_HEAD if layer and self._depth and layer >= self._depth else auxiliary_part(name)

    def experts(self, site: str) -> dict[str, ExpertPart]:
        """The routed experts' tensors in a site's layer, by their names."""
        return self._experts.get(sites.layer_of(site), {})

    def tensors(self, site: str) -> dict[str, TensorInfo]:
        """The tensors stored directly under a site's module, by their last name."""
        return self._by_module.get(self.module(site), {})

    def modules_within(self, site: str) -> dict[str, dict[str, TensorInfo]]:
        outer = self.module(site)
        return {name: own for name, own in self._by_module.items() if sites.is_within(name, outer)}

    def _in_layer(self, site: str) -> str:
        site = self.whole(site)
        if f"{self._layers}.{site}" not in self._modules:
            site = sites.respelled(site, self._stored_sites[sites.layer_of(site)]) or site
        return f"{self._layers}.{site}"

    @cached_property
    def _side_modules(self) -> dict[str, str]:
        """Of two spellings with one site, the longer holds the tensors."""
        return {self.site(it): it for it in sorted(self._modules, key=len) if self.part_of(it)}

    @cached_property
    def _stored_sites(self) -> dict[int | None, list[str]]:
        found = defaultdict(list)
        for site in (self.site(it) for it in self._by_module if ".experts." not in it):
            found[sites.layer_of(site)].append(site)
        return found

    @cached_property
    def _blocks(self) -> dict[str, set[str]]:
        """By module: the names of its children that have children."""
        found = defaultdict(set)
        for block in {it.rpartition(".")[0] for it in self._modules}:
            parent, _, name = block.rpartition(".")
            found[parent].add(name)
        return found

    def _expert_module(self, site: str) -> str | None:
        """Experts that are stored stacked have no modules of their own."""
        if not (wanted := sites.expert_of(site)) or not (parts := self.experts(site)):
            return None
        (_, expert, role), first = wanted, next(iter(parts.values()))
        if role is None:
            return first.unit if None in (expert, first.expert) else f"{first.unit}.{expert}"
        roles = (role, "gate_up_proj" if role != "down_proj" else role)
        own = (it for it in parts.values() if it.expert in (expert, None) and it.role in roles)
        return next((it.module for it in own), first.unit)

    def _find_ends(self, checkpoint: Checkpoint) -> dict[str, str]:
        trunk = self._layers.rpartition(".")[0]
        # Loosely, so that a table is still found when the config has its size wrong.
        vocabulary = 0.75 * (checkpoint.size("vocab_size") or 1)
        norms: list[str] = []
        tables: list[str] = []
        heads: list[str] = []
        for module, own in self._by_module.items():
            if self.part_of(module):
                continue
            beside_layers = module.rpartition(".")[0] == trunk
            shapes = [tensor.shape for tensor in own.values()]
            if beside_layers and all(len(shape) == 1 for shape in shapes):
                norms.append(module)
            elif not INDEXED.match(module + ".") and any(
                len(shape) == 2 and max(shape) >= vocabulary for shape in shapes
            ):
                (tables if beside_layers and "head" not in module else heads).append(module)
        # An embedding has its own norm in some models, and a table of positions in others.
        norms.sort(key=lambda module: "emb" in module.rpartition(".")[2])
        tables.sort(key=lambda module: "pos" in module or module.endswith("wpe"))
        return {
            sites.EMBEDDING: next(iter(tables), "embed_tokens"),
            sites.FINAL_NORM: next(iter(norms), "norm"),
            sites.LM_HEAD: next(iter(heads), "lm_head"),
        }


def layers_prefix(checkpoint: Checkpoint) -> str:
    """Of the numbered lists of modules, the language model's: long enough, and heavy."""
    weight: Counter[str] = Counter()
    indices = defaultdict(set)
    for name, tensor in checkpoint.tensors.items():
        if match := INDEXED.match(name):
            weight[match[1]] += tensor.bytes
            indices[match[1]].add(match[2])
    depth = checkpoint.size("num_hidden_layers") or 0

    def likelihood(prefix: str) -> tuple[bool, bool, int]:
        return auxiliary_part(prefix) is None, len(indices[prefix]) >= depth, weight[prefix]

    return max(weight, key=likelihood, default="layers")
