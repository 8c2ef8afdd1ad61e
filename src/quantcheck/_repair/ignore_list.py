"""The config's list of unquantized modules, brought into line with what is stored."""

import json
from collections.abc import Collection
from typing import Any

from quantcheck._lint.module_map import ModuleMap
from quantcheck._repair.patch import CheckpointPatch

_GPTQ_LIST = "modules_in_block_to_quantize"


def relist(
    draft: CheckpointPatch, module_map: ModuleMap, code: str, widened: Collection[str]
) -> None:
    format, key = module_map.format, module_map.format.exclusion_key
    members = [it for unit in module_map.units for it in unit.members]
    wrong = {it.choice.entry for it in members if it.is_quantized and it.choice.entry}
    names = [
        name
        for unit in module_map.units
        if not any(it.is_quantized or "weight_scale" in it.tensors for it in unit.members)
        and any(
            not it.choice.layout.is_plain
            or it.choice.entry in wrong
            or (it.name in widened and not it.choice.entry)
            for it in unit.members
        )
        for name in unit.listed_names
    ]
    entries = format.entries_for(names, None)
    is_unlisted = any(it.is_quantized and it.choice.layout.is_plain for it in members)
    for config in draft.quantization() if key else ():
        old = config.get(key) or type(entries)()
        new: Any
        if isinstance(entries, dict):
            # The first that matches wins.
            new = entries | {it: old[it] for it in old if it not in wrong and it not in entries}
        else:
            new = list(dict.fromkeys([*(it for it in old if it not in wrong), *entries]))
        if new != old:
            config[key] = new
            gone = f" Removed {json.dumps(sorted(wrong))}." * bool(wrong)
            _once(draft, code, f'Made "{key}" list what is stored in 16 bits.{gone}', names)
        elif is_unlisted and config.pop(_GPTQ_LIST, None):
            _once(draft, code, f'Deleted "{_GPTQ_LIST}", which vLLM then works out itself.', [])


def _once(draft: CheckpointPatch, code: str, what: str, modules: list[str]) -> None:
    if not draft.is_relisted:
        draft.is_relisted = True
        draft.note(code, what, modules)
