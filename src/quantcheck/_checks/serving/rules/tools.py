"""A server whose chat template loses tools or their results, or that ignores a JSON schema."""

from collections.abc import Iterator

from quantcheck._prompts.rows import Prompt
from quantcheck._prompts.schemas import json_state
from quantcheck._schema.problems import Problem
from quantcheck._schema.served import Served

_TEMPLATE_FIX = "Serve with the model's own chat template, or a --chat-template made for tools."


def tool_problems(
    served: Served, prompts: list[Prompt], *, has_reference: bool
) -> Iterator[Problem]:
    tools = served.tools
    if tools.drops_results:
        message = (
            "The server's prompt is as long whatever a tool returns, so its chat template drops "
            "tool results, and the model never sees them."
        )
        yield Problem("tool-results-lost", message, _TEMPLATE_FIX, spoils_answers=True)
    elif tools.drops_tools and has_reference:
        message = "The server's chat template ignores tools, and the reference's does not."
        yield Problem("prompt-drift", message, _TEMPLATE_FIX)
    elif tools.reencoded:
        message = (
            f"The server renders {len(tools.reencoded)} prompts with tools or template arguments "
            "differently from the reference."
        )
        evidence = {"prompts": tools.reencoded}
        yield Problem("prompt-drift", message, _TEMPLATE_FIX, severity="warn", evidence=evidence)
    yield from _unenforced_schemas(served, prompts)


def unsent_notes(served: Served) -> Iterator[Problem]:
    """Say which of the traffic prompts the server did not take."""
    if served.tools.refusal:
        message = f"Prompts with tools or their results were left out: {served.tools.refusal}"
        fix = "To check them, serve with --enable-auto-tool-choice and --tool-call-parser."
        yield Problem("not-checked", message, fix, severity="info")
    if refused := served.refused_traffic:
        message = f"The server refused {len(refused)} of the built-in traffic prompts: {refused[0]}"
        yield Problem("not-checked", message, "", severity="info")


def _unenforced_schemas(served: Served, prompts: list[Prompt]) -> Iterator[Problem]:
    """Report JSON that breaks the schema which the server was asked to hold it to."""
    broken = [
        answer.prompt
        for answer in (served.answers if served.took_schemas else ())
        if (asks := prompts[answer.prompt].traffic) and asks.json_schema
        if json_state(answer.text, answer.stopped, asks.json_schema) == "broken"
    ]
    if broken:
        yield Problem(
            "broken-json",
            f"With a schema in response_format, {len(broken)} answers are JSON that breaks it.",
            "Try another backend in --structured-outputs-config, and no --speculative-config.",
            severity="warn",
            evidence={"prompts": broken},
        )
