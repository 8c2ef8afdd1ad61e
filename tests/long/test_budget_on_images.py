"""`repair --max-kl` in vLLM, where only the images are over the budget."""

from zoo import image_loss, tiny


def test_vllm_finds_the_layer_that_the_images_lose_in(quickly, short_flags, run, tmp_path):
    reference, model = image_loss.build(tmp_path, "layer")
    budget = image_loss.budget_between(run(model, *tiny.ANY_LOSS, reference=reference)["logits"])
    flags = ("--out", tmp_path / "out", "--max-kl", budget, *short_flags)
    report = quickly("repair", reference, model, *flags)
    assert (report["exit_code"], report["repair"]["unmended"]) == (0, []), report["stdout"]
    assert {name.split(".")[3] for name in report["repair"]["kept"]} == {"0"}
