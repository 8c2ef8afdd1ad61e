"""Keeping secrets out of outputs: a value is shown only if it is known to be harmless."""

import json
import os
import re
from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import Any
from urllib.parse import unquote

from quantcheck._files import parse_json, require_shallow
from quantcheck._options.arguments import Argument, ValueKind, arguments_of, argv_of

MASK = "***"
_NUMBER = re.compile(r"[-+]?[\d._]{1,20}(e[-+]?\d+|[kmgt])?|auto|None", re.IGNORECASE)
_NAME = re.compile(r"[\w.:,+*<>/|-]{0,80}")
# A file, a Hub id or LoRA's `name=path`. A login or a query makes it neither.
_PATH = re.compile(r"(?!.*:.*@|[A-Z\d_]+=)[^\x00-\x1f?&{}\"]*")
_PATTERNS = {"number": _NUMBER, "name": _NAME, "path": _PATH}
# pathlib makes one slash of the two.
_URL = re.compile(
    r"(?P<scheme>\b[a-z][a-z\d+.-]{1,30}://?)(?P<login>\S*@)?"
    r"(?P<host>[^\s/?#'\"]*)(?P<path>[^\s?#'\"]*)(?P<query>[?#][^\s'\"]*)?",
    re.IGNORECASE,
)
# JSON keys whose text names a method, a class or a model.
_HARMLESS_KEYS = (
    *("architectures", "attention_backend", "backend", "base_model_name", "config_groups"),
    *("cudagraph_mode", "custom_ops", "device", "draft_sample_method", "dtype", "format"),
    *("hidden_act", "hidden_activation", "ignore", "ignored_layers", "kv_cache_dtype"),
    *("kv_connector", "kv_role", "layer_types", "linear", "method", "mode", "model"),
    *("model_type", "modules_to_not_convert", "moe", "moe_backend", "name", "path"),
    *("pooling_type", "quant_algo", "quant_method", "quantization", "reasoning_effort"),
    *("reasoning_end_str", "reasoning_parser", "reasoning_start_str", "revision", "rope_type"),
    *("scoring_func", "splitting_ops", "strategy", "targets", "thinking_mode", "tokenizer"),
    *("topk_method", "torch_dtype", "type", "video_backend"),
)
# The same among `private` flags, whose other keys may mean anything.
_HARMLESS_PRIVATE_KEYS = (
    *("concurrency", "device", "engine_id", "kv_buffer_device", "kv_connector"),
    *("kv_parallel_size", "kv_rank", "kv_role", "memory_limit", "num_threads", "publisher"),
)
# Variables of the engine and its libraries. Those that hold a small number are switches and sizes.
_ENGINE_VARIABLE = re.compile(
    r"(VLLM|CUDA|NCCL|GLOO|OMP|MKL|(PY)?TORCH\w*|TRITON|FLASHINFER|HIP|ROCR|HSA|HF|TOKENIZERS)_\w+"
)
_SMALL_NUMBERS = re.compile(r"(-?\d{1,9}([,.|-]\d{1,4})*|true|false|)", re.IGNORECASE)
_NAMED_CHOICE = re.compile(
    r"VLLM_\w*(BACKEND|DTYPE|KERNELS?|LAYOUT|LEVEL|METHOD|PRECISION|QUANTIZATION)"
    r"|CUDA_(VISIBLE_DEVICES|DEVICE_ORDER)|NCCL_DEBUG|(NCCL|GLOO)_SOCKET_IFNAME"
    r"|OMP_WAIT_POLICY|PYTORCH_\w*ALLOC_CONF"
)
_FOLDER_VARIABLE = re.compile(
    r"HF_(HOME|HUB_CACHE)|LD_(PRELOAD|LIBRARY_PATH)|CUDA_HOME|VLLM_CACHE_ROOT"
)
_CREDENTIAL = re.compile(r"(^|_)(KEY|TOKEN|SECRET|PASSWORD|PASSWD|PIN|AUTH)(_ID)?$", re.IGNORECASE)
# A shorter secret is replaced only as a whole word, since it is also a part of other words.
_DISTINCTIVE = 8
_SHORTEST, _LONGEST_FRAGMENT = 3, 60


def masked_url(url: str) -> str:
    """A URL, or any text with URLs in it, without their logins and queries."""

    def masked(url: re.Match[str]) -> str:
        login = f"{MASK}@" if url["login"] else ""
        query = f"?{MASK}" if url["query"] else ""
        # An @ in the query leaves no telling where the host is.
        place = MASK if "?" in (url["login"] or "") else url["host"] + url["path"]
        return f"{url['scheme']}{login}{place}{query}"

    return _URL.sub(masked, url)


def is_harmless_variable(name: str, value: str) -> bool:
    """Whether an environment variable is known to be a switch, a size or a choice of kernel."""
    if _CREDENTIAL.search(name) or not _ENGINE_VARIABLE.fullmatch(name):
        return False
    is_choice = _NAMED_CHOICE.fullmatch(name) and _NAME.fullmatch(value) and "/" not in value
    return bool(is_choice or _SMALL_NUMBERS.fullmatch(value))


