"""A real child process: prewarmed, kept loaded, refusing, and started again after its death."""

import psutil
import pytest

import quantcheck
from quantcheck._runner.process import Child
from zoo import short

OPTIONS = short.KEYWORDS | {"engine": "transformers"}


@pytest.mark.integration
def test_both_models_run_in_prewarmed_children_and_none_is_left(tiny_model, monkeypatch):
    spawn, commands, before = Child._spawn, [], set(psutil.Process().children())

    def noting(child, argv, *rest):
        commands.append(argv)
        return spawn(child, argv, *rest)

    monkeypatch.setattr(Child, "_spawn", noting)
    report = quantcheck.compare(tiny_model(), tiny_model(), no_cache=True, **OPTIONS)
    assert report.logits.kl_mean < 1e-6
    assert [argv[-1] for argv in commands] == ["transformers"] * 2
    assert set(psutil.Process().children()) <= before


@pytest.mark.integration
def test_a_loaded_model_outlives_a_refusal_and_starts_again_after_its_death(tiny_model):
    before = set(psutil.Process().children())
    with quantcheck.explore(tiny_model(), tiny_model(), **OPTIONS) as explorer:
        (engine,) = set(psutil.Process().children()) - before
        with pytest.raises(quantcheck.QuantcheckError, match="no_such_module"):
            explorer.restore("no_such_module")
        assert explorer.restore("layers.0").kl < 1e-6
        assert set(psutil.Process().children()) - before == {engine}
        engine.kill()
        with pytest.raises(quantcheck.QuantcheckError, match=r"failed while .* died: Killed"):
            explorer.restore("layers.0")
        assert explorer.prompt("Why?").kl < 1e-6
    assert set(psutil.Process().children()) <= before
