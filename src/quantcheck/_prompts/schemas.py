"""Tool calls and JSON answers, against their schemas."""

from contextlib import suppress
from typing import Any

from quantcheck._files import parse_json
from quantcheck._prompts.replies import Call, State, after_thinking, read_calls


def schema_state(text: str, stopped: bool, tools: list[dict[str, Any]]) -> State:
    """Whether an answer's tool calls fit their tools' schemas. "absent" unless they all parse."""
    state, calls = read_calls(text, stopped, tools)
    if state != "valid" or not tools:
        return "absent"
    schemas = {tool["function"]["name"]: tool["function"].get("parameters") or {} for tool in tools}
    fits = (call.name in schemas and _fits(call, schemas[call.name]) for call in calls)
    return "valid" if all(fits) else "broken"


def json_state(text: str, stopped: bool, schema: dict[str, Any]) -> State:
    """Whether an answer is a JSON object that fits a schema. A code fence may be around it."""
    body = after_thinking(text, stopped).strip().removeprefix("```json").strip("` \n")
    if not body.startswith("{"):
        return "absent"
    try:
        return "valid" if _fits(Call("", parse_json(body)), schema) else "broken"
    except ValueError:
        return "broken" if stopped else "cut"


def _fits(call: Call, schema: Any) -> bool:
    """Whether a call's arguments are valid under a JSON schema."""
    from jsonschema.validators import Draft202012Validator, validator_for
    from referencing import Registry

    try:
        # With a registry of its own, it fetches no `$ref` from elsewhere.
        validator = validator_for(schema, Draft202012Validator)(schema, registry=Registry())
        arguments = dict(call.arguments)
        for error in list(validator.iter_errors(arguments)) if call.is_text else ():
            for name in list(error.path)[:1]:
                with suppress(ValueError):
                    arguments[str(name)] = parse_json(call.arguments[str(name)])
        return validator.is_valid(arguments)
    except Exception:  # A schema that is not one, such as "type": "dict", can hold no call to it.
        return True
