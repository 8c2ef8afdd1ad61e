"""The one list of a model's files, by what each is for.

The cache's key, recordings, repair and the output guard all go by it. A file that is not named here
is its owner's: it is never hashed, recorded, taken from the reference or deleted.
"""

import os
import re
from collections.abc import Iterable, Iterator
from fnmatch import fnmatchcase
from pathlib import Path, PurePosixPath
from typing import Any

from quantcheck._checkpoint.files import read_json_object
from quantcheck._errors import DamagedFileError, trying_to

WEIGHTS = ("*.safetensors", "*.bin", "*.pt", "*.pth", "*.gguf")
INDEXES = ("*.safetensors.index.json", "*.bin.index.json")
# Some quantizers keep a second copy of config.json's `quantization_config` in one of these.
QUANTIZATION_CONFIGS = ("quantize_config.json", "quant_config.json", "quantization_config.json")
CONFIGS = (
    *("config.json", "config.[0-9]*.json", "params.json", "generation_config.json"),
    *(*QUANTIZATION_CONFIGS, "hf_quant_config.json", "adapter_config.json"),
)
# As transformers' tokenizers and mistral_common name them.
VOCABULARIES = (
    *("tokenizer.json", "tokenizer.[0-9]*.json", "tokenizer.tok.json", "vocab.json", "vocab.txt"),
    *("tokenizer.model", "tokenizer.model.v[0-9]*", "tekken.json", "*.tiktoken", "tiktoken.model"),
    *("spiece.model", "sentencepiece.model", "sentencepiece.bpe.model", "spm.model"),
)
TOKENIZER = (
    *(*VOCABULARIES, "merges.txt", "bpe.codes", "emoji.json"),
    *("tokenizer_config.json", "special_tokens_map.json", "added_tokens.json"),
)
CHAT_TEMPLATES = ("chat_template.jinja", "chat_template.json", "additional_chat_templates/*.jinja")
PROCESSOR = (
    *("processor_config.json", "preprocessor_config.json"),
    *("video_preprocessor_config.json", "audio_tokenizer_config.json"),
)
# Which of these a loader imports is for `code_files` to say.
CODE = ("*.py",)
CARD = ("README.md", "LICENSE*", "NOTICE*", ".gitattributes")
# How the weights were made.
RECIPES = ("recipe.yaml", "quantcheck-repair.json")

# The files, other than weights and code, that decide what a model computes or is asked.
SETTINGS = (*CONFIGS, *INDEXES, *TOKENIZER, *CHAT_TEMPLATES, *PROCESSOR)

_MODULE = r"[\w-]+(?:\.[\w-]+)*"
_RELATIVE_IMPORT = re.compile(
    rf"^[ \t]*from[ \t]+(\.+)({_MODULE})?[ \t]+import[ \t]+(\([^)]*|.*)", re.MULTILINE
)
_QUOTED_FILE_NAME = re.compile(r"""["']/?(\w[\w.-]{0,99}\.\w{1,12})["']""")


def matches(name: str, patterns: Iterable[str]) -> bool:
    """Whether a path within a model's folder is one of these. A `*` does not cross a `/`."""
    return any(
        name.count("/") == pattern.count("/") and fnmatchcase(name, pattern) for pattern in patterns
    )


def names_in(folder: Path, patterns: Iterable[str]) -> set[str]:
    """The folder's files that match, as paths within it."""
    paths = (path for pattern in patterns for path in folder.glob(pattern))
    return {path.relative_to(folder).as_posix() for path in paths if os.path.isfile(path)}


def holds_model(folder: Path) -> bool:
    """Whether a folder has a config and weights. Two files suffice, so a damaged model counts."""
    has_config = any(os.path.exists(folder / name) for name in ("config.json", "params.json"))
    return has_config and any(any(folder.glob(pattern)) for pattern in (*WEIGHTS, *INDEXES))


def settings_files(folder: Path) -> set[Path]:
    """Every file but the weights that a loader reads."""
    names = names_in(folder, SETTINGS) | code_files(folder) | tokenizer_code_files(folder)
    return {folder / name for name in names}


def code_files(folder: Path, wanted: str = "") -> set[str]:
    """The modules that the configs' `auto_map`s name, and those that they import.

    `wanted` is a regex that picks among the auto classes, such as AutoModelForCausalLM.
    """
    waiting = [
        PurePosixPath(*module.split("."))
        for name in names_in(folder, ("config.json", "tokenizer_config.json", *PROCESSOR))
        for auto_class, module in _auto_map(folder / name)
        if re.search(wanted, auto_class)
    ]
    found: set[str] = set()
    while waiting:
        module = waiting.pop()
        for name in (f"{module}.py", f"{module}/__init__.py"):
            if name not in found and os.path.isfile(folder / name):
                found.add(name)
                waiting += _imported(name, _source(folder / name))
    return found


def tokenizer_code_files(folder: Path) -> set[str]:
    """A custom tokenizer's or processor's modules, with the vocabulary files that they name.

    Modules that the model's own code needs too are left out.
    """
    modules = code_files(folder, "Tokenizer|Processor|FeatureExtractor")
    modules -= code_files(folder, "Config|Model")
    named = {
        name for module in modules for name in _QUOTED_FILE_NAME.findall(_source(folder / module))
    }
    known = (*SETTINGS, *WEIGHTS, *CODE, *CARD, *RECIPES)
    return modules | {
        name for name in named if os.path.isfile(folder / name) and not matches(name, known)
    }


def _auto_map(path: Path) -> Iterator[tuple[str, str]]:
    """Each auto class with a module of this folder. `org/repo--module.Class` is another's."""
    try:
        parts: list[Any] = [read_json_object(path)]
    except DamagedFileError:
        # No loader gets as far as its code, and lint reports the file.
        return
    for part in parts:
        parts += (value for value in part.values() if isinstance(value, dict))
        classes = part.get("auto_map")
        # An old tokenizer_config.json has only the pair of a slow and a fast tokenizer.
        classes = classes if isinstance(classes, dict) else {"AutoTokenizer": classes}
        for auto_class, named in classes.items():
            for reference in named if isinstance(named, list) else [named]:
                if found := re.fullmatch(rf"({_MODULE})\.\w+", str(reference)):
                    yield auto_class, found[1]


def _imported(name: str, source: str) -> Iterator[PurePosixPath]:
    """What a module's relative imports may be, within the model's folder."""
    packages = PurePosixPath(name).parents
    for dots, module, members in _RELATIVE_IMPORT.findall(source):
        if len(dots) <= len(packages):
            base = packages[len(dots) - 1].joinpath(*module.split("."))
            if module:
                yield base
            yield from (base / member for member in re.findall(r"\w+", members))


def _source(path: Path) -> str:
    with trying_to("read", path):
        return path.read_text(encoding="utf-8", errors="replace")
