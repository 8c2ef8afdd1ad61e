"""How a base model's answers are judged."""

import pytest

from quantcheck._checks.generation.symptoms import answer_problems, generations
from quantcheck._options.presets import PRESETS
from quantcheck._prompts.sources import load_prompts
from quantcheck._schema.measurements import Answer
from zoo import store
from zoo.command import codes

PROMPTS = load_prompts(None, PRESETS["quick"])
LOOP = "The sea is salty because it is salty. " * 12


def failures(greedy, sampled, is_base_model):
    answers = [
        Answer(
            prompt=index, sampled=is_sampled, token_ids=[5], text=text, stopped=False, surprisal=1
        )
        for text, is_sampled, count in ((greedy, False, 12), (sampled, True, 3))
        for index in range(count)
    ]
    judged = generations(answers, PROMPTS, [])
    problems = answer_problems(judged, PROMPTS, is_base_model=is_base_model)
    return [problem.code for problem in problems if problem.severity == "fail"]


def test_with_no_reference_only_a_base_model_may_loop_under_greedy_decoding():
    assert failures(LOOP, "Rivers bring salt.", is_base_model=True) == []
    assert failures(LOOP, "Rivers bring salt.", is_base_model=False) == ["repetition"]


@pytest.mark.parametrize(("text", "code"), [("\n\n", "empty-output"), ("!" * 40, "repetition")])
def test_a_base_model_that_says_nothing_or_is_stuck_still_fails(text, code):
    assert failures(text, text, is_base_model=True) == [code]


def test_a_built_in_prompt_never_ends_in_white_space_and_keeps_its_digest():
    chats = [prompt for prompt in load_prompts(None, PRESETS["thorough"]) if prompt.messages]
    assert all(prompt.as_text.endswith("\nAssistant:") for prompt in chats)
    # As the first release's reports have it, which are given as baselines.
    assert PROMPTS[0].digest == "82e9e7a1cfb299c9"


@pytest.mark.long
@pytest.mark.parametrize("command", [("compare", store.PYTHIA), ("smoke",)])
def test_pythia_in_int4_has_something_to_say(quickly, command):
    quantized = store.quantized("w4a16", model=store.PYTHIA)["w4a16"]
    report = quickly(*command, quantized, "--preset", "quick")
    assert not {"empty-output", "repetition"} & {*codes(report)}
