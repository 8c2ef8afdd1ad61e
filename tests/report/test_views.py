import json
import random
import re
import subprocess
import sys
from types import SimpleNamespace

import pytest
from markdown_it import MarkdownIt

from quantcheck import QuantcheckError, Report, load_report
from quantcheck._checks.layers import tables as layers_tables
from quantcheck._checks.layers.records import LayersRecord
from quantcheck._checks.logits import tables as logits_tables
from quantcheck._checks.logits.records import LogitsRecord
from quantcheck._recording.manifest import Replayed, Sequence
from quantcheck._report.plotting import NO_DATA
from quantcheck._schema.measurements import Records, TokenScores
from quantcheck._schema.report import Results
from tests.report import reports
from tests.report.reports import EXAMPLE, FIGURES, every_view, opened
from zoo.store import ROOT

BROKEN = "model.layers.7.mlp.down_proj"


@pytest.fixture(scope="module")
def example():
    return load_report(EXAMPLE)


def trace(figure, name):
    (found,) = (drawn for drawn in figure.data if drawn.name == name)
    return found


def test_the_frames_agree_with_the_headline_metrics(example):
    tokens, logits = example.tokens, example.logits
    assert len(tokens) == logits.tokens
    assert tokens.kl.mean() == pytest.approx(logits.kl_mean, rel=2e-3)
    assert tokens.agrees.mean() == pytest.approx(logits.top1_agreement)
    assert (tokens.top_reference == tokens.top_quantized)[tokens.agrees].all()
    assert example.layers.own_error.idxmax() == 7
    assert example.modules.set_index("module").error.idxmax() == BROKEN
    first = reports.example()["generations"][0]
    assert example.generations.quantized[0] == first["quantized"]["text"]


def test_a_layer_drills_down_to_its_modules_tokens_and_channels(example):
    layer = example.layer(7)
    assert set(layer.modules.layer) == {7}
    assert layer.tokens.own_error.is_monotonic_decreasing
    assert layer.tokens.own_error.median() == pytest.approx(example.layers.own_error[7], rel=0.02)
    assert 0 < layer.channels.share.sum() <= 1
    assert "layer-diverges" in layer._repr_html_()
    assert "layer-diverges" not in example.layer(8)._repr_html_()


def test_the_figures_point_at_the_defect(example):
    assert list(trace(example.figure("layers"), "defect").x) == [7]
    assert trace(example.figure("heatmap"), "own error").z.mean(axis=1).argmax() == 7
    modules = example.figure("modules")
    assert modules.layout.yaxis.ticktext[trace(modules, "defect").y[0]] == "mlp.down_proj"
    assert sum(trace(example.figure("kl"), "tokens").y) == example.logits.tokens
    first_steps = example.tokens.groupby("prompt").entropy_quantized.first().mean()
    assert trace(example.figure("entropy"), "quantized").y[0] == pytest.approx(
        first_steps, abs=1e-3
    )
    assert list(trace(example.figure("peaks"), "quantized").y) == list(example.layers.absmax)


@pytest.mark.parametrize(
    ("ask", "message"),
    [
        (lambda report: report.figure("layer"), "Choose from size, layers, heatmap"),
        (lambda report: report.layer(30), "layer 30. It has 0 to 29"),
        (lambda report: report.token_view(99), "prompt 99. It has 0 to"),
        (lambda report: report.save_html("/no/such/folder/page.html"), "Can't write"),
    ],
)
def test_asking_for_what_is_not_there_says_what_is(example, ask, message):
    with pytest.raises(QuantcheckError, match=message):
        ask(example)


