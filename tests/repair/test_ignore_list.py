"""The modules that stay in 16 bits, as each quantizer is told them."""

import re
from fnmatch import fnmatchcase

import pytest
import torch
from compressed_tensors.utils.match import match_name
from hypothesis import given
from hypothesis import strategies as st

from quantcheck import QuantcheckError
from quantcheck._checkpoint.ignore_lists import Recipe, entries_in, matcher
from zoo import ignore_lists, tiny
from zoo.editing import Copy

PATHS = ("self_attn.o_proj", "mlp.gate", "mlp.gate_proj", "mlp.shared.0.gate", "mlp.experts")
TRUNKS = {"language_model.model": "model.language_model", "vision_tower": "model.vision_tower"}
# Stored name: module name.
NAMES = {
    f"{stored}.layers.{layer}.{path}": f"{loaded}.layers.{layer}.{path}"
    for stored, loaded in TRUNKS.items()
    for layer in (1, 11, 21)
    for path in PATHS
} | {"language_model.lm_head": "lm_head"}
# How each tool holds an entry to a projection's name.
MATCHES = {
    "llm-compressor": match_name,
    "AutoRound": lambda name, entry: re.search(re.sub(r"\.(?!\*)", r"\\.", entry), name),
    "GPTQModel": lambda name, entry: re.match(entry[2:], name),
    "ModelOpt": lambda name, entry: fnmatchcase(
        f"{name}.weight_quantizer", entry["quantizer_name"]
    ),
    "Quark": fnmatchcase,
}
SUBSETS = st.sets(st.sampled_from(list(NAMES)))


def recipe(unquantized, **more):
    quantized = tuple(name for name in NAMES if name not in unquantized)
    return Recipe(None, quantized, tuple(sorted(unquantized)), NAMES, **more)


def projection(name):
    return f"{name}.0.down_proj" if name.endswith("experts") else name


@given(SUBSETS, SUBSETS, st.booleans())
def test_each_list_matches_the_old_and_the_new_modules_and_no_other(old, new, has_cache):
    for tool, listed in recipe(old, has_quantized_cache=has_cache).ignore_lists(new).items():
        for stored, name in NAMES.items():
            matched = any(MATCHES[tool](projection(name), entry) for entry in listed.entries)
            assert matched == (stored in old | new), (tool, name)


@given(SUBSETS)
def test_each_list_is_read_back_as_text_and_as_objects(kept):
    for tool, listed in recipe(kept).ignore_lists().items():
        entries = entries_in(str(listed))
        assert entries == entries_in(listed.entries)
        matchers = list(map(matcher, entries))
        for stored, name in NAMES.items():
            assert any(matches(projection(name)) for matches in matchers) == (stored in kept), tool


@given(SUBSETS)
def test_auto_rounds_list_holds_for_stored_names_too(kept):
    entries = recipe(kept).ignore_lists()["AutoRound"].entries
    for name in NAMES:
        assert any(MATCHES["AutoRound"](projection(name), key) for key in entries) == (name in kept)


def test_vllm_finds_fused_names_in_the_rules_that_gptqmodel_exports():
    shards = [f"model.layers.{layer}.self_attn.{x}_proj" for layer in (1, 11) for x in "qkvo"]
    experts = [f"model.layers.1.mlp.{name}" for name in ("experts", "shared_expert.down_proj")]
    rules = Recipe(quantized=(*shards, *experts)).ignore_lists([*shards[:3], experts[0]])[
        "GPTQModel"
    ]
    for name in ("1.self_attn.qkv_proj", "1.mlp.experts", "11.self_attn.qkv_proj"):
        matched = any(re.match(rule[2:], f"model.layers.{name}") for rule in rules.entries)
        assert matched == name.startswith("1.")


def test_modelopt_keeps_the_kv_cache_quantized_in_a_layer_that_is_kept():
    listed = recipe(set(), has_quantized_cache=True).ignore_lists(["language_model.model.layers.1"])
    cache = "model.language_model.layers.1.self_attn.k_bmm_quantizer"
    assert listed["ModelOpt"].entries
    assert not any(
        fnmatchcase(cache, rule["quantizer_name"]) for rule in listed["ModelOpt"].entries
    )


@pytest.mark.parametrize(
    ("family", "quantized", "kept", "entries"),
    [
        (
            "gemma3",
            "language_model.*_proj",
            "language_model.model.layers.1",
            [r"re:model\.vision_tower\..*", r"re:model\.language_model\.layers\.(1)\..*"],
        ),
        (
            "mixtral",
            r".*(_proj|w\d)",
            "model.layers.1.block_sparse_moe.experts",
            [r"re:model\.layers\.[0-9]+\.mlp\.gate$", r"re:model\.layers\.(1)\.mlp\..*"],
        ),
    ],
)
def test_a_list_has_module_names_and_what_is_in_16_bits_already(
    tmp_path, changed, family, quantized, kept, entries
):
    model = tiny.build(family, tmp_path / "model", tiny.byte_tokenizer(), vocab_size=512)
    found = ignore_lists.recipe_of(changed(model, lambda copy: copy.in_int8(quantized)))
    assert found.ignore_lists([kept])["llm-compressor"].entries == ["lm_head", *entries]


@given(st.text(alphabet='re:-^[]{}"(),=*.\\1 ', max_size=12))
def test_any_text_is_read_or_refused(text):
    try:
        matched = [matcher(entry)("model.layers.1.mlp") for entry in entries_in(text)]
    except QuantcheckError as error:
        assert "restore" in str(error)
    else:
        assert set(matched) <= {False, True}


def test_an_mtp_head_that_the_list_forgets_is_added_to_it(one_round, tmp_path, changed):
    def with_an_mtp_head(copy):
        copy.in_int8(".*_proj")
        copy.tensors["mtp.layers.0.mlp.down_proj.weight"] = torch.ones(128, 256).bfloat16()

    model = tiny.build("llama", tmp_path / "model", tiny.byte_tokenizer(), vocab_size=512)
    flags = ["--speculative-config", '{"method": "mtp", "num_speculative_tokens": 1}']
    out, _, refused = one_round(changed(model, with_an_mtp_head), engine_args=flags)
    assert (Copy(out).quantization["ignore"][1:], refused) == (["mtp.layers.0.mlp.down_proj"], {})
    assert r"re:mtp\..*" in ignore_lists.recipe_of(out).ignore_lists()["llm-compressor"].entries
