"""Runs requests on a transformers model, in this process."""

import itertools
import math
import traceback
from collections.abc import Callable, Iterator
from typing import Any

import torch
import transformers
from torch import Tensor

from quantcheck._checkpoint.dtypes import serving_dtype
from quantcheck._engines.interface import (
    TOP_LOGPROBS,
    Completion,
    Engine,
    Launch,
    Request,
)
from quantcheck._engines.loaded import device_name, plain_settings
from quantcheck._engines.transformers.adapter import TransformersAdapter
from quantcheck._engines.upcasting import upcast_slow_matmuls
from quantcheck._errors import UnmeasurableError, why_unmeasured
from quantcheck._hooks import rpc
from quantcheck._hooks.worker import Worker
from quantcheck._prompts.processor import ProcessedPrompt
from quantcheck._schema.measurements import EngineInfo
from quantcheck._schema.tasks import Sampling

_MAX_NUM_SEQS = 16


class TransformersEngine(Engine):
    def __init__(self, launch: Launch) -> None:
        if not torch.cuda.is_available():
            upcast_slow_matmuls()
        self._model = self._load(launch)
        self._adapter = TransformersAdapter(self._model)
        self._worker = Worker(self._adapter)
        # vLLM stops on the tokenizer's end token and on the generation config's.
        listed = self._model.generation_config.eos_token_id
        self._stop_tokens = {
            launch.eos_token_id,
            *(listed if isinstance(listed, list) else [listed]),
        }

    def info(self) -> EngineInfo:
        return EngineInfo(
            name="transformers",
            version=transformers.__version__,
            device=device_name(self._adapter.device.type),
            dtype=str(self._adapter.dtype).removeprefix("torch."),
            implementation=type(self._model).__name__,
            settings=plain_settings(self._adapter.config),
        )

    def run(self, requests: list[Request], on_step: Callable[[float], None]) -> list[Completion]:
        completions = [Completion() for _ in requests]
        batches = _batches(requests)
        with torch.inference_mode():
            for number, batch in enumerate(batches):
                for fraction in self._complete(batch, requests, completions):
                    on_step((number + fraction) / len(batches))
        return completions

    def call(self, call: Callable[..., Any], arguments: dict[str, Any]) -> list[Any]:
        try:
            return [rpc.run(self._worker, call, arguments)]
        except Exception as error:
            traceback.print_exc()
            raise UnmeasurableError(why_unmeasured(error)) from error

    def _load(self, launch: Launch) -> Any:
        folder, trust = launch.checkpoint.folder, launch.flags.trusts_code
        config = transformers.AutoConfig.from_pretrained(folder, trust_remote_code=trust)
        # Like vLLM, this runs only the part of an omni model that writes text.
        config = getattr(config, "thinker_config", config)
        loader: Any = transformers.AutoModelForCausalLM
        if type(config) in transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING:
            loader = transformers.AutoModelForImageTextToText
        model = loader.from_pretrained(
            folder,
            config=config,
            dtype=getattr(torch, serving_dtype(launch.checkpoint, launch.flags.dtype)),
            use_safetensors=True,
            trust_remote_code=trust,
            **self._placement(loader, config, launch),
        )
        return model.eval()

    def _placement(self, loader: Any, config: Any, launch: Launch) -> dict[str, Any]:
        return {"device_map": "auto" if torch.cuda.is_available() else None}

    def _complete(
        self, batch: list[int], requests: list[Request], completions: list[Completion]
    ) -> Iterator[float]:
        """Generate for one left-padded batch, and yield the fraction done after each step."""
        adapter, steps = self._adapter, max(requests[index].max_tokens for index in batch)
        prompts, image_inputs = [requests[index].token_ids for index in batch], {}
        if images := requests[batch[0]].images:
            prompts = [images.expanded_ids + prompts[0][len(images.token_ids) :]]
            completions[batch[0]].expanded_ids = prompts[0]
            image_inputs = self._image_inputs(images, prompts[0])
        longest = max(map(len, prompts))
        ids = torch.tensor([[0] * (longest - len(prompt)) + prompt for prompt in prompts])
        mask = torch.tensor(
            [[0] * (longest - len(prompt)) + [1] * len(prompt) for prompt in prompts]
        )
        generators = {
            index: torch.Generator().manual_seed(getattr(requests[index].sampling, "seed", 0))
            for index in batch
        }
        cache = None
        for step in range(steps):
            adapter.requests = batch
            adapter.positions = (mask.cumsum(1) - 1).clamp(min=0)[:, -ids.shape[1] :]
            # Around an image, a model counts positions in its own way.
            counted = {"attention_mask": mask, "position_ids": adapter.positions}
            given = {"input_ids": ids} | (counted if not images else {} if step else image_inputs)
            output = self._model(
                **{name: tensor.to(adapter.device) for name, tensor in given.items()},
                past_key_values=cache,
                use_cache=steps > 1,
                logits_to_keep=1,
            )
            cache, logits = output.get("past_key_values"), output.logits[:, -1]
            if adapter.logits_filter:
                logits = adapter.logits_filter(logits, batch)
            for index, logprobs in zip(batch, logits.float().cpu().log_softmax(-1), strict=True):
                self._extend(completions[index], requests[index], logprobs, generators[index])
            yield (step + 1) / steps
            if all(_has_ended(completions[index], requests[index]) for index in batch):
                return
            ids = torch.tensor([completions[index].token_ids[-1:] for index in batch])
            mask = torch.cat([mask, torch.ones_like(ids)], dim=1)

    def _image_inputs(self, images: ProcessedPrompt, token_ids: list[int]) -> dict[str, Tensor]:
        """The processor's `pixel_values` and token types. An answer's tokens count as text."""
        inputs = images.processor.inputs(images.text, images.images).to(self._adapter.dtype)
        added = (0, len(token_ids) - len(images.expanded_ids))
        return {
            name: torch.nn.functional.pad(tensor, added)
            if name.endswith("token_type_ids")
            else tensor
            for name, tensor in inputs.items()
            if name not in ("input_ids", "attention_mask")
        }

    def _extend(
        self, completion: Completion, request: Request, logprobs: Tensor, generator: torch.Generator
    ) -> None:
        if _has_ended(completion, request):
            return
        token = int(logprobs.argmax())
        if request.sampling and math.isfinite(logprobs[token]):
            probabilities = _warped(logprobs, request.sampling).softmax(0)
            token = int(torch.multinomial(probabilities, 1, generator=generator))
        if not completion.token_ids:
            values, tokens = logprobs.topk(TOP_LOGPROBS)
            completion.first_top_logprobs = dict(zip(tokens.tolist(), values.tolist(), strict=True))
        completion.token_ids.append(token)
        completion.logprobs.append(float(logprobs[token]))
        completion.stopped = token in self._stop_tokens and not request.ignore_eos


def _has_ended(completion: Completion, request: Request) -> bool:
    ids, ends_after = completion.token_ids, request.ends_after
    is_cut = bool(ids and ends_after and ends_after(ids))
    return completion.stopped or len(ids) == request.max_tokens or is_cut


def _warped(logprobs: Tensor, sampling: Sampling) -> Tensor:
    scores = logprobs[None] / sampling.temperature
    if sampling.top_k:
        scores = transformers.TopKLogitsWarper(sampling.top_k)(None, scores)
    if sampling.top_p < 1:
        scores = transformers.TopPLogitsWarper(sampling.top_p)(None, scores)
    return scores[0]


def _batches(requests: list[Request]) -> list[list[int]]:
    """Batches of request indices. Image prompts and scored sequences go alone, with no padding."""
    indices = iter(range(len(requests)))
    go_alone = all(request.max_tokens == 1 or request.images for request in requests)
    size = 1 if go_alone else _MAX_NUM_SEQS
    return list(iter(lambda: list(itertools.islice(indices, size)), []))
