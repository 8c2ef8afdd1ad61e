"""Answers read by the tool and reasoning parsers that `vllm serve` would run on them."""

from typing import Any

from vllm.entrypoints.openai.chat_completion.protocol import ChatCompletionRequest
from vllm.parser import ParserManager
from vllm.reasoning import ReasoningParserManager
from vllm.tool_parsers import ToolParserManager

from quantcheck._errors import QuantcheckError, explained
from quantcheck._options import roles
from quantcheck._options.flags import EngineFlags
from quantcheck._prompts import markers
from quantcheck._prompts.encoder import Parsed
from quantcheck._wording import did_you_mean

_TOOLS, _REASONING = roles.PARSERS
# For each parser's flag: its registry, its plugin's flag, and what imports that.
_REGISTRIES = {
    _TOOLS: (ToolParserManager, "--tool-parser-plugin", ToolParserManager.import_tool_parser),
    _REASONING: (
        ReasoningParserManager,
        "--reasoning-parser-plugin",
        ReasoningParserManager.import_reasoning_parser,
    ),
}


def usable_parsers(flags: EngineFlags) -> dict[str, str]:
    """The name of each parser that can be run, by flag. Refuses one that vLLM does not know.

    A plugin often comes with the checkpoint, so it is imported only under --trust-remote-code.
    """
    usable = {}
    for flag, (registry, plugin_flag, load) in _REGISTRIES.items():
        name, plugin = map(flags.extra_value, (flag, plugin_flag))
        if name and plugin and flags.trusts_code:
            load(plugin)
        known = registry.list_registered()
        if name and name in known:
            usable[flag] = name
        elif name and (flags.trusts_code or not plugin):
            raise QuantcheckError(f"{flag} {name}: vLLM has none.{did_you_mean(name, known)}")
    return usable


class Parsers:
    """The parsers of these `names`, by flag, for the model of vLLM's OnlineRenderer `online`."""

    def __init__(self, online: Any, flags: EngineFlags, names: dict[str, str]) -> None:
        self._tokenizer, self._config = online.renderer.tokenizer, online.model_config
        self._defaults = flags.extra_object("--default-chat-template-kwargs")
        self._tools, self._reasoning = map(names.get, roles.PARSERS)
        with explained("vLLM refuses the parsers"):
            self._parser = ParserManager.get_parser(
                tool_parser_name=self._tools,
                reasoning_parser_name=self._reasoning,
                enable_auto_tools=True,
                model_name=self._config.model,
                is_harmony=online.use_harmony,
                tokenizer=self._tokenizer,
            )

    def parse(
        self, request: ChatCompletionRequest, prompt_ids: list[int], answer_ids: list[int]
    ) -> Parsed:
        no_calls = 0 if self._tools and request.tools else None
        try:
            reasoning, content, calls = self._parts(request, prompt_ids, answer_ids)
        except Exception:  # A parser raises what it likes, and its server then gives no call.
            return Parsed(markers.answer_text(self._tokenizer, prompt_ids, answer_ids), no_calls)
        opened = "" if self._reasoning else markers.opened_by(self._tokenizer, prompt_ids)
        written = [(call.name, call.arguments) for call in calls or ()]
        text = markers.marked(reasoning or "", opened + (content or ""), written)
        return Parsed(text, len(written) or no_calls)

    def _parts(
        self, request: ChatCompletionRequest, prompt_ids: list[int], answer_ids: list[int]
    ) -> Any:
        parser = self._parser(
            self._tokenizer,
            request.tools,
            chat_template_kwargs=self._defaults | (request.chat_template_kwargs or {}),
            model_config=self._config,
        )
        # This says whether special tokens stay in the text.
        request = parser.adjust_request(request)
        parser.set_prompt_token_ids(prompt_ids)
        text = self._tokenizer.decode(answer_ids, skip_special_tokens=request.skip_special_tokens)
        return parser.parse(
            text, request, enable_auto_tools=True, model_output_token_ids=answer_ids
        )
