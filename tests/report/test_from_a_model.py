"""The token-by-token metrics of real runs, and the notebook."""

import pytest
import torch
import transformers

import quantcheck
from quantcheck._checks.detokenizer import Detokenizer
from quantcheck._report.plotting import NO_DATA
from tests.report import notebook
from tests.report.reports import FIGURES, every_view, opened
from zoo import short
from zoo.store import ROOT, reference

TEXT = short.ROWS[2]["text"]


def test_the_stored_tokens_are_the_models_own(tiny_model, changed, compare_here, tmp_path):
    def one_bad_row(copy):
        copy.tensors["model.layers.2.mlp.down_proj.weight"][77] *= 30

    folders = {"reference": tiny_model(), "quantized": changed(tiny_model(), one_bad_row)}
    report = opened(compare_here(*folders.values()), tmp_path / "report.json")
    scored = report.tokens.query("prompt == 2")
    tokenizer = transformers.AutoTokenizer.from_pretrained(tiny_model())
    ids = tokenizer(TEXT, return_tensors="pt").input_ids
    assert tokenizer.decode(ids[0, 0]) + "".join(scored.token) == TEXT
    assert list(scored.position) == list(range(1, ids.shape[1]))
    for side, folder in folders.items():
        model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.bfloat16)
        with torch.no_grad():
            best = model(ids).logits[0, :-1].float().log_softmax(-1).max(-1)
        probabilities = best.values.exp().tolist()
        assert list(scored[f"probability_{side}"]) == pytest.approx(probabilities, abs=1e-3)
        # Rounding in another order may swap two that nearly tie.
        assert (
            scored[f"top_{side}"] == [tokenizer.decode(index) for index in best.indices]
        ).mean() > 0.85

    layer = report.layer(2)
    assert layer.channels.channel[0] == 77
    assert layer.channels.share[0] > 0.95
    assert "".join(layer.tokens.query("prompt == 2").sort_values("position").token) == TEXT
    assert report.layer(3).tokens.own_error.max() < 0.05 < report.layer(3).tokens.drift.median()


@pytest.mark.usefixtures("compare_here")
def test_a_smoke_report_shows_entropy_and_never_a_kl_of_0(tiny_model, tmp_path):
    report = quantcheck.smoke(tiny_model(), engine="transformers", **short.KEYWORDS)
    views = every_view(report, tmp_path)
    drawn = {name for name in FIGURES if NO_DATA not in views[f"{name} figure"]}
    assert drawn == {"entropy", "peaks"}
    assert report.tokens[["kl", "agrees", "top_reference"]].isna().all(axis=None)
    assert report.tokens[["entropy_quantized", "top_quantized"]].notna().all(axis=None)
    assert "entropy in nats" in views["token view html"]
    assert "There was no reference" in views["md"]


def test_detokenizing_keeps_spaces_and_whole_characters():
    text = "Le café 天空是蓝色的 🦆 , isn't it ?"
    bytewise = transformers.AutoTokenizer.from_pretrained(reference())
    pieces = ["<unk>", "<s>", "</s>", *"▁" + "".join(sorted(set(text) - set(" 🦆")))]
    pieces += [f"<0x{byte:02X}>" for byte in range(256)]
    vocabulary = {piece: index for index, piece in enumerate(pieces)}
    sentencepiece = transformers.LlamaTokenizer(vocab=vocabulary, merges=[])
    for tokenizer, lead in ((bytewise, ""), (sentencepiece, " ")):
        ids = tokenizer.encode(text, add_special_tokens=False)
        texts = Detokenizer(tokenizer).running(ids)
        assert (len(texts), "".join(texts)) == (len(ids), lead + text)
        assert Detokenizer(tokenizer).token(10**6) == "<id 1000000>"


@pytest.mark.integration
def test_the_notebook_runs_from_top_to_bottom(tiny_model, tiny_quantized, tmp_path):
    models = str(tiny_model()), str(tiny_quantized["w4a16"])
    options = short.KEYWORDS | {"engine": "transformers", "progress": True}
    ran = notebook.run(
        tmp_path,
        f"REFERENCE, QUANTIZED = {models!r}",
        f"OPTIONS = {options!r}",
        f"import sys; sys.path.append({str(ROOT)!r})",
        "import pytest, zoo.here; zoo.here.move_in(pytest.MonkeyPatch())",
    )
    notebook.check(ran, tmp_path)
