import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from quantcheck._prompts.schemas import json_state, schema_state


def tools(**more):
    properties = {"city": {"type": "string"}, "days": {"type": "integer"}}
    schema = {"type": "object", "properties": properties, "required": ["city"]} | more
    return [{"type": "function", "function": {"name": "weather", "parameters": schema}}]


LAYOUTS = [
    '<tool_call>{"name": "NAME", "arguments": {"KEY": "12", "days": DAYS}}</tool_call>',
    '[TOOL_CALLS]NAME[ARGS]{"KEY": "12", "days": DAYS}',
    "<tool_call><function=NAME><parameter=KEY>\n12\n</parameter><parameter=days>DAYS</parameter>"
    "</function></tool_call>",
    "<tool_call>NAME<arg_key>KEY</arg_key><arg_value>12</arg_value><arg_key>days</arg_key>"
    "<arg_value>DAYS</arg_value></tool_call>",
    '<|python_tag|>[NAME(KEY="12", days=DAYS)]',
]


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize(
    ("name", "key", "days", "state"),
    [
        ("weather", "city", "3", "valid"),
        ("climate", "city", "3", "broken"),
        ("weather", "town", "3", "broken"),
        ("weather", "city", "2.5", "broken"),
    ],
)
def test_a_call_is_held_to_its_tools_schema(layout, name, key, days, state):
    text = layout.replace("NAME", name).replace("KEY", key).replace("DAYS", days)
    assert schema_state(text, True, tools()) == state


@pytest.mark.parametrize("more", [{"type": "dict"}, {"$ref": "absent.json"}])
def test_what_is_no_schema_blames_no_call(more):
    text = '<tool_call>{"name": "weather", "arguments": {"city": "Oslo"}}</tool_call>'
    assert schema_state(text, True, tools(**more)) == "valid"


@given(st.sampled_from(LAYOUTS), st.text(max_size=8), st.text(max_size=8))
def test_any_call_has_a_state(layout, key, days):
    text = layout.replace("NAME", "weather").replace("KEY", key).replace("DAYS", days)
    assert schema_state(text, True, tools()) in ("absent", "valid", "broken")


@given(
    st.integers(), st.sampled_from(["{}", "```json\n{}\n```", "<think>Hm.</think>\n{}"]), st.text()
)
def test_a_json_answer_is_valid_only_if_it_is_whole_and_fits(age, layout, other):
    schema, text = {"properties": {"age": {"type": "integer"}}}, json.dumps({"age": age})
    assert json_state(layout.format(text), True, schema) == "valid"
    assert json_state(layout.format(json.dumps({"age": str(age)})), True, schema) == "broken"
    assert json_state(text[:-1], False, schema) == "cut"
    assert json_state(f"So: {other}", True, schema) in ("absent", "broken", "valid")
