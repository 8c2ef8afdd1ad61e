"""Where a long text goes wrong: in scores, and on scripted servers on loopback."""

import math
import re

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from quantcheck._checks.context.metrics import jump_in, recalls
from quantcheck._checks.logits.records import LogitsRecord
from quantcheck._judge.judge import judge
from quantcheck._options.gate import Gate
from quantcheck._prompts import passphrases
from quantcheck._prompts.rows import Prompt, Traffic
from quantcheck._schema.measurements import TokenScores
from tests.checks.agent_server import AgentServer, outcome, smoke
from zoo.frozen import thawed

pytestmark = pytest.mark.integration


def noisy_kl(seed, size, count=2048):
    return (size * np.random.default_rng(seed).lognormal(sigma=1.5, size=count)).tolist()


@given(st.integers(0, 999), st.floats(1e-4, 0.3), st.floats(0.2, 2.5))
def test_kl_that_only_drifts_has_no_jump(seed, size, growth):
    assert jump_in((noisy_kl(seed, size) * np.linspace(1, growth, 2048)).tolist()) is None


@given(st.integers(0, 999), st.integers(200, 1800), st.sampled_from([20, 1000, math.nan]))
def test_a_jump_is_placed_within_two_blocks(seed, start, factor):
    kl = np.array(noisy_kl(seed, 0.004))
    kl[start:] *= factor
    assert abs(jump_in(kl.tolist()).start - start) <= 64


def scored_document(prompt, window, reference_window=math.inf):
    """The passphrase document's scores, by words, for models that see this far back."""
    words = re.findall(r"\s*\w+|\s*\W", passphrases.document(1200))[1:]
    secret = {word for phrase in passphrases.PASSPHRASES for word in phrase.rest.split()}

    def nll(reach):
        return [
            9.0 if word.strip() in secret and n > reach else 0.1 for n, word in enumerate(words)
        ]

    columns = dict.fromkeys(("kl", "entropy_reference", "entropy_quantized"), [0.01] * len(words))
    return TokenScores(
        **columns,
        prompt=prompt,
        first_position=1,
        agrees=[True] * len(words),
        nll_reference=nll(reference_window),
        nll_quantized=nll(window),
        logit_error=[],
        text=words,
    )


def test_each_passphrase_is_found_at_its_repeat():
    found = recalls(scored_document(0, 700), has_reference=True)
    assert len(found) == len(passphrases.PASSPHRASES)
    assert [one.quantized for one in found] == [one.position < 700 for one in found]
    assert all(one.reference for one in found)


@pytest.mark.parametrize(
    ("window", "reference_window", "severity"),
    [
        (math.inf, math.inf, None),
        (700, math.inf, "fail"),
        (1550, math.inf, "warn"),
        (700, 700, None),
    ],
)
def test_recall_is_held_to_what_the_reference_recalls(window, reference_window, severity):
    evidence = thawed("W8A8")
    before = judge(evidence, Gate()).logits.kl_mean
    evidence.prompts.append(Prompt(kind=passphrases.KIND, text="", traffic=Traffic(), cut_to=2048))
    document = scored_document(len(evidence.prompts) - 1, window, reference_window)
    evidence.measured.of(LogitsRecord).traffic_scores = [document]
    results = judge(evidence, Gate())
    found = [one.severity for one in results.findings if one.code == "long-context-diverges"]
    assert found == ([severity] if severity else [])
    assert results.context.checked == len(document.kl) + 1
    assert (results.context.diverges_from or math.inf) >= window
    assert results.logits.kl_mean == before


def test_a_server_says_how_far_it_was_checked(server):
    script = AgentServer()
    report = smoke(server(script), "standard")
    context = report.to_dict()["context"]
    assert [recall["quantized"] for recall in context["recalls"]] == [True, True]
    assert context["checked"] > 2000 and context["diverges_from"] is None
    assert f"checked to {context['checked']:,} tokens" in str(report)


def test_with_no_reference_a_server_that_stops_recalling_warns(server):
    report = smoke(server(AgentServer(window=1024)), "standard")
    assert outcome(report) == ("warn", ["long-context-diverges"])
    assert 1024 < report.to_dict()["context"]["diverges_from"] < 1400
    assert outcome(smoke(server(AgentServer(window=0)), "standard")) == ("pass", [])


def test_garbage_past_a_length_is_placed(server):
    def change(message, request):
        return {"content": "!" * 40} if len(request.get("prompt", "").split()) > 400 else message

    report = smoke(server(AgentServer(change=change)))
    assert outcome(report) == ("fail", ["long-prompt-diverges"])
    assert 400 < report.to_dict()["context"]["diverges_from"] < 450
    assert "It sets in between" in report.findings[0].message
