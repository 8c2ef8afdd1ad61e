"""A reference twice the size of the memory allowed, against the same one held whole."""

import json
import os

from benchmark.timing import command_cost, table
from zoo import short, store, tiny
from zoo.command import places, quantcheck, skipped
from zoo.editing import Copy

TITLE = "A reference larger than memory"
SHAPE = {
    "hidden_size": 1536,
    "intermediate_size": 6144,
    "num_hidden_layers": 48,
    "num_attention_heads": 12,
    "num_key_value_heads": 4,
    "head_dim": 128,
    "initializer_range": 0.02,
}
FAULT = "model.layers.29.self_attn.k_proj"


def section(scratch, _):
    model = tiny.build("llama", scratch / "model", **SHAPE)
    size = sum(path.stat().st_size for path in model.glob("*.safetensors"))
    copy = Copy(store.quantize(model, {"w8a8": scratch / "w8a8"})["w8a8"])
    copy.multiply(FAULT, 1.5)
    broken, flags, rows = copy.save(scratch / "broken"), short.flags(scratch), []
    for name, allowed in (("All", ""), (f"{size / 2e9:.2f} GB", str(size / 2e9))):
        out, env = scratch / f"recording{allowed}", os.environ | {"QUANTCHECK_MEMORY_GB": allowed}
        spent = command_cost("record", model, "--out", out, *flags, env=env)
        manifest, report = (
            json.loads((out / "recording.json").read_text()),
            quantcheck("compare", out, broken),
        )
        how = manifest["engine"]["name"]
        if manifest["streamed"]:
            how += ", disk offload"
        found = ", ".join(
            map(str, places(report) + [check["name"] + " skipped" for check in skipped(report)])
        )
        stored = sum(path.stat().st_size for path in out.rglob("*"))
        figures = (
            f"{spent.seconds:.0f}",
            f"{spent.mebibytes * 2**20 / 1e9:.2f}",
            f"{stored / 1e9:.2f}",
        )
        rows.append((name, how, *figures, found))
    return [
        f"`record` of a random Llama of {size / 1e9:.2f} GB on three short prompts, with "
        "`QUANTCHECK_MEMORY_GB` as the memory allowed. Then `compare`, in vLLM, of that recording "
        f"and a W8A8 copy whose `{FAULT}` is scaled by 1.5.",
        "",
        *table(
            (
                "Memory allowed",
                "Recorded by",
                "Seconds",
                "Peak GB",
                "Recording, GB",
                "Defects found",
            ),
            rows,
        ),
    ]
