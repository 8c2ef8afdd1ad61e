"""What a server's chat template takes and keeps, found by the lengths of its prompts."""

from quantcheck._engines.openai.client import CHAT, Route, Server
from quantcheck._engines.openai.features import is_fault
from quantcheck._engines.openai.replies import Reply
from quantcheck._prompts.rows import Prompt
from quantcheck._prompts.traffic import with_longer_results, without_tools

# Enough for a call to have named its tool.
_CALL_TOKENS = 32
_Outcome = Reply | Exception | None


def takes_template_kwargs(server: Server, chat: Prompt) -> bool:
    """Whether the server takes a chat's template arguments."""
    return not _is_refused(_tried(server, chat.model_copy(update={"tools": None})))


def within_support(server: Server, prompts: list[Prompt | None]) -> list[Prompt | None]:
    """Replace with None each traffic chat that the server can't take, and note why."""
    chats = [prompt for prompt in prompts if prompt and prompt.traffic and prompt.messages]
    unsupported = chats if server.chat_path != CHAT else _unsupported_tools(server, chats)
    return [None if prompt in unsupported else prompt for prompt in prompts]


def _unsupported_tools(server: Server, chats: list[Prompt]) -> list[Prompt]:
    """Find out what the server does with tools and with their results."""
    if not (with_tools := [chat for chat in chats if chat.tools]):
        return []
    found, with_results = server.seen.tools, list(filter(with_longer_results, with_tools))
    first = _tried(server, with_tools[0])
    if _is_refused(first):
        found.refusal = str(first)
        return with_tools
    if _is_as_long(server, first, without_tools(with_tools[0])):
        # A server may leave the tools out of its count, and not out of its prompt.
        found.drops_tools = not _names_a_tool(server, with_tools[0])
    if found.drops_tools or not with_results:
        return with_tools if found.drops_tools else []
    answered = _tried(server, with_results[0])
    if _is_refused(answered):
        found.refusal = str(answered)
        return with_results
    # One that gives the same count for any chat says nothing by it.
    if _length(answered) != _length(first):
        found.drops_results = _is_as_long(server, answered, with_longer_results(with_results[0]))
    return []


def _is_as_long(server: Server, outcome: _Outcome, changed: Prompt | None) -> bool:
    """Whether a changed chat makes a prompt of the same length as the one that was tried."""
    return bool(
        changed and _length(outcome) and _length(_tried(server, changed)) == _length(outcome)
    )


def _names_a_tool(server: Server, chat: Prompt) -> bool:
    reply = _tried(server, chat, _CALL_TOKENS)
    names = (tool["function"]["name"] for tool in chat.tools or ())
    return isinstance(reply, Reply) and any(name in reply.answer.text for name in names)


def _length(outcome: _Outcome) -> int | None:
    return outcome.prompt_tokens if isinstance(outcome, Reply) else None


def _tried(server: Server, chat: Prompt, tokens: int = 1) -> _Outcome:
    request = (*server.request_for(chat), Route(), {"max_tokens": tokens})
    outcome: _Outcome = server.trial(server.post, *request)
    return outcome


def _is_refused(outcome: _Outcome) -> bool:
    """Whether a trial was refused. A server's own failure is left for the checks that follow."""
    return isinstance(outcome, Exception) and not is_fault(outcome)