@pytest.mark.parametrize(
    ("data", "drawn"),
    [
        (
            lambda: json.loads(reports.VERSION_1.read_text()),
            {"layers", "modules", "peaks", "kinds", "positions"},
        ),
        (lambda: reports.bare("lint", "fail", "from-the-future"), set()),
        (lambda: reports.bare("compare", "fail", "engine-crash"), set()),
    ],
    ids=["version 1", "lint", "crashed"],
)
def test_a_report_with_less_in_it_renders_in_every_view(tmp_path, data, drawn):
    report = opened(data(), tmp_path / "report.json")
    views = every_view(report, tmp_path)
    assert {name for name in FIGURES if NO_DATA not in views[f"{name} figure"]} == drawn & {
        *FIGURES
    }
    assert set(re.findall(r'class="qc-plot" id="(\w+)"', views["html"])) == drawn
    for name in ("html", "md", "report html"):
        assert report.findings[0].code in views[name]
    assert "kl" in report.tokens


def test_what_is_not_finite_is_shown_and_never_left_as_a_gap(tmp_path):
    report = opened(reports.not_finite(), tmp_path / "report.json")
    views = every_view(report, tmp_path)
    for name in ("layers", "kl", "entropy", "peaks"):
        assert len(trace(report.figure(name), "not finite").x)
    assert "| Mean KL | not finite |" in views["md"]
    assert views["token view html"].count('class="sx') > 100


def test_each_format_says_what_ran_what_did_not_and_how_to_repeat_it(tmp_path):
    report = opened(reports.with_extras(), tmp_path / "report.json")
    report.save_html(tmp_path / "page")
    report.save_markdown(tmp_path / "text")
    page, text = ((tmp_path / name).read_text("utf-8") for name in ("page", "text"))
    assert text.startswith("## quantcheck: FAIL")
    assert re.search(r"<main[^>]*>\s*(<noscript>.*\s*)?<header class=\"fail\">", page)
    for shown in (page.replace("&#39;", "'"), text):
        for expected in (
            "quantcheck compare org/model 'my model'",
            report.run.reference.revision,
            report.run.device,
            "vision tower",
            "the ranks disagree",
            "the model has no routed experts",
            "2 of 7",
            "9 heads do not divide by 4",
        ):
            assert expected in shown


def test_a_finding_whose_cause_leads_nowhere_is_still_shown(tmp_path):
    data = reports.bare("compare", "fail", "code")
    causes = {"aa": 1, "bb": 0, "cc": 99, "dd": -1, "ee": 0}
    data["findings"] = [
        data["findings"][0] | {"code": code, "caused_by": cause} for code, cause in causes.items()
    ]
    shown = opened(data, tmp_path / "report.json")._repr_html_()
    assert [shown.count(f"<b>{code}</b>") for code in causes] == [1] * 5


def test_hostile_text_stays_text_in_markdown_frames_and_figures(tmp_path):
    views = every_view(opened(reports.hostile(), tmp_path / "report.json"), tmp_path)
    for name, shown in views.items():
        assert not set(shown) & set(reports.CONTROLS), name
        if name.endswith("html") and name != "html":
            assert "<b>x" not in shown, name
            assert "mathjax_ignore" in shown, name
        if name.endswith("figure"):
            labels = json.dumps(json.loads(shown))
            assert not re.search(r"<b>|<img|\$|&amp; |\\u001b", labels), name

    blocks = MarkdownIt("commonmark").enable(["table", "strikethrough"]).parse(views["md"])
    inline = [token for block in blocks for token in block.children or []]
    assert {token.type for token in inline} == {
        "text",
        "code_inline",
        "strong_open",
        "strong_close",
    }
    assert not re.search(r"[<>$@#\[\]*|`\\]|:smile|www\.", "".join(_of_type(inline, "text")))
    assert "".join(_of_type(inline, "code_inline")).count("<b>x</b>$a$</script>") > 30
    for raw in _of_type(blocks, "html_block"):
        assert re.fullmatch(r"<details><summary>[\w -]+</summary>\n|</details>\n", raw)
    assert [fence.count("\n") for fence in _of_type(blocks, "fence")] == [1]


def _of_type(tokens, kind):
    return [token.content for token in tokens if token.type == kind]


