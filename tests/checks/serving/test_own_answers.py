"""`compare REF URL`, against scripted servers that have a tiny model behind them."""

import copy
import json
import math
from functools import cache

import pytest
import torch
import transformers

import quantcheck
from quantcheck._checks.serving import SERVING_CHECKS
from quantcheck._errors import NoReferenceError
from tests.checks.serving.model_server import SPELLINGS, ModelServer
from zoo import here, store, tiny

pytestmark = pytest.mark.engine
# The noise at which the tiny model's KL is about that of a small real one in int4.
LOSSY = 0.06
KEYWORDS = {
    "prompts": ["Why?", "Tell me more.", "Где ты?", "你好"],
    "preset": "quick",
    "max_new_tokens": 32,
    "engine": "transformers",
    "progress": False,
}


@cache
def with_noise(model, size, seed):
    """A copy whose projections are off by this share of their size, as rounding leaves them."""
    noisy, generator = copy.deepcopy(model), torch.Generator().manual_seed(seed)
    for name, weight in noisy.named_parameters():
        if name.endswith("proj.weight"):
            weight.data += size * weight.std() * torch.randn(weight.shape, generator=generator)
    return noisy


def recorded(folder, *, writes_ascii):
    """Save and record a model about as peaked as a trained one. Return folder, model, tokenizer."""
    tokenizer = tiny.byte_tokenizer()
    model = tiny.model("llama", vocab_size=len(tokenizer), num_hidden_layers=2)
    model.model.norm.weight.data *= 4 / model(torch.arange(99)[None]).logits.std()
    if writes_ascii:
        texts = tokenizer.batch_decode([[token] for token in range(len(tokenizer))])
        model.lm_head.weight.data[[not (len(t) == 1 and " " <= t <= "~") for t in texts]] = 0
    model.save_pretrained(folder / "model")
    tokenizer.save_pretrained(folder / "model")
    with pytest.MonkeyPatch.context() as patch:
        here.move_in(patch)
        quantcheck.record(folder / "model", out=folder / "recording", **KEYWORDS)
    return folder, model.float(), tokenizer


@pytest.fixture(scope="module")
def served(tmp_path_factory):
    return recorded(tmp_path_factory.mktemp("ascii"), writes_ascii=True)


@pytest.fixture(scope="module")
def any_bytes(tmp_path_factory):
    """A model that writes parts of characters about half of the time."""
    return recorded(tmp_path_factory.mktemp("bytes"), writes_ascii=False)


@pytest.fixture
def compare(served, server, engine_here, monkeypatch):
    """`compare` against a ModelServer with the given settings. No serving check is run."""
    monkeypatch.setattr("quantcheck._checks.serving.workflow.check_conditions", lambda *_: None)

    def run(reference="model", change=lambda reply: reply, options=None, files=served, **settings):
        folder, model, tokenizer = files
        answer = ModelServer(**{"model": model, "tokenizer": tokenizer} | settings)
        url = server(lambda request: (200, change(answer(request)[1])))
        options = KEYWORDS | {"allow": list(SERVING_CHECKS)} | (options or {})
        return quantcheck.compare(folder / reference, url, **options)

    return run


def outcome(report):
    return report.verdict, [f.code for f in report.findings if f.caused_by is None]


def status(report, name):
    return next(check.status for check in report.checks if check.name == name)


BOTH = pytest.mark.parametrize("reference", ["model", "recording"])


@BOTH
@pytest.mark.parametrize("chat_logprobs", [True, False])
def test_a_lossy_server_is_held_to_its_own_loss(compare, served, reference, chat_logprobs):
    lossy = with_noise(served[1], LOSSY, seed=1)
    report = compare(reference, model=lossy, chat_logprobs=chat_logprobs, options={"max_kl": 1})
    assert outcome(report) == ("pass", []), report
    assert report.logits.kl_mean > 0.1
    assert report.to_dict()["server"]["same_answers"] == 0
    assert status(report, "answers") == "ran"