class Masked:
    """A command line without its secrets. `environment` is its `NAME=value` pairs."""

    def __init__(self, argv: Iterable[str], environment: Iterable[tuple[str, str]] = ()) -> None:
        self._secrets: set[str] = set()
        self._inherited = {
            value
            for name, value in os.environ.items()
            if _CREDENTIAL.search(name) and len(value) >= _DISTINCTIVE
        }
        self.assignments = [f"{name}={self._variable(name, value)}" for name, value in environment]
        self.argv = argv_of(map(self._argument, arguments_of(argv)))

    def scrubbed(self, text: str) -> str:
        """Another program's text, such as a log, without what was masked here or any URL's login.

        The credentials in this process's environment are left out too.
        """
        forms = {form for secret in self._secrets | self._inherited for form in _spellings(secret)}
        for form in sorted(forms, key=len, reverse=True):
            if len(form) >= _DISTINCTIVE:
                # The dots stay, since the end of the same value may follow them.
                text = text.replace(form, form.replace(form.strip(".") or form, MASK))
            elif form in text:
                text = re.sub(rf"(?<![\w/-]){re.escape(form)}(?![\w/-])", MASK, text)
        return masked_url(text)

    def _variable(self, name: str, value: str) -> str:
        if _FOLDER_VARIABLE.fullmatch(name):
            return self._text(value, _PATH)
        return value if is_harmless_variable(name, value) else self._hidden(value)

    def _argument(self, argument: Argument) -> Argument:
        kind, keys = argument.kind or "private", argument.key.rstrip("+").split(".")
        if not argument.key:
            return replace(
                argument, values=tuple(self._value(value, kind) for value in argument.values)
            )
        key = keys[-1] if kind == "settings" or len(keys) == 1 else ""
        return replace(
            argument, values=tuple(self._json(value, kind, key) for value in argument.values)
        )

    def _value(self, text: str, kind: ValueKind) -> str:
        if kind in ("path", "settings", "private") and text.lstrip().startswith("{"):
            return self._json(text, "settings" if kind == "path" else kind, None)
        return self._text(text, _PATTERNS.get(kind))

    def _json(self, text: str, kind: ValueKind, key: str | None) -> str:
        """A flag's JSON object, or the part of it under a dotted key."""
        try:
            value = parse_json(text)
        except ValueError:
            return self._hidden(text) if key is None else self._part(text, kind, key)
        require_shallow(value, "Bad engine flags")
        shown = self._part(value, kind, key)
        return text if shown == value else shown if isinstance(shown, str) else json.dumps(shown)

    def _part(self, value: Any, kind: ValueKind, key: str | None) -> Any:
        """A JSON value under `key`, with whatever is not known to be harmless masked."""
        is_settings = kind == "settings" and not _CREDENTIAL.search(key or "")
        is_known = key in (_HARMLESS_KEYS if is_settings else _HARMLESS_PRIVATE_KEYS)
        if isinstance(value, dict) and (is_settings or key is None):
            return {name: self._part(part, kind, name) for name, part in value.items()}
        if isinstance(value, list) and is_settings:
            return [self._part(part, kind, key) for part in value]
        if value is None or isinstance(value, bool):
            return value
        if isinstance(value, int | float) and (is_settings or is_known):
            return value
        if isinstance(value, str) and (is_settings or is_known):
            return self._text(value, _PATH if is_known else None)
        return self._hidden(value)

    def _text(self, text: str, harmless: re.Pattern[str] | None) -> str:
        is_suspect = "://" in text or text in self._inherited
        if harmless and harmless.fullmatch(text) and not is_suspect:
            return text
        return self._hidden(text)

    def _hidden(self, value: Any) -> str:
        """Remember a value as a secret, for `scrubbed`, and return the mask."""
        self._secrets.update(_pieces(value))
        return MASK


def _pieces(value: Any) -> Iterator[str]:
    """A masked value, and the parts of it that a program may quote alone."""
    if isinstance(value, dict | list):
        for part in value.values() if isinstance(value, dict) else value:
            yield from _pieces(part)
        # A key with digits in it is data, such as a token that maps to its user.
        yield from (key for key in value if isinstance(key, str) and re.search(r"\d", key))
    elif isinstance(value, str):
        yield value
        # The password in a URL, the key after "Bearer", or a string in broken JSON.
        parts = re.split(r"""[\s"'{}\[\],:/@?&=#]+""", value)
        yield from (part for part in parts if len(part) >= _DISTINCTIVE)
        yield from re.findall(r"://[^/:]*:([^/]+)@", value)
    elif len(str(value)) > len("65535"):
        yield str(value)


def _spellings(secret: str) -> Iterator[str]:
    """The forms of a secret in a log: plain, escaped, and cut short as pydantic does."""
    if len(secret) < _SHORTEST or secret == MASK:
        return
    yield from (secret, unquote(secret), json.dumps(secret)[1:-1], repr(secret)[1:-1])
    for length in range(_DISTINCTIVE - len("..."), min(len(secret), _LONGEST_FRAGMENT)):
        yield from (f"{secret[:length]}...", f"...{secret[-length:]}")
