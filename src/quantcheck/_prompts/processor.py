"""A model's processor, which turns images into `pixel_values` and expands their placeholders."""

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
from quantcheck._prompts.templates import template_from_flags, vllm_renderer

# What processors call cutting an image into tiles, each of which goes through the vision tower.
_TILING = ("do_image_splitting", "crop_to_patches", "do_pan_and_scan")


@dataclass(frozen=True, slots=True, eq=False)
class ProcessedPrompt:
    """One prompt's images and token ids, as one processor prepares them."""

    processor: "Processor"
    images: list[Any]
    # The SHA-256 of each image's `pixel_values`.
    digests: list[str]
    # The prompt with one placeholder for each image, and then with each expanded to its tokens.
    text: str
    token_ids: list[int]
    expanded_ids: list[int]

    @property
    def outputs(self) -> tuple[list[str], list[int], list[int]]:
        """What the processor produced, which is equal where two processors agree."""
        return self.digests, self.token_ids, self.expanded_ids


@dataclass
class Processor:
    """A transformers processor. Every method raises UnmeasurableError where that fails."""

    folder: Path
    loaded: Any
    # The keywords for each call, as `--mm-processor-kwargs` gives them.
    settings: dict[str, Any]
    # Only the flags that change how a chat is rendered are used.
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
        """Load a model's processor. Without `tiles`, it is asked for one view of each image."""
        from transformers import AutoProcessor

        with explained("can't be loaded", UnmeasurableError):
            loaded = AutoProcessor.from_pretrained(folder, trust_remote_code=trusts_code)
            off = [
                option
                for option in _TILING
                if getattr(loaded.image_processor, option, False) and not tiles
            ]
        return cls(folder, loaded, dict.fromkeys(off, False) | settings, flags or EngineFlags())

    def prepare(self, prompt: Prompt) -> ProcessedPrompt:
        images = list(map(decoded, prompt.images))
        with explained("fails on an image", UnmeasurableError):
            text = self._text(prompt)
            unexpanded = self.loaded.tokenizer(text, add_special_tokens=False, verbose=False)
            expanded = self.inputs(text, images)["input_ids"][0].tolist()
            digests = list(map(self._digest, prompt.images))
        if len(expanded) <= len(unexpanded["input_ids"]):
            raise UnmeasurableError("gives an image no place in the prompt")
        return ProcessedPrompt(self, images, digests, text, list(unexpanded["input_ids"]), expanded)

    def inputs(self, text: str, images: list[Any]) -> Any:
        """The keyword arguments for a transformers model: `input_ids`, `pixel_values` and so on."""
        fixed = {"add_special_tokens": False, "return_tensors": "pt"}
        return self.loaded(text=[text], images=[images], **self.settings | fixed)

    def _text(self, prompt: Prompt) -> str:
        """The rendered chat, with one placeholder for each image."""
        tokenizer = self.loaded.tokenizer
        template = template_from_flags(self.flags) or self.loaded.chat_template
        template = template or tokenizer.chat_template
        if isinstance(template, dict):
            template = template["default"]
        if template is None:
            if renderer := vllm_renderer(self.folder, self.flags, tokenizer):
                raise UnmeasurableError(f"vLLM renders it with {renderer}, which is not run here")
            # A base model continues the text that follows its images.
            placeholder = getattr(self.loaded, "boi_token", None) or str(self.loaded.image_token)
            return placeholder * len(prompt.images) + "\n\n".join(
                map(message_text, prompt.messages or ())
            )
        return rendered(prompt, tokenizer, template, self.flags)

    def _digest(self, url: str) -> str:
        """The SHA-256 of an image's `pixel_values`."""
        if url not in self._digests:
            settings = self.settings | self.settings.get("images_kwargs", {})
            accepted = self.loaded.image_processor.valid_kwargs.__annotations__
            outputs = self.loaded.image_processor(
                [[decoded(url)]],
                **{name: value for name, value in settings.items() if name in accepted}
                | {"return_tensors": "np"},
            )
            digest = hashlib.sha256()
            for name in sorted(key for key in outputs if key.startswith("pixel_values")):
                # Rounded, since two ways of scaling differ in the last bit.
                digest.update(f"{outputs[name].shape}".encode())
                digest.update(outputs[name].astype("float16").tobytes())
            self._digests[url] = digest.hexdigest()
        return self._digests[url]