def test_columns_that_do_not_line_up_are_a_damaged_report(tmp_path):
    for key, column in (("tokens", "kl"), ("replays", "text")):
        data = reports.example()
        data[key][0][column].pop()
        with pytest.raises(QuantcheckError, match=f"damaged report: {key}.0.*differ in length"):
            opened(data, tmp_path / "report.json")


def test_views_import_only_what_they_use(tmp_path):
    code = f"""
import sys, quantcheck
report = quantcheck.load_report({str(EXAMPLE)!r})
report.save_markdown("report.md")
assert not {{"pandas", "plotly", "jinja2", "numpy"}} & set(sys.modules)
report.save_html("report.html"), report.tokens, report.layer(7).tokens, report._repr_html_()
quantcheck.side_by_side(report, report).save_html("both.html")
assert not {{"torch", "vllm", "transformers"}} & set(sys.modules)
"""
    assert subprocess.run([sys.executable, "-c", code], cwd=tmp_path).returncode == 0


def large_report(layers=80, prompts=100, length=1000, replayed=(683, 683, 682)):
    """A large report, with long tokens that JSON must escape and the `thorough` preset's replay."""
    draw = random.Random(0)

    def series(count):
        return [draw.lognormvariate(-4, 2) for _ in range(count)]

    columns = {name: series(length) for name in ("kl", "entropy_reference", "entropy_quantized")}
    for side in ("reference", "quantized"):
        columns[f"choices_{side}"] = [[0, 0, 0]] * length
        columns[f"probabilities_{side}"] = [[0.6543, 0.1234, 0.0123]] * length
    word = " слово"
    columns |= {"first_position": 1, "text": [word] * length, "agrees": [False] * length}
    errors = dict.fromkeys(range(layers), series(sum(replayed)))
    scored = LogitsRecord.model_construct(
        scores=[TokenScores.model_construct(prompt=index, **columns) for index in range(prompts)],
        spellings={0: word},
    )
    layered = LayersRecord.model_construct(
        replayed_text=[[word] * count for count in replayed],
        token_drift=errors,
        token_own_error=errors,
    )
    manifest = SimpleNamespace(
        replayed=[Replayed(sequence=index, length=count) for index, count in enumerate(replayed)],
        sequences=[Sequence.model_construct(prompt=index) for index in range(prompts)],
    )
    case = SimpleNamespace(of=Records().having(scored, layered).of, manifest=manifest)
    data = reports.example()
    answer = data["generations"][0]["quantized"] | {"text": "word " * length}
    answers = {"sampled": False, "reference": answer, "quantized": answer}
    data |= {
        "layers": [data["layers"][0] | {"layer": index} for index in range(layers)],
        "modules": [
            module | {"layer": index} for index in range(layers) for module in data["modules"][:7]
        ],
        "prompts": [data["prompts"][0] | {"text": "word " * 100}] * prompts,
        "generations": [answers | {"prompt": index} for index in range(prompts)],
        "tokens": logits_tables.tokens(case),
        "replays": layers_tables.replays(case),
    }
    return Report(Results.model_validate(data))


def test_80_layers_and_100_000_tokens_stay_under_20_mb(tmp_path):
    report = large_report()
    report.save(tmp_path / "report.json")
    report.save_html(tmp_path / "report.html")
    assert max(path.stat().st_size for path in tmp_path.iterdir()) < 20e6
    tokens = report.tokens
    assert tokens.kl.count() == 100_000
    with_choices = tokens.top_quantized.notna()
    assert with_choices.sum() == logits_tables.MOST_TOKENS_WITH_CHOICES
    assert tokens.kl[with_choices].min() >= tokens.kl[~with_choices].max()


def test_the_manuals_examples_run(tmp_path, monkeypatch):
    manual = (ROOT / "docs/exploring.md").read_text("utf-8")
    (tmp_path / "reports").symlink_to(ROOT / "reports")
    monkeypatch.chdir(tmp_path)
    exec("\n".join(re.findall(r"(?s)```python\n(.*?)```", manual)), {})
    assert {path.name for path in tmp_path.iterdir()} == {"reports", "report.html", "both.md"}