@BOTH
@pytest.mark.parametrize("chat_logprobs", [True, False])
def test_other_weights_behind_the_chat_route_fail(compare, served, reference, chat_logprobs):
    other = with_noise(served[1], 1.5 * LOSSY, seed=2)
    report = compare(reference, chat_model=lambda _: other, chat_logprobs=chat_logprobs)
    assert outcome(report) == ("fail", ["answers-diverge"]), report
    assert report.logits.kl_mean < 0.01


@BOTH
@pytest.mark.parametrize("fault", ["weights", "sampler"])
def test_answers_that_go_wrong_after_16_tokens_fail(compare, served, reference, fault):
    other = with_noise(served[1], 1.5 * LOSSY, seed=2)
    settings = {
        "weights": {"chat_model": lambda count: served[1] if count < 16 else other},
        "sampler": {
            "choose": lambda logits, count: int(logits.topk(1 if count < 16 else 3)[1][-1])
        },
    }
    report = compare(reference, **settings[fault])
    assert outcome(report) == ("fail", ["answers-diverge"]), report
    assert report.findings[0].evidence["from_token"] == 16


def cut_text(reply):
    if message := reply["choices"][0].get("message"):
        message["content"] = message["content"][:2]
    return reply


def at_limit(reply):
    reply["choices"][0]["finish_reason"] = "length"
    return reply


def after_two(token):
    return lambda logits, count: int(logits.argmax()) if count < 2 else token


@pytest.mark.parametrize(
    ("reference", "settings"),
    [
        ("model", {"choose": after_two(2)}),
        ("recording", {"choose": after_two(None)}),
        ("recording", {"choose": after_two(None), "change": at_limit}),
        ("model", {"choose": after_two(None), "chat_logprobs": False, "scoring": None}),
        ("recording", {"change": cut_text}),
    ],
    ids=[
        "on a stop token",
        "on none",
        "as if at the limit",
        "without logprobs",
        "in its text alone",
    ],
)
def test_answers_that_stop_after_2_tokens_fail(compare, reference, settings):
    report = compare(reference, **settings)
    assert ("stops-early", "fail") in [(f.code, f.severity) for f in report.findings], report


def test_a_server_that_can_only_sample_is_not_held_to_greedy_choices(compare):
    def sample(logits, count):
        generator = torch.Generator().manual_seed(count)
        return int(torch.multinomial(logits.softmax(-1), 1, generator=generator))

    assert outcome(compare(choose=sample, refuses="temperature")) == ("pass", [])
    assert outcome(compare("recording", choose=sample)) == ("fail", ["answers-diverge"])


@pytest.mark.parametrize("is_cut", [False, True])
def test_an_answer_with_parsed_reasoning_is_scored_by_its_tokens(compare, is_cut):
    def parse(reply):
        if message := reply["choices"][0].get("message"):
            content = message["content"]
            message.update(reasoning=content[:9], content=content[9 : 12 if is_cut else None])
            reply["choices"][0]["finish_reason"] = "stop"
        return reply

    report = compare("recording", change=parse)
    assert status(report, "answers") == ("skipped" if is_cut else "ran"), report


def test_other_weights_fail_though_the_server_will_not_score_its_own_answers(compare, served):
    # One trial, and then the reference's text.
    left = iter(range(1 + len(KEYWORDS["prompts"])))

    def refuse_later(reply):
        is_refused = "prompt_logprobs" in reply["choices"][0] and next(left, None) is None
        return {"error": {"code": 400}} if is_refused else reply

    other = with_noise(served[1], LOSSY, seed=1)
    report = compare(chat_model=lambda _: other, change=refuse_later)
    assert outcome(report) == ("fail", ["answers-diverge"]), report
    assert report.findings[0].evidence["scorer"] == "reference"


def test_a_cached_reference_that_cannot_start_again_serves_as_a_recording(
    compare, served, monkeypatch
):
    def no_room(*_):
        raise NoReferenceError("The reference ran out of memory")

    monkeypatch.setattr("quantcheck._commands.live_reference.LiveReference.follow", no_room)
    report = compare(model=with_noise(served[1], LOSSY, seed=1), options={"max_kl": 1})
    assert outcome(report) == ("pass", []), report


