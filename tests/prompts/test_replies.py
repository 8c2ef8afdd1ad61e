import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from quantcheck._prompts import markers
from quantcheck._prompts.replies import thinking_state, tool_call_state

TOOLS = [{"type": "function", "function": {"name": "weather"}}]
ARGUMENTS = '{"city": "Oslo"}'
JSON_CALL = f'{{"name": "weather", "arguments": {ARGUMENTS}}}'
CALLS = [
    f"Let me look.\n<tool_call>\n{JSON_CALL}\n</tool_call>",
    "<tool_call>\n<function=weather>\n<parameter=city>\nOslo\n</parameter>\n</function></tool_call>",
    "<tool_call>weather\n<arg_key>city</arg_key>\n<arg_value>Oslo</arg_value>\n</tool_call>",
    f"[TOOL_CALLS] [{JSON_CALL}]",
    f"[TOOL_CALLS]weather[ARGS]{ARGUMENTS}",
    f"<|python_tag|>{JSON_CALL}",
    f'{{"name": "weather", "parameters": {ARGUMENTS}}}',
    '[weather(city="Oslo")]',
    f"<｜tool▁call▁begin｜>weather<｜tool▁sep｜>{ARGUMENTS}<｜tool▁call▁end｜>",
    f"<｜tool▁call▁begin｜>function<｜tool▁sep｜>weather\n```json\n{ARGUMENTS}\n```<｜tool▁call▁end｜>",
    f"<|tool_call_begin|>functions.weather:0<|tool_call_argument_begin|>{ARGUMENTS}<|tool_call_end|>",
]


@pytest.mark.parametrize("call", CALLS)
def test_each_layout_of_call_is_valid_whole_and_broken_in_part(call):
    start = call[: call.index("Oslo")]
    assert tool_call_state(call, True, TOOLS) == "valid"
    assert tool_call_state(f"<think>a <tool_call></think>\n{call}", False, TOOLS) == "valid"
    assert tool_call_state(start, True, TOOLS) == "broken"
    assert tool_call_state(start, False, TOOLS) == "cut"


@pytest.mark.parametrize(
    ("text", "tools", "state"),
    [
        ("It rains.", TOOLS, "absent"),
        ('{"name": "Ada", "age": 3', [], "absent"),
        ("<think>I could write <tool_call>", TOOLS, "absent"),
        (f"<tool_call>{JSON_CALL[:-1]}</tool_call>", TOOLS, "broken"),
        (f"<tool_call>{JSON_CALL}}}</tool_call>", TOOLS, "broken"),
        ('<tool_call>{"name": "weather", "arguments": 3}</tool_call>', TOOLS, "broken"),
        ("<tool_call>the weather in Oslo</tool_call>", TOOLS, "broken"),
        (f"<tool_call>{{<tool_call>{JSON_CALL}</tool_call>", TOOLS, "broken"),
    ],
)
def test_what_the_token_limit_does_not_excuse(text, tools, state):
    assert tool_call_state(text, False, tools) == state


@pytest.mark.parametrize(("opener", "closer"), markers.THINKING.items())
def test_a_thinking_block_closes_or_not(opener, closer):
    assert thinking_state(f"\n{opener}Hm{closer}Yes", False) == "valid"
    assert thinking_state(f"Hm{closer}Yes", True) == "valid"
    assert thinking_state(f"{opener}Hm", True) == "broken"
    assert thinking_state(f"{opener}Hm", False) == "cut"
    assert thinking_state(f"Some models write {opener} first.", True) == "absent"


@given(st.dictionaries(st.text(max_size=5), st.text(max_size=9) | st.integers()), st.data())
def test_a_json_call_is_valid_and_no_start_of_it_is(arguments, data):
    call = "[TOOL_CALLS]" + json.dumps([{"name": "f", "arguments": arguments}])
    assert tool_call_state(call, True, []) == "valid"
    assert tool_call_state(call[: data.draw(st.integers(12, len(call) - 1))], True, []) == "broken"


pieces = st.sampled_from([*markers.CALLS, *markers.THINKING, *'{}[]"(\\\0', JSON_CALL, "[weather("])


@given(st.lists(pieces | st.text(max_size=3)).map("".join))
def test_an_answer_that_stopped_was_never_cut(text):
    assert "cut" not in (thinking_state(text, True), tool_call_state(text, True, TOOLS))
