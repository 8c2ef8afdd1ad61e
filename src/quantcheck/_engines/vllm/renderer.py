"""Chats rendered by the code that `vllm serve` runs on a request, with no engine."""

import asyncio
import copy
import inspect
import os
from concurrent.futures import ThreadPoolExecutor
from datetime import datetime
from functools import cached_property, partial
from pathlib import Path
from typing import Any
from unittest.mock import patch

from vllm import envs
from vllm.config import VllmConfig
from vllm.engine.arg_utils import EngineArgs
from vllm.entrypoints.openai.chat_completion.protocol import ChatCompletionRequest
from vllm.renderers import renderer_from_config
from vllm.renderers.hf import HfRenderer, resolve_chat_template
from vllm.renderers.online_renderer import OnlineRenderer

from quantcheck._engines.vllm.parsers import Parsers, usable_parsers
from quantcheck._errors import describe
from quantcheck._options.flags import EngineFlags
from quantcheck._prompts.encoder import ChatRefusedError, Encoder, Parsed
from quantcheck._prompts.rows import Prompt
from quantcheck._prompts.templates import has_harmony_vocab, template_from_flags, tokenizer_folder

# A prompt that is too long is refused by the caller, which can name it.
_ANY_LENGTH = 2**30


class VllmEncoder(Encoder):
    """Encodes prompts as `vllm serve` does. `mode` is its --tokenizer-mode."""

    def __init__(self, tokenizer: Any, folder: Path, flags: EngineFlags, mode: str) -> None:
        super().__init__(tokenizer)
        self._defaults = flags.extra_object("--default-chat-template-kwargs")
        self._online, self._settings = _online_renderer(folder, flags, mode)
        self._online.use_harmony = self._online.use_harmony and has_harmony_vocab(tokenizer)
        self._is_jinja = type(self._online.renderer) is HfRenderer and not self._online.use_harmony
        self.parsers = usable_parsers(flags)
        self._parsers = Parsers(self._online, flags, self.parsers) if self.parsers else None

    @cached_property
    def is_base_model(self) -> bool:
        return self._is_jinja and self.template(Prompt(kind="chat")) is None

    def template(self, prompt: Prompt) -> str | None:
        if not self._is_jinja:
            return None
        online = self._online
        found: str | None = resolve_chat_template(
            online.renderer.tokenizer,
            self._settings.chat_template,
            prompt.tools,
            model_config=online.model_config,
        )
        return found

    def parse(self, prompt: Prompt, prompt_ids: list[int], answer_ids: list[int]) -> Parsed | None:
        if self._parsers is None or prompt.messages is None or self.is_base_model:
            return None
        return self._parsers.parse(_request(prompt), prompt_ids, answer_ids)

    def _encode_text(self, text: str) -> list[int]:
        # vLLM corrects some models' tokenizer class, and Mistral's adds its own BOS.
        return list(self._online.renderer.tokenizer.encode(text))

    def _render(self, prompt: Prompt, date: datetime) -> list[int]:
        dated = {"strftime_now": date.strftime} if self._is_jinja else {}
        self._settings.default_chat_template_kwargs = self._defaults | dated
        with (
            patch.dict(vars(envs), VLLM_SYSTEM_START_DATE=f"{date:%Y-%m-%d}"),
            # A notebook's thread already runs an event loop.
            ThreadPoolExecutor(1) as thread,
        ):
            try:
                rendering = self._online.render_chat(_request(prompt))
                result = thread.submit(asyncio.run, rendering).result()
            except Exception as error:  # Templates and renderers raise what they like.
                raise ChatRefusedError(f"{describe(error):.300}") from error
        if not isinstance(result, tuple):
            raise ChatRefusedError(result.error.message)
        return list(result[1][0]["prompt_token_ids"])


def _request(prompt: Prompt) -> ChatCompletionRequest:
    fields = {"messages", "tools", "chat_template_kwargs"}
    # vLLM changes a request's messages in place.
    body = copy.deepcopy(prompt.model_dump(include=fields, exclude_none=True))
    return ChatCompletionRequest(**body)


def _online_renderer(folder: Path, flags: EngineFlags, mode: str) -> tuple[Any, Any]:
    """vLLM's OnlineRenderer, as `vllm launch render` builds it, and what has its chat settings."""
    arguments = EngineArgs(
        model=str(folder),
        tokenizer=str(tokenizer_folder(folder, flags)),
        tokenizer_mode=mode,
        trust_remote_code=flags.trusts_code,
        hf_config_path=flags.extra_value("--hf-config-path"),
        hf_overrides=flags.extra_object("--hf-overrides"),
        config_format="hf",
        enforce_eager=True,
        language_model_only=True,
    )
    # A config sets variables for its engine, and the engine that follows has another config.
    with patch.dict(os.environ):
        model_config = arguments.create_model_config()
        model_config.quantization = None
        renderer = renderer_from_config(VllmConfig(model_config=model_config))
    model_config.max_model_len = _ANY_LENGTH
    chat = {
        "chat_template": template_from_flags(flags),
        "chat_template_content_format": flags.extra_value("--chat-template-content-format")
        or "auto",
    }
    build = partial(
        OnlineRenderer, model_config, renderer, request_logger=None, enable_auto_tools=True
    )
    if "chat_template" in inspect.signature(OnlineRenderer).parameters:
        online = build(**chat)
        return online, online
    # From 0.36, the renderer within it has them.
    for name, value in chat.items():
        setattr(renderer.chat_template_config, name, value)
    return build(), renderer.chat_template_config
