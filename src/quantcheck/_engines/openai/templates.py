"""What a server's chat template takes and keeps, found by the lengths of its prompts."""

from quantcheck._engines.openai.client import CHAT, Route, Server
from quantcheck._engines.openai.features import is_fault
from quantcheck._engines.openai.replies import Reply
from quantcheck._prompts.rows import Prompt
from quantcheck._prompts.traffic import with_longer_results, without_tools
from quantcheck._schema.served import Tools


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
    with_tools = [chat for chat in chats if chat.tools]
    with_results = list(filter(with_longer_results, with_tools))
    found = server.seen.tools = Tools()
    for chat in with_tools[:1]:
        found.refusal, found.drops_tools = _compared(server, chat, without_tools(chat))
        if found.refusal or found.drops_tools:
            return with_tools
    for chat in with_results[:1]:
        found.refusal, found.drops_results = _compared(server, chat, with_longer_results(chat))
    return with_results if found.refusal else []


def _compared(server: Server, chat: Prompt, changed: Prompt | None) -> tuple[str | None, bool]:
    """Why the server refuses a chat, if it does, and whether a change leaves it as long."""
    assert changed is not None
    first = _tried(server, chat)
    if not isinstance(first, Reply) or not first.prompt_tokens:
        return str(first) if _is_refused(first) else None, False
    second = _tried(server, changed)
    return None, isinstance(second, Reply) and second.prompt_tokens == first.prompt_tokens


def _tried(server: Server, chat: Prompt) -> Reply | Exception | None:
    found: Reply | Exception | None = server.trial(server.post, *server.request_for(chat), Route())
    return found


def _is_refused(outcome: Reply | Exception | None) -> bool:
    """Whether a trial was refused. A server's own failure is left for the checks that follow."""
    return isinstance(outcome, Exception) and not is_fault(outcome)
