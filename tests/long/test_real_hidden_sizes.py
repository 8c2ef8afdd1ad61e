"""Two random layers as wide as those of released models, in real vLLM."""

import pytest

from zoo import store, tiny
from zoo.command import places, skipped

# name: (architecture, hidden size, intermediate size, heads, key-value heads, head size)
SHAPES = {
    "Llama-3.1-8B": ("llama", 4096, 14336, 32, 8, 128),
    "Qwen2.5-7B": ("qwen2", 3584, 18944, 28, 4, 128),
    "Gemma-2-2B": ("gemma2", 2304, 9216, 8, 4, 256),
}
SIZES = ("hidden_size", "intermediate_size", "num_attention_heads", "num_key_value_heads")


@pytest.mark.parametrize("name", SHAPES)
def test_int4_passes_and_one_zeroed_group_is_found(run, changed, tmp_path, name):
    architecture, *sizes = SHAPES[name]
    shape = dict(zip((*SIZES, "head_dim"), sizes, strict=True))
    shape |= {"num_hidden_layers": 2, "initializer_range": 0.02}
    model = tiny.build(architecture, tmp_path / "model", **shape)
    twin = store.quantize(model, {"w4a16": tmp_path / "twin"})["w4a16"]
    healthy = run(twin, *tiny.ANY_LOSS, reference=model)
    assert (healthy["verdict"], skipped(healthy)) == ("pass", []), healthy["stdout"]

    module = "model.layers.1.mlp.down_proj"
    # 128 columns, the usual group.
    broken = changed(twin, lambda copy: copy.scales(module)[:, 40:44].zero_())
    report = run(broken, *tiny.ANY_LOSS, reference=model)
    assert places(report) == [module], report["stdout"]
