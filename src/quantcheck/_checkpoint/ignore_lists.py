"""Ignore lists: the modules that stay in 16 bits, in each quantizer's own syntax."""

import ast
import json
import re
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable
from contextlib import suppress
from dataclasses import dataclass, field, replace
from fnmatch import fnmatchcase
from typing import Any, NamedTuple

from quantcheck._checkpoint.formats.base import RejectedError
from quantcheck._checkpoint.formats.patterns import Patterns
from quantcheck._checkpoint.fusion import fused_name
from quantcheck._errors import QuantcheckError

LLM_COMPRESSOR, AUTO_ROUND, GPTQ_MODEL = "llm-compressor", "AutoRound", "GPTQModel"
MODEL_OPT, QUARK = "ModelOpt", "Quark"
_LAYER = re.compile(r"(?<=\.)(\d+)(?=\.|$)")
_PROJECTION_QUANTIZERS = ("*weight_quantizer*", "*input_quantizer")


class IgnoreList(NamedTuple):
    # The quantizer's argument up to its value, such as "ignore=".
    keyword: str
    entries: list[Any] | dict[str, Any]

    def __str__(self) -> str:
        """The argument as Python source, to paste into a quantization script."""
        return self.keyword + json.dumps(self.entries).replace(": false}", ": False}")


@dataclass(frozen=True, slots=True)
class Recipe:
    """What a checkpoint shows of how it was quantized. A layer's experts are one module."""

    # None for a tool whose syntax is not known.
    quantizer: str | None = None
    # By their stored names.
    quantized: tuple[str, ...] = ()
    unquantized: tuple[str, ...] = ()
    # Stored name: the name in the model that transformers loads, where the two differ.
    module_names: dict[str, str] = field(default_factory=dict)
    has_quantized_cache: bool = False

    def module_name(self, stored: str) -> str:
        """The name that a stored module has in the model that transformers loads."""
        return self.module_names.get(stored, stored)

    def ignore_lists(self, kept: Collection[str] = ()) -> dict[str, IgnoreList]:
        """Each quantizer's ignore list, this checkpoint's own quantizer first.

        A list covers what is in 16 bits now, and every module within `kept`.
        """
        selection = _Selection(self, kept)
        quantizers = sorted(_SYNTAX, key=lambda quantizer: quantizer != self.quantizer)
        return {quantizer: _SYNTAX[quantizer](selection) for quantizer in quantizers}


class _Subtree(NamedTuple):
    name: str
    # False for a single projection.
    has_children: bool


class _Selection:
    """The fewest subtrees of the model that hold every 16-bit module and no quantized one."""

    def __init__(self, recipe: Recipe, kept: Collection[str]) -> None:
        self.recipe, wanted = recipe, set(kept)
        self.newly_kept = [
            name for name in recipe.quantized if not wanted.isdisjoint(_lineage(name))
        ]
        self.unquantized = [*recipe.unquantized, *self.newly_kept]
        quantized = set(recipe.quantized) - set(self.newly_kept)
        self.quantized = sorted(map(recipe.module_name, quantized))
        mixed = {outer for name in self.quantized for outer in _lineage(name)}
        subtrees = {}
        for name in map(recipe.module_name, self.unquantized):
            root = next((outer for outer in _lineage(name) if outer not in mixed), name)
            subtrees[root] = _Subtree(root, root != name or name.endswith(".experts"))
        self.subtrees = list(subtrees.values())

    def by_layer(self) -> list[tuple[_Subtree, list[str] | None]]:
        """The subtrees, merged where they differ only in their layer, with "{}" for its number.

        Each comes with its layers, or with None if no layer has anything quantized there.
        """
        layers = defaultdict[_Subtree, list[str]](list)
        for name, has_children in self.subtrees:
            layers[_Subtree(_in_any_layer(name), has_children)] += _LAYER.findall(name)[:1]
        mixed = {outer for name in self.quantized for outer in _lineage(_in_any_layer(name))}
        return [
            (subtree, sorted(numbers, key=int) if subtree.name in mixed else None)
            for subtree, numbers in layers.items()
        ]

    def regexes(self) -> list[str]:
        """The subtrees as regular expressions, to be matched from the start of a module's name."""
        found = []
        for subtree, layers in self.by_layer():
            number = "[0-9]+" if layers is None else f"({'|'.join(layers)})"
            end = r"\..*" if subtree.has_children else "$"
            found.append(number.join(map(re.escape, subtree.name.split("{}"))) + end)
        return found

    def globs(self) -> list[_Subtree]:
        """The subtrees as globs. A `*` spans dots, so it is used only where it catches no more."""
        found: list[_Subtree] = []
        for (name, has_children), layers in self.by_layer():
            starred = name.replace("{}", "*")
            if layers is not None or any(
                fnmatchcase(f"{other}.", f"{starred}.*") for other in self.quantized
            ):
                own = (subtree for subtree in self.subtrees if _in_any_layer(subtree.name) == name)
                found += (subtree for subtree in own if subtree.has_children == has_children)
            else:
                found.append(_Subtree(starred, has_children))
        return found


