import pytest

from quantcheck._checks.generation.answers import symptoms
from quantcheck._checks.generation.structures import behaviours, structure_problems
from quantcheck._prompts.rows import parse_row
from quantcheck._schema.measurements import Answer
from quantcheck._schema.report import Generation, Text


def text(said, stopped=True):
    return Text(text=said, tokens=40, stopped=stopped, symptoms=[])


PLAIN, CLOSED = text("Yes."), text("<think>Hm.</think>Yes.")
UNCLOSED, CUT = text("<think>Hm."), text("<think>Hm, and", stopped=False)
CLOSED_THEN_CUT = text("<think>Hm.</think>Yes, and", stopped=False)
CALL = text('<tool_call>{"name": "f", "arguments": {}}</tool_call>')
BAD_CALL = text('<tool_call>{"name": "f", "arguments": {}</tool_call>')


def judged(pairs, row="A question"):
    generations = [
        Generation(prompt=index, sampled=False, reference=reference, quantized=quantized)
        for index, (reference, quantized) in enumerate(pairs)
    ]
    prompts = [parse_row(row, "")] * len(pairs)
    rates = [tuple(row.model_dump().values())[1:] for row in behaviours(generations, prompts)]
    return rates, [
        (problem.code, problem.severity) for problem in structure_problems(generations, prompts)
    ]


@pytest.mark.parametrize(
    ("pairs", "rates", "code"),
    [
        ([(CLOSED, CLOSED)] * 6, (6, 6, 6, 6), None),
        ([(CLOSED, UNCLOSED)] * 6, (6, 6, 6, 0), "unclosed-thinking"),
        ([(CLOSED, CUT)] * 6, (6, 6, 6, 0), "unclosed-thinking"),
        ([(CLOSED, UNCLOSED)] * 3 + [(CLOSED, CLOSED)] * 9, (12, 12, 12, 9), None),
        ([(CLOSED, CUT)] * 6 + [(CUT, CLOSED)] * 4, (10, 6, 10, 4), None),
        ([(UNCLOSED, UNCLOSED)] * 6, (6, 0, 6, 0), None),
        ([(CUT, CUT)] * 6, (0, 0, 0, 0), None),
        ([(CLOSED_THEN_CUT, CUT)] * 6, (6, 6, 0, 0), None),
        ([(CALL, BAD_CALL)] * 6, (6, 6, 6, 0), "broken-tool-calls"),
        ([(BAD_CALL, CALL)] * 6, (6, 0, 6, 6), None),
        ([(None, UNCLOSED), (None, CLOSED)] * 2, (None, None, 4, 2), "unclosed-thinking"),
        ([(None, CUT)] * 6, (None, None, 0, 0), None),
    ],
)
def test_only_a_rate_significantly_worse_than_the_references_warns(pairs, rates, code):
    assert judged(pairs) == ([rates], [(code, "warn")] if code else [])


def test_rates_are_listed_only_for_structures_in_use():
    assert judged([(PLAIN, PLAIN)]) == ([], [])
    assert judged([(CLOSED, UNCLOSED)] * 6, {"text": "Only continued"}) == ([], [])
    offered = {"prompt": "Rain?", "tools": [{"name": "f"}]}
    assert judged([(PLAIN, PLAIN)], offered) == ([(0, 0, 0, 0)], [])


def test_the_marker_that_a_template_opened_does_not_hide_an_empty_answer():
    empty = Answer(
        prompt=0, sampled=False, token_ids=[0] * 40, text="<think>", stopped=False, surprisal=0
    )
    assert symptoms(empty, "A question") == ["empty-output"]