def test_a_budget_holds_for_generated_tokens_too(compare, served):
    other = with_noise(served[1], LOSSY / 4, seed=2)
    report = compare(chat_model=lambda _: other, options={"max_kl": 0.005})
    assert report.logits.kl_mean < 0.005 < report.logits.kl_decode
    assert outcome(report) == ("fail", ["kl-over-budget"]), report


def test_answers_that_a_recording_cannot_follow_are_no_pass(compare, served):
    settings = {"model": with_noise(served[1], LOSSY, seed=1), "scoring": None}
    partly = compare("recording", options={"max_kl": 1}, **settings)
    assert (partly.verdict, status(partly, "answers")) == ("inconclusive", "skipped")
    assert "in place of its recording" in " ".join(str(partly).split())
    assert outcome(compare(options={"max_kl": 1}, **settings)) == ("pass", [])


@pytest.mark.parametrize(
    ("spelling", "scoring"),
    [*((spelling, "echo") for spelling in SPELLINGS), ("replacement", None), ("bytes", None)],
)
def test_a_model_is_itself_however_its_tokens_are_spelled(compare, any_bytes, spelling, scoring):
    settings = {"spelling": spelling}
    if spelling == "bytes":
        settings = {"spelling": "replacement", "gives_bytes": True}
    report = compare(files=any_bytes, scoring=scoring, **settings)
    assert report.logits.kl_mean < 0.01
    # Where U+FFFD is both the token and the text, nothing says which byte was written.
    assert outcome(report) == ("inconclusive" if spelling == "replacement" else "pass", []), report


def test_a_real_model_is_itself_in_chinese_and_russian(compare, tmp_path):
    texts = [
        "长城是中国古代最伟大的工程之一。",
        "Щедрый хозяин угощает нас чаем. Жёлтый фонарь горит.",
    ]
    options = {"prompts": [{"text": text} for text in texts], "max_new_tokens": 3}
    folder = store.reference()
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    files = tmp_path, model, transformers.AutoTokenizer.from_pretrained(folder)
    quantcheck.record(folder, out=tmp_path / "recording", **KEYWORDS | options)
    for spelling in ("latin-1", "replacement"):
        report = compare(
            "recording", options=options, files=files, spelling=spelling, scoring="echo"
        )
        assert outcome(report) == ("pass", []), report
        assert report.logits.tokens > 50
        assert report.logits.kl_mean < 0.01


@pytest.mark.parametrize("scoring", ["prompt_logprobs", "echo", None])
def test_logits_in_place_of_logprobs_give_the_same_kl(compare, served, scoring):
    settings = {"model": with_noise(served[1], LOSSY, seed=1), "scoring": scoring}
    exact, from_logits = (
        compare(gives_logits=gives_logits, options={"max_kl": 1}, **settings)
        for gives_logits in (False, True)
    )
    assert outcome(from_logits) == ("pass", []), from_logits
    assert from_logits.logits.kl_mean == pytest.approx(exact.logits.kl_mean, rel=0.15)


@pytest.mark.parametrize("scoring", ["prompt_logprobs", "echo", None])
def test_a_server_that_gives_nan_is_non_finite_and_its_report_is_written(
    compare, served, scoring, tmp_path
):
    broken = copy.deepcopy(served[1])
    broken.model.norm.weight.data[0] = math.nan
    outputs = {name: tmp_path / name for name in ("json", "html", "markdown")}
    report = compare(model=broken, scoring=scoring, options=outputs)
    assert outcome(report) == ("fail", ["non-finite"]), report
    assert json.loads(outputs["json"].read_text())["findings"][0]["code"] == "non-finite"


def test_nan_in_prompt_logprobs_alone_is_non_finite(compare, tmp_path):
    def fail_to_encode(reply):
        if "prompt_logprobs" in reply["choices"][0]:
            return {"error": {"code": 400, "message": "Out of range float values: nan"}}
        return reply

    compare("recording", change=fail_to_encode, options={"json": tmp_path / "report.json"})
    assert outcome(quantcheck.load_report(tmp_path / "report.json")) == ("fail", ["non-finite"])
