"""The encoder for a model: vLLM's own renderer, or the model's Jinja template without it."""

import sys
from collections.abc import Iterator
from contextlib import redirect_stdout
from datetime import datetime
from functools import cached_property
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from quantcheck._errors import QuantcheckError, UnmeasurableError, explained
from quantcheck._options import roles
from quantcheck._options.flags import EngineFlags
from quantcheck._prompts.encode import load_tokenizer
from quantcheck._prompts.encoder import TEMPLATE_DATE, Encoder
from quantcheck._prompts.jinja_encoder import JinjaEncoder
from quantcheck._prompts.rows import Prompt
from quantcheck._prompts.templates import mistral_files, tokenizer_folder


def load_encoder(tokenizer: Any, folder: Path, flags: EngineFlags, *, in_vllm: bool) -> Encoder:
    """Load a model's encoder. Unless `in_vllm`, vLLM is used only for what it alone can do."""
    jinja = JinjaEncoder(tokenizer, folder, flags)
    needs_vllm = in_vllm or jinja.vllm_renderer or flags.only(roles.PARSERS).names
    if not (needs_vllm and find_spec("vllm")):
        return jinja
    # Without Mistral's own weights beside it, vLLM must be told to use Mistral's tokenizer.
    mode = "mistral" if jinja.vllm_renderer == "mistral_common" else "auto"
    try:
        return _from_vllm(tokenizer, folder, flags, flags.extra_value("--tokenizer-mode") or mode)
    except UnmeasurableError as error:
        # If it is the config that vLLM refuses, the engine is about to say so.
        jinja.why_not_vllm = str(error)
        return jinja


def _from_vllm(tokenizer: Any, folder: Path, flags: EngineFlags, mode: str) -> Encoder:
    # vLLM logs to the standard output, where a report may be due.
    with (
        redirect_stdout(sys.stderr),
        explained("its renderer does not start", UnmeasurableError, passing=(QuantcheckError,)),
    ):
        from quantcheck._engines.vllm.renderer import VllmEncoder

        return VllmEncoder(tokenizer, folder, flags, mode)


class Renderings:
    """Each way in which a healthy deployment may encode prompts with one model's files.

    Nothing is loaded until it is needed. Raises UnmeasurableError as an Encoder does.
    """

    def __init__(self, folder: Path, flags: EngineFlags, *, in_vllm: bool = False) -> None:
        self._folder, self._flags, self._in_vllm = folder, flags.without(roles.PARSING), in_vllm

    @property
    def is_base_model(self) -> bool:
        return self.encoder.is_base_model

    def of(
        self, prompt: Prompt, dates: tuple[datetime, ...] = (TEMPLATE_DATE,)
    ) -> Iterator[list[int] | None]:
        """The token ids in each way and on each date, or None where the chat is refused."""
        for encoder in self._encoders():
            for date in dates:
                yield encoder.try_encode(prompt, date)

    def _encoders(self) -> Iterator[Encoder]:
        yield self.encoder
        yield from self._others

    @cached_property
    def encoder(self) -> Encoder:
        """The encoder that vLLM would choose."""
        source = tokenizer_folder(self._folder, self._flags)
        with explained("the reference's tokenizer can't be loaded", UnmeasurableError):
            tokenizer = load_tokenizer(str(source), trust_remote_code=self._flags.trusts_code)
        return load_encoder(tokenizer, self._folder, self._flags, in_vllm=self._in_vllm)

    @cached_property
    def _others(self) -> list[Encoder]:
        """Mistral's models are served with Mistral's tokenizer, or with their Jinja template."""
        if not mistral_files(self._folder) or self._flags.extra_value("--tokenizer-mode"):
            return []
        tokenizer = self.encoder.tokenizer
        encoders = []
        for mode in ("mistral", "hf") if tokenizer.chat_template else ():
            flags = self._flags.followed_by(["--tokenizer-mode", mode])
            encoders.append(load_encoder(tokenizer, self._folder, flags, in_vllm=self._in_vllm))
        return encoders
