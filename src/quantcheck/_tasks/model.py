"""An lm-eval model that turns text into token requests as its vLLM backend does, and runs none."""

from collections import Counter
from collections.abc import Callable
from typing import Any

from lm_eval.api.model import TemplateLM
from lm_eval.models.utils import (
    has_bos_prefix,
    maybe_truncate,
    normalize_gen_kwargs,
    postprocess_generated_text,
)
from lm_eval.utils import get_rolling_token_windows, make_disjoint_window

from quantcheck._errors import QuantcheckError
from quantcheck._schema.tasks import Sampling, TaskReply, TaskRequest

# Settings that change nothing at these values.
_NEUTRAL = {"num_beams": 1, "repetition_penalty": 1, "min_p": 0, "n": 1, "num_return_sequences": 1}


class RequestingModel(TemplateLM):  # type: ignore[misc]
    """Hands each request to `reply_to`, which notes it or looks up an engine's reply."""

    def __init__(
        self, tokenizer: Any, context: int, reply_to: Callable[[TaskRequest], TaskReply]
    ) -> None:
        super().__init__()
        self.tokenizer, self._context, self._reply_to = tokenizer, context, reply_to
        self._repeats: Counter[str] = Counter()

    @property
    def eot_token_id(self) -> int:
        return self.tokenizer.eos_token_id

    @property
    def prefix_token_id(self) -> int:
        first = self.tokenizer.bos_token_id
        return self.eot_token_id if first is None else first

    def tok_encode(
        self, string: str, add_special_tokens: bool | None = None, **_: Any
    ) -> list[int]:
        has_prefix = has_bos_prefix(string, self.tokenizer.decode(self.prefix_token_id))
        adds = add_special_tokens is not False and not has_prefix
        return self.tokenizer.encode(string, add_special_tokens=adds) if string else []

    def _loglikelihood_tokens(
        self, requests: list[tuple[Any, list[int], list[int]]], **_: Any
    ) -> list[tuple[float, bool]]:
        replies = (self._score(context, continuation) for _, context, continuation in requests)
        return [(reply.logprob, reply.is_greedy) for reply in replies]

    def loglikelihood_rolling(self, requests: list[Any], **_: Any) -> list[float]:
        def total(text: str) -> float:
            windows = get_rolling_token_windows(
                self.tok_encode(text), self.prefix_token_id, self._context - 2, context_len=1
            )
            return sum(self._score(*make_disjoint_window(window)).logprob for window in windows)

        return [total(*request.args) for request in requests]

    def generate_until(self, requests: list[Any], **_: Any) -> list[str]:
        return [self._generate(request.task_name, *request.args) for request in requests]

    def _score(self, context: list[int], continuation: list[int]) -> TaskReply:
        # An engine must have room for one more token.
        token_ids = (context + continuation)[1 - self._context :]
        if not (scored := min(len(continuation), len(token_ids) - 1)):
            return TaskReply(is_greedy=True)
        return self._reply_to(TaskRequest(token_ids=token_ids, scored=scored))

    def _generate(self, task: str, context: str, given: dict[str, Any]) -> str:
        settings = dict(normalize_gen_kwargs(given))
        stop = [text for text in settings.pop("until") if text]
        token_ids, max_tokens = maybe_truncate(
            self.tok_encode(context) or [self.prefix_token_id],
            max_gen_toks=settings.pop("max_gen_toks"),
            max_model_len=self._context,
        )
        if max_tokens >= self._context:
            raise QuantcheckError(
                f"{task} generates {max_tokens:,} tokens, and the context is {self._context:,}."
            )
        sampling = {name: settings.pop(name, None) for name in ("temperature", "top_p", "top_k")}
        del settings["do_sample"]
        if others := [name for name in settings if settings[name] != _NEUTRAL.get(name)]:
            raise QuantcheckError(f"{task} generates with {others[0]}, which can't be passed on.")
        request = TaskRequest(token_ids=token_ids, max_tokens=max_tokens, stop=stop)
        if sampling["temperature"]:
            # Each repeat has its own seed, and both models get the same.
            self._repeats[request.digest] += 1
            known = {name: value for name, value in sampling.items() if (value or 0) > 0}
            sampled = Sampling(seed=self._repeats[request.digest], **known)
            request = TaskRequest(**request.model_dump(exclude={"sampling"}), sampling=sampled)
        return postprocess_generated_text(self._reply_to(request).text, stop, None)
