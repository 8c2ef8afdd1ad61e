"""A model's processor, which turns a prompt's pictures into pixels and gives them a place in it."""

import hashlib
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from quantcheck._errors import UnmeasurableError, explained
from quantcheck._options.flags import EngineFlags
from quantcheck._prompts.images import decoded
from quantcheck._prompts.jinja_encoder import rendered
from quantcheck._prompts.messages import message_text
from quantcheck._prompts.rows import Prompt
from quantcheck._prompts.templates import given_template, vllm_renderer

# What processors call cutting a picture into tiles, each of which goes through the tower.
_TILING = ("do_image_splitting", "crop_to_patches", "do_pan_and_scan")


@dataclass(frozen=True, slots=True, eq=False)
class ProcessedPrompt:
    """One prompt's, as one processor prepares them."""

    processor: "Processor"
    images: list[Any]
    # Of each one's pixels.
    digests: list[str]
    # The prompt with one mark for each picture, and with all of their tokens in its place.
    text: str
    token_ids: list[int]
    filled_ids: list[int]

    @property
    def made(self) -> tuple[list[str], list[int], list[int]]:
        """Equal where two processors have done the same."""
        return self.digests, self.token_ids, self.filled_ids


@dataclass
class Processor:
    """Every method raises UnmeasurableError where transformers can't do it."""

    folder: Path
    loaded: Any
    # For each call, as `--mm-processor-kwargs` gives them.
    settings: dict[str, Any]
    # Those of them that change how a chat is rendered are used.
    flags: EngineFlags
    _digests: dict[str, str] = field(default_factory=dict)

    @classmethod
    def load(
        cls,
        folder: Path,
        settings: dict[str, Any],
        *,
        trusts_code: bool,
        tiles: bool = True,
        flags: EngineFlags | None = None,
    ) -> "Processor":
        from transformers import AutoProcessor

        with explained("can't be loaded", UnmeasurableError):
            loaded = AutoProcessor.from_pretrained(folder, trust_remote_code=trusts_code)
            off = [it for it in _TILING if getattr(loaded.image_processor, it, False) and not tiles]
        return cls(folder, loaded, dict.fromkeys(off, False) | settings, flags or EngineFlags())

    def prepare(self, prompt: Prompt) -> ProcessedPrompt:
        images = list(map(decoded, prompt.images))
        with explained("fails on a picture", UnmeasurableError):
            text = self._text(prompt)
            marked = self.loaded.tokenizer(text, add_special_tokens=False, verbose=False)
            filled = self.inputs(text, images)["input_ids"][0].tolist()
            digests = list(map(self._digest, prompt.images))
        if len(filled) <= len(marked["input_ids"]):
            raise UnmeasurableError("gives a picture no place in the prompt")
        return ProcessedPrompt(self, images, digests, text, list(marked["input_ids"]), filled)

    def inputs(self, text: str, images: list[Any]) -> Any:
        """What a transformers model takes."""
        fixed = {"add_special_tokens": False, "return_tensors": "pt"}
        return self.loaded(text=[text], images=[images], **self.settings | fixed)

    def _text(self, prompt: Prompt) -> str:
        tokenizer = self.loaded.tokenizer
        template = given_template(self.flags) or self.loaded.chat_template
        template = template or tokenizer.chat_template
        if isinstance(template, dict):
            template = template["default"]
        if template is None:
            if renderer := vllm_renderer(self.folder, self.flags, tokenizer):
                raise UnmeasurableError(f"vLLM renders it with {renderer}, which is not run here")
            # A base model continues the text that follows its pictures.
            mark = getattr(self.loaded, "boi_token", None) or str(self.loaded.image_token)
            return mark * len(prompt.images) + "\n\n".join(map(message_text, prompt.messages or ()))
        return rendered(prompt, tokenizer, template, self.flags)

    def _digest(self, url: str) -> str:
        if url not in self._digests:
            settings = self.settings | self.settings.get("images_kwargs", {})
            taken = self.loaded.image_processor.valid_kwargs.__annotations__
            made = self.loaded.image_processor(
                [[decoded(url)]],
                **{name: it for name, it in settings.items() if name in taken}
                | {"return_tensors": "np"},
            )
            digest = hashlib.sha256()
            for name in sorted(it for it in made if it.startswith("pixel_values")):
                # Rounded, since two ways of scaling differ in the last bit.
                digest.update(f"{made[name].shape}".encode())
                digest.update(made[name].astype("float16").tobytes())
            self._digests[url] = digest.hexdigest()
        return self._digests[url]
