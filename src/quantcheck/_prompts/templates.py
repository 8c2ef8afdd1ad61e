"""Which chat template vLLM takes for a model, read from its files and flags."""

import importlib.util
import os
from pathlib import Path
from typing import Any

from quantcheck._checkpoint.files import read_json_object
from quantcheck._errors import QuantcheckError, trying_to
from quantcheck._options.flags import EngineFlags

# How the class names start of the models whose chats vLLM renders with code of its own.
_RENDERED_BY_CODE = ("DeepseekV32", "DeepseekV4", "HYV4VL", "Inkling", "KimiK3", "MoonshotKimia")
_JINJA_MODES = (None, "auto", "hf", "slow")
# The model types for which vLLM has a template, if the checkpoint has none.
FALLBACK_TYPES = (
    *("blip-2", "clip", "colpali", "deepseek_ocr", "deepseek_ocr2", "deepseek_vl_v2", "minicpmv"),
    *("minicpmv4_6", "minicpmv4_7", "paligemma", "siglip", "siglip2"),
    *("unlimited-ocr", "unlimited_ocr", "minicpm_ocr", "openvla", "shieldgemma2"),
)
_MISTRAL_FILES = ("tekken.json", "tokenizer.model.v*")


def tokenizer_folder(folder: Path, flags: EngineFlags) -> Path:
    return Path(flags.extra_value("--tokenizer") or folder)


def template_from_flags(flags: EngineFlags) -> str | None:
    """The text of `--chat-template`: a file, one that comes with vLLM, or the template itself."""
    if (value := flags.extra_value("--chat-template")) is None:
        return None
    paths = [value]
    if (vllm := importlib.util.find_spec("vllm")) and vllm.origin:
        paths.append(str(Path(vllm.origin).parent / "transformers_utils/chat_templates" / value))
    for path in filter(os.path.isfile, paths):
        with trying_to("read", path):
            return Path(path).read_text(encoding="utf-8", errors="replace")
    if not set(value) & set("{}\n"):
        raise QuantcheckError("--chat-template is neither a file here nor a Jinja template.")
    return value


def processor_template(folder: Path) -> str | None:
    """A processor's own template, which vLLM prefers for a chat without tools."""
    if not any(folder.glob("*processor_config.json")):
        return None
    for name in ("chat_template.json", "processor_config.json"):
        template = _json_if_present(folder / name).get("chat_template")
        if isinstance(template, str):
            return template
    return None


def mistral_files(folder: Path) -> list[Path]:
    return sorted(path for pattern in _MISTRAL_FILES for path in folder.glob(pattern))


def vllm_renderer(folder: Path, flags: EngineFlags, tokenizer: Any) -> str | None:
    """The name of what renders the model's chats, if that is not its own Jinja template."""
    mode, home = flags.extra_value("--tokenizer-mode"), tokenizer_folder(folder, flags)
    if mode not in _JINJA_MODES:
        return f"--tokenizer-mode {mode}"
    config = _json_if_present(Path(flags.extra_value("--hf-config-path") or folder, "config.json"))
    config |= flags.extra_object("--hf-overrides")
    if config.get("model_type") == "gpt_oss" and has_harmony_vocab(tokenizer):
        return "Harmony"
    has_template = bool(
        template_from_flags(flags) or tokenizer.chat_template or processor_template(home)
    )
    if mode in (None, "auto"):
        classes = config.get("architectures")
        for name in map(str, classes if isinstance(classes, list) else ()):
            if name.startswith(_RENDERED_BY_CODE):
                return f"its own code for {name}"
        if mistral_files(home) and (
            not has_template or any(home.glob("consolidated*.safetensors"))
        ):
            return "mistral_common"
    if not has_template and config.get("model_type") in FALLBACK_TYPES:
        return f"its own template for {config['model_type']}"
    return None


def has_harmony_vocab(tokenizer: Any) -> bool:
    """Whether a tokenizer has Harmony's vocabulary, whose ids mean nothing to another model."""
    return "<|channel|>" in tokenizer.get_added_vocab()


def _json_if_present(path: Path) -> dict[str, Any]:
    return read_json_object(path) if path.is_file() else {}
