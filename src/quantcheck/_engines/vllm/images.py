"""Requests as vLLM's prompts, with their images."""

import copy
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from typing import Any

from vllm.multimodal import MULTIMODAL_REGISTRY

from quantcheck._engines.interface import Launch, Request
from quantcheck._errors import UnmeasurableError, explained


class ImageFeed:
    """Has vLLM compute `pixel_values` with the files of whichever processor a request names."""

    def __init__(self, core: Any, launch: Launch) -> None:
        self._core, self._own = core, launch.checkpoint.folder
        self._flagged = launch.flags.extra_object("--mm-processor-kwargs")
        self._processor_in = cache(self._load)
        if launch.max_images:
            # vLLM hands transformers its tokenizer, which is then copied for every part of a
            # processor. That takes longer than all the images, and one thread needs no copy.
            vars(core.tokenizer)["__deepcopy__"] = lambda _: core.tokenizer

    @contextmanager
    def prompt(self, request: Request, request_id: str) -> Iterator[dict[str, Any]]:
        """The request as vLLM's prompt. Its processor is in place until the block ends."""
        prompt: dict[str, Any] = {"prompt_token_ids": request.token_ids}
        if (images := request.images) is None:
            yield prompt
            return
        # The vision tower runs once for equal pixels, unless their UUIDs differ.
        suffix = request_id if request.skips_encoder_cache else ""
        renderer, folder = self._core.renderer, images.processor.folder
        own, uuids = renderer.mm_processor, [digest + suffix for digest in images.digests]
        modality, items = "image", list[Any](images.images)
        if "vision_chunk" in own.info.supported_mm_limits:
            # Kimi K2.5 takes images and video as one modality.
            modality = "vision_chunk"
            items = [
                {"type": "image", "image": image, "uuid": uuid}
                for image, uuid in zip(images.images, uuids, strict=True)
            ]
        prompt["multi_modal_data"], prompt["multi_modal_uuids"] = (
            {modality: items},
            {modality: uuids},
        )
        prompt["mm_processor_kwargs"] = images.processor.settings
        is_own = folder == self._own and self._flagged.items() <= images.processor.settings.items()
        try:
            renderer.mm_processor = own if is_own else self._processor_in(folder)
            yield prompt
        finally:
            renderer.mm_processor = own

    def _load(self, folder: Path) -> Any:
        config = copy.copy(self._core.vllm_config.model_config)
        config.model = str(folder)
        config.multimodal_config = copy.copy(config.multimodal_config)
        config.multimodal_config.mm_processor_kwargs = None
        with explained("vLLM can't take the reference's processor", UnmeasurableError):
            return MULTIMODAL_REGISTRY.create_processor(config, tokenizer=self._core.tokenizer)
