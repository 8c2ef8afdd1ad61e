"""Workers that share no disk with the driver are sent what others map."""

from quantcheck._checks.logits.same_file import SameFile


def test_a_head_that_is_sent_gives_the_same_figures(compare_here, tiny_model, changed, monkeypatch):
    pair = tiny_model(), changed(tiny_model(), lambda it: it.tensors["model.norm.weight"].mul_(2))
    mapped, asked = compare_here(*pair), []
    monkeypatch.setattr(SameFile, "is_here", lambda it: bool(asked.append(it)))
    sent = compare_here(*pair)
    assert asked
    assert sent["prompts"] == mapped["prompts"]
    assert all(it["kl_mean"] > 0 for it in sent["prompts"])
