"""Every worker call, with the model on a pretend device."""

import pytest
import torch
from torch.overrides import _pop_mode_temporarily

import quantcheck
from quantcheck._checks.probes.comparison import ProbeComparison
from quantcheck._checks.tasks.capture import target_logprobs
from quantcheck._engines.transformers.engine import TransformersEngine
from quantcheck._hooks.rpc import CALLS
from quantcheck._repair.substitutes import hold_logits, kl_from_held
from tests.hooks.pretend_device import DEVICE, PretendDevice, is_there, put_there
from zoo import short, tiny
from zoo.command import places, skipped


@pytest.fixture
def calls(monkeypatch):
    """Engines hold their model on the device. Gives the calls that they run."""
    made, load, call = set(), TransformersEngine._load, TransformersEngine.call

    def load_there(*arguments):
        # Under the pretence, transformers leaves its buffers uninitialised.
        with _pop_mode_temporarily():
            model = load(*arguments)
        for tensor in (*model.parameters(), *model.buffers()):
            put_there(tensor)
        return model

    def noted(engine, function, arguments):
        made.add(function)
        return call(engine, function, arguments)

    def pretending(method):
        def wrapped(*arguments):
            with PretendDevice():
                return method(*arguments)

        return wrapped

    monkeypatch.setattr(TransformersEngine, "_load", load_there)
    monkeypatch.setattr(TransformersEngine, "call", noted)
    for name in ("__init__", "run", "call"):
        monkeypatch.setattr(TransformersEngine, name, pretending(getattr(TransformersEngine, name)))
    return made


def test_the_pretence_raises_where_a_gpu_would():
    with PretendDevice():
        here, there = torch.ones(3), torch.ones(3, device=DEVICE)
        assert (there[torch.tensor([0, 2])] * torch.tensor(2.0)).device == DEVICE
        assert (there.cpu() + here).is_cpu
        for mistake in (lambda: here + there, lambda: here[there.long()], there.numpy):
            with pytest.raises((RuntimeError, TypeError), match="device"):
                mistake()


def test_no_worker_call_mixes_devices(compare_here, calls, changed, tmp_path, monkeypatch):
    monkeypatch.setattr("quantcheck._checks.logits.same_file.SameFile.is_here", lambda _: False)
    model = tiny.build("qwen2_moe", tmp_path / "model", tiny.byte_tokenizer(), vocab_size=512)
    module = "model.layers.1.self_attn.o_proj"

    def spoil(copy):
        copy.multiply(module, 1.5)
        copy.tensors["model.layers.0.self_attn.k_scale"] = torch.tensor(0.1)

    broken = changed(model, spoil)
    report = compare_here(model, broken, preset="standard")
    assert report["run"]["device"] == DEVICE.type
    assert report["logits"]["rtn"]["reason"].startswith("nothing is quantized")
    assert (places(report), skipped(report)) == ([module], []), report["stdout"]
    with quantcheck.explore(model, broken, engine="transformers", **short.KEYWORDS) as lab:
        assert lab.restore(module).kl < 1e-3
        session = lab._engines["quantized"].worker._session
        session.call_all(hold_logits, rows=[0, 1])
        assert session.call(kl_from_held, rows=[0, 1]) == pytest.approx(0, abs=1e-6)
        assert session.call(target_logprobs, rows=[0, 1], targets=[5, 6]).shape == (2, 2)
    # The rest are for rotations, layers that pass two tensors along, quantized experts, static
    # input scales, images and older recordings.
    assert {call.__name__ for call in set(CALLS.values()) - calls} == {
        "residual_writes",
        "set_conventions",
        "kept_inputs",
        "unapplied",
        "substitute_experts",
        "hold_tower_activations",
        "norm_gain",
    }


def test_only_numbers_leave_the_device_while_it_is_probed(
    compare_here, calls, tmp_path, monkeypatch
):
    model = tiny.build("llama", tmp_path / "model", tiny.byte_tokenizer(), vocab_size=512)
    moved, probes, brought = PretendDevice._moved, ProbeComparison.probes, []

    def noting(func, args, kwargs):
        result = moved(func, args, kwargs)
        if is_there(args[0]) and not is_there(result):
            brought.append(result.numel())
        return result

    def watched(*arguments):
        brought.append(0)
        with monkeypatch.context() as patch:
            patch.setattr(PretendDevice, "_moved", staticmethod(noting))
            return probes(*arguments)

    monkeypatch.setattr(ProbeComparison, "probes", watched)
    assert compare_here(model, model)["verdict"] == "pass"
    assert set(brought) == {0}
