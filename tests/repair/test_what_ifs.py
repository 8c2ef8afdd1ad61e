"""`explore` and the mixed-precision search, on tiny models, with transformers in this process."""

import pytest

import quantcheck
from quantcheck._checkpoint.ignore_lists import entries_in
from zoo import ignore_lists, image_loss, short, tiny

OPTIONS = short.KEYWORDS | {"engine": "transformers"}
pytestmark = pytest.mark.usefixtures("engine_here")


@pytest.mark.parametrize("recipe", ["w4a16", "smoothed", "rotated"])
def test_with_every_layer_restored_it_is_the_reference(tiny_model, tiny_quantized, recipe):
    with quantcheck.explore(tiny_model(), tiny_quantized[recipe], **OPTIONS) as explorer:
        some, every = explorer.restore("layers.0.self_attn.q_proj"), explorer.restore("layers.*")
        assert explorer.restore("layers.0.self_attn.q_proj") == some
    # A rotation also centres the embedding, which is no layer's.
    assert every.kl < (0.35 if recipe == "rotated" else 0.2) * every.kl_before
    assert 0 < some.added_bytes < every.added_bytes
    # vLLM fuses three, and the rotation also changed what v gives to o.
    assert [name.rpartition(".")[2][0] for name in some.modules] == list(
        "qkvo" if recipe == "rotated" else "qkv"
    )


def test_a_prompt_is_followed_through_the_layers(tiny_model, tiny_quantized, changed):
    broken = changed(
        tiny_quantized["w8a16"], lambda copy: copy.multiply("model.layers.1.mlp.down_proj", -30)
    )
    with quantcheck.explore(tiny_model(), broken, **OPTIONS) as explorer:
        view = explorer.prompt([{"role": "user", "content": "<b>Why</b> is the sea salt?"}])
        with pytest.raises(quantcheck.QuantcheckError, match="matches no projection"):
            explorer.restore("layers.99")
        assert explorer.restore("layers.1.mlp").kl < 0.1 * view.kl
    assert view.answers.keys() == {"reference", "quantized"}
    assert view.parts_at == view.errors.groupby("layer").own_error.median().idxmax() == 1
    assert set(view.channels(3).layer) == {1}
    assert view.kl == pytest.approx(view.tokens.kl.mean(), rel=0.01)
    assert "&lt;b&gt;Why" in view._repr_html_()
    with pytest.raises(quantcheck.QuantcheckError, match="closed"):
        explorer.prompt("Again?")


def test_a_budget_is_met_by_what_was_tried(tiny_model, tiny_quantized, tmp_path):
    models = (tiny_model(), tiny_quantized["w4a16"])
    first = quantcheck.compare(*models, **OPTIONS, max_kl=1e6)
    worst = first.prompts.kl_mean.idxmax()
    assert first.prompts.has_layers[worst]
    assert first.prompt(worst).parts_at is not None
    budget = 0.6 * first.logits.kl_mean
    assert "--max-kl" in first.judged(max_kl=budget).findings[0].repair
    card = tmp_path / "card.md"
    report = quantcheck.repair(
        *models, out=tmp_path / "out", max_kl=budget, model_card=card, **OPTIONS
    )
    assert report.exit_code == 0, report
    (step,) = (point for point in report.repair.steps if point.groups == report.repair.groups)
    assert report.logits.kl_mean == pytest.approx(step.kl, rel=0.05)
    added = report.run.quantized.weight_bytes - first.run.quantized.weight_bytes
    assert 0 < report.repair.groups < len(report.repair.ranking)
    assert added == step.added_bytes
    lists = ignore_lists.recipe_of(models[1]).ignore_lists(report.repair.kept)
    assert report.repair.ignore.keys() == lists.keys()
    for tool in ("ModelOpt", "Quark"):
        assert set(entries_in(report.repair.ignore[tool])) == set(entries_in(lists[tool].entries))
    assert len(report.figure("size").data) == 4
    lines = card.read_text().splitlines()
    assert len(lines) <= 25
    assert report.run.quantized.files["model.safetensors"] in card.read_text()
    assert not any("/" in line for line in lines)


def test_a_layer_is_restored_around_its_router(changed, tmp_path):
    model = tiny.build("qwen2_moe", tmp_path / "model", tiny.byte_tokenizer(), vocab_size=512)
    broken = changed(model, lambda copy: copy.multiply("model.layers.1.self_attn.o_proj", 3))
    with quantcheck.explore(model, broken, **OPTIONS) as explorer:
        every = explorer.restore("layers.*")
    assert every.kl < 0.01 * every.kl_before
    assert not [name for name in every.modules if name.endswith("mlp.gate")]


@pytest.fixture
def gemma(tmp_path):
    return tiny.build("gemma3", tmp_path / "gemma", vocab_size=512)


def test_restore_takes_each_ignore_list_that_is_printed(gemma, changed):
    model = changed(gemma, lambda copy: image_loss.in_w4a16(copy, ".*language_model.*_proj"))
    lists = ignore_lists.recipe_of(model).ignore_lists(["language_model.model.layers.1"])
    with quantcheck.explore(gemma, model, **OPTIONS) as explorer:
        wanted = explorer.restore("layers.1")
        assert len(wanted.modules) == 7
        for listed in lists.values():
            assert explorer.restore(str(listed)) == wanted
        assert explorer.restore(lists["ModelOpt"].entries) == wanted
        for entry in ("re:model.layers.9", "re:(", 7):
            with pytest.raises(quantcheck.QuantcheckError):
                explorer.restore(entry)


@pytest.mark.parametrize("place", image_loss.PLACES)
def test_a_budget_is_met_where_only_the_images_are_over_it(tmp_path, place):
    models = image_loss.build(tmp_path, place)
    first = quantcheck.compare(*models, **OPTIONS, max_kl=1e6)
    budget = image_loss.budget_between(first.to_dict()["logits"])
    # Only that place is quantized, so a copy that keeps it in 16 bits may have nothing left.
    gate = {"max_kl": budget, "allow": ["nothing-quantized"]}
    report = quantcheck.repair(*models, out=tmp_path / "out", **gate, **OPTIONS)
    assert (report.exit_code, report.repair.unmended) == (0, []), report
    assert next(kind for kind in report.logits.by_kind if kind.name == "image").kl_mean <= budget
    assert {name.startswith(image_loss.PLACES[place][1]) for name in report.repair.kept} == {True}
