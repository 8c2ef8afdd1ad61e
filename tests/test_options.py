from contextlib import suppress
from dataclasses import replace

from hypothesis import given
from hypothesis import strategies as st

from quantcheck import QuantcheckError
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
    assert flags.for_reference() == EngineFlags(
        dtype="bfloat16", tensor_parallel_size=4, max_model_len=32_768
    )


words = st.sampled_from(
    ["-tp", "--dtype", "--max-model-len", "half", "2", "1k", "-1", "--x=y", "-q"]
)


@given(st.lists(words | st.text(max_size=4), max_size=5))
def test_any_words_are_read_or_refused(argv):
    with suppress(QuantcheckError):
        known = replace(EngineFlags().followed_by(argv), extra=())
        assert EngineFlags().followed_by(known.argv()) == known
