"""Workers that share no disk with the driver are sent what others map."""

from quantcheck._checks.logits.same_file import SameFile


def test_an_lm_head_that_is_sent_gives_the_same_figures(
    compare_here, tiny_model, changed, monkeypatch
):
    pair = (
        tiny_model(),
        changed(tiny_model(), lambda copy: copy.tensors["model.norm.weight"].mul_(2)),
    )
    mapped, asked = compare_here(*pair), []
    monkeypatch.setattr(SameFile, "is_here", lambda file: bool(asked.append(file)))
    sent = compare_here(*pair)
    assert asked
    assert sent["prompts"] == mapped["prompts"]
    assert all(prompt["kl_mean"] > 0 for prompt in sent["prompts"])
