"""Ask a server to complete passphrases, at the start and at the end of a long text."""

from quantcheck._checks.context.records import ContextRecord
from quantcheck._checks.steps import ServerRun
from quantcheck._engines.openai.client import COMPLETIONS, Server
from quantcheck._engines.openai.long_texts import as_long_as_fits
from quantcheck._engines.openai.replies import Reply
from quantcheck._prompts import passphrases
from quantcheck._prompts.passphrases import PASSPHRASES, Passphrase
from quantcheck._prompts.replies import thinking_state
from quantcheck._prompts.rows import Prompt
from quantcheck._schema.report import Recall

_ANSWER_TOKENS = 16
# The list and its repeats, and an answer in a chat.
_OTHER_TOKENS = 512
_ASK = "\n\nThe last passphrase is cut off. Write it out whole, and nothing else."


def on_server(run: ServerRun) -> None:
    """The passphrases between the first and the last are asked only if the last is lost."""
    server, preset = run.server, run.preset
    if server.is_down or not preset.checks_recall:
        return
    run.on_progress("recall in a long text", None)
    limit = _ANSWER_TOKENS if COMPLETIONS in server.routes else preset.max_new_tokens

    async def complete(words: int, phrase: Passphrase) -> Reply:
        prompt = _prompt(server, passphrases.up_to_repeat(passphrases.document(words), phrase))
        return await server.complete(prompt, top=False, max_tokens=limit)

    def recall(words: int, phrase: Passphrase) -> Recall | None:
        reply = server.trial(complete, words, phrase)
        return _recall(reply, phrase) if isinstance(reply, Reply) else None

    # A model that can't recall from nearby says nothing about its context.
    if not ((nearest := recall(passphrases.FEWEST_WORDS, PASSPHRASES[0])) and nearest.quantized):
        return
    longest = as_long_as_fits(
        server,
        2 * preset.longest_prompt,
        _OTHER_TOKENS,
        lambda count: complete(count, PASSPHRASES[-1]),
    )
    if longest is None:
        return
    words, furthest = longest[0], _recall(longest[1], PASSPHRASES[-1])
    between = PASSPHRASES[1:-1] if furthest and furthest.quantized is False else ()
    found = [nearest, *(recall(words, phrase) for phrase in between), furthest]
    server.seen.of(ContextRecord).generated = list(filter(None, found))


def _prompt(server: Server, text: str) -> Prompt:
    if COMPLETIONS in server.routes:
        return Prompt(kind="text", text=text)
    return Prompt(kind="chat", messages=[{"role": "user", "content": text + _ASK}])


def _recall(reply: Reply, phrase: Passphrase) -> Recall | None:
    """Whether a reply has most of a passphrase's words. None if its position is unknown."""
    if reply.prompt_tokens is None or reply.withheld:
        return None
    answer, words = reply.answer, phrase.rest.split()
    share = sum(word in answer.text.lower() for word in words) / len(words)
    is_unknown = share == 1 / 2 or thinking_state(answer.text, answer.stopped) == "cut"
    recalled = True if share > 1 / 2 else None if is_unknown else False
    return Recall(position=reply.prompt_tokens, quantized=recalled)
