"""A reference that is larger than the memory."""

from collections import Counter

import pytest

from quantcheck._checkpoint.files import read_checkpoint
from quantcheck._checkpoint.locate import locate
from quantcheck._engines.discovery import Hardware
from quantcheck._options.flags import EngineFlags
from quantcheck._runner.preflight.placement import Placement, place_reference
from zoo import short, sparse, tiny
from zoo.command import codes, defects

GB = 10**9
TEXTS = [short.ROWS[2], {"text": "A short one."}, {"token_ids": list(range(500, 570))}]


@pytest.fixture
def disk_offload(monkeypatch):
    """A tiny model is nearly all embedding, so no limit on memory would offload it to disk."""

    def start():
        place = Placement("transformers", EngineFlags(dtype="bfloat16"), disk_offload=True)
        monkeypatch.setattr("quantcheck._commands.live_reference.place_reference", lambda *_: place)

    return start


@pytest.mark.parametrize(
    "architecture",
    ["qwen3_moe", *(pytest.param(name, marks=pytest.mark.long) for name in ("gemma2", "qwen3_5"))],
)
def test_disk_offload_measures_what_a_resident_reference_does(
    compare_here, disk_offload, tiny_model, changed, architecture
):
    model, module = tiny_model(architecture), tiny.FAULTY_MODULES[architecture]
    # Only a resident one is shown images.
    model = changed(model, lambda copy: copy.left_out.append("*processor_config.json"))
    broken = changed(model, lambda copy: copy.multiply(module, 2))
    resident = compare_here(model, broken, prompts=TEXTS)
    disk_offload()
    report = compare_here(model, broken, prompts=TEXTS)
    assert (report["run"]["reference"]["streamed"], report["run"]["reference_cached"]) == (
        True,
        False,
    )
    assert [finding["location"]["module"] for finding in defects(report)] == [module]
    assert "disk offload" in report["logits"]["rtn"]["reason"]
    resident["logits"] |= {"kl_floor": None, "rtn": report["logits"]["rtn"]}
    for key in ("logits", "layers", "modules", "checks"):
        assert report[key] == resident[key], key
    assert "reference-placed" in codes(report)


def test_each_layer_is_read_once_for_all_prompts(
    compare_here, disk_offload, tiny_model, monkeypatch
):
    from accelerate.utils.offload import OffloadedWeightsLoader

    reads, read = Counter(), OffloadedWeightsLoader.__getitem__
    monkeypatch.setattr(
        OffloadedWeightsLoader,
        "__getitem__",
        lambda loader, name: reads.update([name]) or read(loader, name),
    )
    disk_offload()
    many = [{"prompt": f"What is {number} squared?"} for number in range(50)]
    report = compare_here(tiny_model(), tiny_model(), prompts=many, max_new_tokens=1)
    assert (report["first_divergent"], report["logits"]["kl_mean"]) == (None, 0)
    assert report["logits"]["kl_answers"] is None
    assert all(generation["reference"] is None for generation in report["generations"])
    # To score, to keep the residual streams, to probe, and for the self-check.
    assert set(reads.values()) == {4}


@pytest.fixture(scope="module")
def seventy_billion(tmp_path_factory):
    config = {
        "model_type": "llama",
        "architectures": ["LlamaForCausalLM"],
        "vocab_size": 128256,
        "hidden_size": 8192,
        "intermediate_size": 28672,
        "num_hidden_layers": 80,
        "num_attention_heads": 64,
        "num_key_value_heads": 8,
    }
    tensors = sparse.quantized(sparse.shapes_of(config), lambda _: None)
    folder = sparse.write(tmp_path_factory.mktemp("large") / "model", config, tensors)
    return read_checkpoint(locate(str(folder)))


@pytest.mark.parametrize(
    ("gpus", "main", "ranks", "expected"),
    [
        (4, 256, 4, ("vllm", (), False)),
        (2, 256, 2, ("vllm", ("--cpu-offload-gb", "10"), False)),
        (1, 256, 1, ("vllm", ("--cpu-offload-gb", "76"), False)),
        (1, 64, 1, ("transformers", (), True)),
        (0, 256, 1, ("vllm", (), False)),
        (0, 64, 1, ("transformers", (), True)),
    ],
)
def test_placement_follows_the_memory(seventy_billion, gpus, main, ranks, expected):
    hardware, flags = (
        Hardware("", (80 * GB,) * gpus, main * GB),
        EngineFlags(tensor_parallel_size=ranks),
    )
    place = place_reference(seventy_billion, flags, "vllm", hardware)
    assert (place.engine, place.flags.extra, place.disk_offload, place.shortage) == (
        *expected,
        None,
    )


def test_there_must_be_room_for_one_layer_and_lm_head(seventy_billion):
    place = place_reference(seventy_billion, EngineFlags(), "vllm", Hardware("", (), 4 * GB))
    assert "can't fit" in place.shortage
