"""The choice, as each quantizer is told it."""

import json
import re

from compressed_tensors.utils.match import match_name
from hypothesis import given
from hypothesis import strategies as st

from quantcheck._mending.listing import ignore_lists

PATHS = ("self_attn.o_proj", "mlp.down_proj", "mlp.shared_experts.0.down_proj", "mlp.experts")
NAMES = [f"model.layers.{n}.{path}" for n in (1, 2, 11, 21) for path in PATHS]


@given(st.lists(st.sampled_from(NAMES), unique=True))
def test_each_list_matches_the_chosen_modules_and_no_other(kept):
    lists = {tool: json.loads(it.partition("=")[2]) for tool, it in ignore_lists(kept).items()}
    assert list(lists["AutoRound"]) == kept
    assert len(lists["llm-compressor"]) <= 1 + len(PATHS)
    for name in NAMES:
        module = name + ".7.up_proj" * name.endswith("experts")
        assert any(match_name(module, it) for it in lists["llm-compressor"]) == (name in kept)
        assert any(re.match(it[2:], module) for it in lists["GPTQModel"]) == (name in kept)
