import inspect
from contextlib import suppress
from dataclasses import replace

import pytest
from hypothesis import given
from hypothesis import strategies as st
from typer.main import get_command

import quantcheck
from quantcheck import QuantcheckError
from quantcheck._cli.commands import app
from quantcheck._options.flags import EngineFlags

PASTED = (
    "vllm serve org/model \\\n -tp 4 --max_model_len=32K --dtype half --port 80 --api-key k1 k2"
)


def test_a_pasted_serve_command_is_split_into_ours_and_vllms():
    flags = EngineFlags().followed_by(PASTED)
    assert (flags.tensor_parallel_size, flags.max_model_len, flags.dtype) == (4, 32_768, "half")
    assert flags.extra == ("--port", "80", "--api-key", "k1", "k2")
    assert flags.shown()[-3:] == ["--api-key", "***", "***"]


def test_the_reference_inherits_placement_and_nothing_numeric():
    flags = EngineFlags(kv_cache_dtype="fp8", quantization="awq").followed_by(PASTED)
    assert flags.for_reference() == EngineFlags(tensor_parallel_size=4, max_model_len=32_768)


arguments = st.sampled_from(
    ["-tp", "--dtype", "--max-model-len", "half", "2", "1k", "-1", "--x=y", "-q"]
)


@given(st.lists(arguments | st.text(max_size=4), max_size=5))
def test_any_arguments_are_read_or_refused(argv):
    with suppress(QuantcheckError):
        known = replace(EngineFlags().followed_by(argv), extra=())
        assert EngineFlags().followed_by(known.argv()) == known


def test_the_functions_and_the_commands_take_every_released_option():
    shared = "allow config json engine_args progress tensor_parallel_size trust_remote_code"
    prompts = (
        "preset prompts prompts_split prompts_column chat_template_kwargs max_new_tokens engine"
    )
    pages, budgets = (
        "strict vllm_version html markdown",
        "max_kl max_kl_p99 min_top1 max_perplexity_ratio",
    )
    released = {
        "compare": f"reference quantized {prompts} {pages} {budgets} baseline no_cache ref_args",
        "lint": f"quantized reference headers_only {pages}",
        "smoke": f"quantized {prompts} {pages} model timeout",
        "record": f"reference out {prompts} no_cache ref_args",
    }
    for name, options in released.items():
        wanted = {*options.split(), *shared.split()}
        assert wanted <= set(inspect.signature(getattr(quantcheck, name)).parameters)
        flags = {param.name for param in get_command(app).commands[name].params}
        assert wanted - flags == {"engine_args", "progress"}
    with pytest.raises(TypeError, match="max_lk"):
        quantcheck.compare("a", "b", max_lk=1)
