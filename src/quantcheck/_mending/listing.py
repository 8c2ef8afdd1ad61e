"""The config's list of unquantized modules, brought into line with what is stored."""

import json
import re
from collections import defaultdict
from collections.abc import Collection
from typing import Any

from quantcheck._checkpoint.formats.gptq import Gptq
from quantcheck._lint.survey import Survey
from quantcheck._mending.draft import Draft

_GPTQ_LIST = "modules_in_block_to_quantize"


def relist(draft: Draft, survey: Survey, code: str, widened: Collection[str]) -> None:
    format, key = survey.format, survey.format.exclusion_key
    members = [it for unit in survey.units for it in unit.members]
    wrong = {it.choice.entry for it in members if it.is_quantized and it.choice.entry}
    names = [
        name
        for unit in survey.units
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


def ignore_lists(names: list[str]) -> dict[str, str]:
    """How each quantizer is told to leave these in 16 bits. A layer's experts go by one name."""

    patterns = [re.escape(it) + (r"\..*" if it.endswith(".experts") else "$") for it in names]
    listed = _joined([f"re:{it}" for it in patterns])
    # GPTQModel matches stored names, and vLLM the fused ones, in the config that it exports.
    dynamic = _joined([*(f"-:{it}" for it in patterns), *Gptq("").entries_for(names, None)])
    return {
        "llm-compressor": f"ignore={json.dumps(['lm_head', *listed])}",
        "AutoRound": f"layer_config={json.dumps({it: {'bits': 16} for it in names})}",
        "GPTQModel": f"dynamic={json.dumps({it: {} for it in dynamic})}",
    }


def _joined(patterns: list[str]) -> list[str]:
    """Those that differ only in their layer become one."""
    layers = defaultdict[tuple[str, str], set[str]](set)
    for pattern in patterns:
        before, layer, after = (*re.split(r"(?<=\.)(\d+)(?=\\\.)", pattern, maxsplit=1), "", "")[:3]
        layers[before, after].add(layer)
    return [
        f"{before}({'|'.join(sorted(its, key=int))}){after}" if after else before
        for (before, after), its in layers.items()
    ]


def _once(draft: Draft, code: str, what: str, modules: list[str]) -> None:
    if not draft.is_relisted:
        draft.is_relisted = True
        draft.note(code, what, modules)