def _lineage(name: str) -> list[str]:
    """A module's ancestors, outermost first, and then itself."""
    parts = name.split(".")
    return [".".join(parts[:end]) for end in range(1, len(parts) + 1)]


def _in_any_layer(name: str) -> str:
    return _LAYER.sub("{}", name, count=1)


def _for_llm_compressor(selection: _Selection) -> IgnoreList:
    patterns = selection.regexes()
    entries = [name[:-1] if re.fullmatch(r"\w+\$", name) else f"re:{name}" for name in patterns]
    return IgnoreList("ignore=", entries)


def _for_auto_round(selection: _Selection) -> IgnoreList:
    """AutoRound's `layer_config`, which holds both stored names and module names.

    Its model-free mode matches stored names, and its other modes module names. It looks for a plain
    key anywhere in a name, and escapes a pattern's dots itself. It exports a plain key more
    faithfully, so a pattern is only for where that would catch too much.
    """
    stored = _Selection(replace(selection.recipe, module_names={}), selection.newly_kept)
    quantized = " ".join(f"{name}." for name in {*selection.quantized, *stored.quantized})
    keys = []
    for name, has_children in (*selection.globs(), *stored.globs()):
        plain = f"{name}." if has_children else name
        pattern = f"^{plain.replace('*', '[0-9]+')}{'.*' if has_children else '$'}"
        keys.append(pattern if "*" in name or plain in quantized else plain)
    return IgnoreList("layer_config=", {key: {"bits": 16, "act_bits": 16} for key in keys})


def _for_gptq_model(selection: _Selection) -> IgnoreList:
    """GPTQModel's `dynamic` rules.

    vLLM reads the exported rules too, and matches them against stored names with their shards
    fused.
    """
    recipe = selection.recipe
    fused = Recipe(
        None, tuple(map(fused_name, recipe.quantized)), tuple(map(fused_name, recipe.unquantized))
    )
    for_vllm = _Selection(fused, list(map(fused_name, selection.newly_kept))).regexes()
    # To vLLM, a layer's experts are one module.
    for_vllm = [re.sub(r"(?<=\.experts)\\\.\.\*$", "$", pattern) for pattern in for_vllm]
    return IgnoreList("dynamic=", {f"-:{name}": {} for name in [*selection.regexes(), *for_vllm]})


def _for_model_opt(selection: _Selection) -> IgnoreList:
    """ModelOpt's `quant_cfg` entries. They name quantizers, the KV cache's among them."""
    entries: list[dict[str, object]] = []
    for name, has_children in selection.globs():
        keeps_kv_quantizers = has_children and selection.recipe.has_quantized_cache
        ends = _PROJECTION_QUANTIZERS if keeps_kv_quantizers else ("*",)
        entries += ({"quantizer_name": f"{name}.{end}", "enable": False} for end in ends)
    return IgnoreList('config["quant_cfg"] += ', entries)


def _for_quark(selection: _Selection) -> IgnoreList:
    globs = selection.globs()
    return IgnoreList("exclude=", [f"{name}.*" if is_outer else name for name, is_outer in globs])


_SYNTAX: dict[str, Callable[[_Selection], IgnoreList]] = {
    LLM_COMPRESSOR: _for_llm_compressor,
    AUTO_ROUND: _for_auto_round,
    GPTQ_MODEL: _for_gptq_model,
    MODEL_OPT: _for_model_opt,
    QUARK: _for_quark,
}


def entries_in(ignore_list: object) -> list[str]:
    """The names, globs and patterns in one entry or a whole ignore list, as text or as objects."""
    if isinstance(ignore_list, dict):
        return entries_in(ignore_list.get("quantizer_name") or list(ignore_list))
    if not isinstance(ignore_list, str):
        if not isinstance(ignore_list, Iterable) or isinstance(ignore_list, bytes):
            raise QuantcheckError('restore takes names or globs, such as "layers.11".')
        return [entry for item in ignore_list for entry in entries_in(item)]
    value = (
        ignore_list.partition("=")[2]
        if re.match(r"\s*[\w\[\]\"']+\s*\+?=", ignore_list)
        else ignore_list
    )
    if value.lstrip().startswith(("[", "{")):
        for parse in (json.loads, ast.literal_eval):
            with suppress(ValueError, SyntaxError, TypeError, RecursionError):
                return entries_in(parse(value.strip().removesuffix(",")))
    return [ignore_list.strip()]


def matcher(entry: str) -> Callable[[str], bool]:
    """A test of whether a module's name matches one entry of any quantizer's ignore list.

    A glob may name a projection, or whatever holds it, and may leave out how its name starts.
    """
    if marked := re.match(r"re:|-:|(?=\^)", entry):
        try:
            pattern = Patterns({entry: entry[marked.end() :]})
        except RejectedError as error:
            raise QuantcheckError(f"restore: {error}.") from None
        return lambda name: pattern.first(name) is not None
    for end in (*_PROJECTION_QUANTIZERS, "*"):
        entry = entry.removesuffix(f".{end}")
    return lambda name: fnmatchcase(f".{name}.", f"*.{entry.strip('.')}.*")
