import pytest

from quantcheck._checks.generation.answers import symptoms
from quantcheck._checks.generation.symptoms import generations, text_problems
from quantcheck._prompts.rows import parse_row
from quantcheck._schema.measurements import Answer

FINE = "Bread goes stale because its starch slowly gives up water and sets hard."
LOOP = "Well, " + "it is a good idea, " * 6


def answer(text, prompt=0, tokens=40, stopped=False, surprisal=0.8):
    ids = [5] * tokens
    return Answer(
        prompt=prompt, sampled=False, token_ids=ids, text=text, stopped=stopped, surprisal=surprisal
    )


@pytest.mark.parametrize(
    ("given", "expected"),
    [
        (answer(FINE), []),
        (answer("| a | b |\n|---|---|\n| 1 | 2 |\n| 3 | 4 |\n| 5 | 6 |"), []),
        (answer("Ha ha ha, that is a good one.", stopped=True), []),
        (answer(LOOP, stopped=True), ["repetition"]),
        (answer("!!!!"), ["repetition"]),
        (answer("\u200b\ufeff"), ["empty-output"]),
        (answer("In Russian that is «спасибо»."), []),
        (answer(" \n"), ["empty-output"]),
        (answer("!" * 40), ["repetition"]),
        (answer(LOOP), ["repetition"]),
        (answer("of whenever kettle the by Jan sofar", surprisal=4.0), ["word-salad"]),
        (answer("the решение 可以 في inter ução"), ["word-salad"]),
    ],
)
def test_one_answers_symptoms(given, expected):
    assert symptoms(given, "A question") == expected


def test_a_reference_that_mostly_loops_is_not_beaten_by_luck():
    def answers(fine):
        return [answer(FINE if index in fine else LOOP, index) for index in range(24)]

    prompts = [parse_row("A question", "")] * 24
    assert text_problems(generations(answers(range(4, 9)), prompts, answers(range(5)))) == []


def test_only_a_reference_that_stopped_early_says_anything_about_stopping():
    assert symptoms(answer(FINE), "", answer("Yes.", tokens=3, stopped=True)) == ["never-stops"]
    assert symptoms(answer(FINE), "", answer(FINE, tokens=38, stopped=True)) == []
    assert symptoms(answer(FINE), "", answer(FINE)) == []


@pytest.mark.parametrize(
    ("reference_loops", "quantized_loops", "expected"),
    [(2, 2, []), (2, 5, []), (2, 13, ["warn"]), (2, 20, ["fail"]), (22, 24, []), (9, 2, [])],
)
def test_loops_are_judged_against_the_references_rate(reference_loops, quantized_loops, expected):
    def answers(loops):
        return [answer(LOOP if index < loops else FINE, index) for index in range(24)]

    prompts = [parse_row("A question", "")] * 24
    found = text_problems(generations(answers(quantized_loops), prompts, answers(reference_loops)))
    assert [problem.severity for problem in found] == expected
