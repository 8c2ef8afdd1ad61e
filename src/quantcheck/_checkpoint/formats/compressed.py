"""compressed-tensors, as llm-compressor exports it."""

import re
from typing import Any, Literal

from pydantic import BaseModel, field_validator

from quantcheck._checkpoint.files import Checkpoint
from quantcheck._checkpoint.formats.base import (
    Bits,
    Choice,
    Format,
    GroupSize,
    Query,
    RejectedError,
    Size,
    UnknownSchemeError,
)
from quantcheck._checkpoint.formats.layouts import PLAIN, Layout
from quantcheck._checkpoint.formats.patterns import Patterns, marked
from quantcheck._checkpoint.schemes import Numbers
from quantcheck._schema.problems import NEWEST, OLDEST, Release, Scope

# A target may also be part of the name of the class that vLLM builds.
_CLASSES = {
    "head": "parallellmhead",
    "embedding": "vocabparallelembedding",
    "experts": "linear routedexperts fusedmoe",
}
# These classes give their embedding no name, so only a target that names its class reaches it.
_NAMELESS_EMBEDDING = {"llama": (0, 34), "mistral": NEWEST}
# Under this format, these classes build their tower and its projector with no quantization.
_PLAIN_TOWERS = ("kimi_k25", "kimi_k3")
# vLLM's compressed-tensors refuses an unknown key. It knows these too, each from a release on.
_OTHER_KEYS = {
    "observer": OLDEST,
    "observer_kwargs": OLDEST,
    "scale_dtype": (0, 14),
    "zp_dtype": (0, 14),
}


class _QuantizationArgs(BaseModel, extra="allow"):
    num_bits: Bits = 8
    type: Literal["int", "float"] = "int"
    symmetric: bool = True
    strategy: str | None = None
    group_size: GroupSize | None = None
    block_structure: tuple[Size, Size] | None = None
    dynamic: bool | Literal["local"] | None = False
    actorder: bool | str | None = None

    @field_validator("block_structure", mode="before")
    @classmethod
    def _split(cls, value: Any) -> Any:
        """Read "128x128", which older releases of compressed-tensors wrote, as a pair."""
        return value.split("x") if isinstance(value, str) else value


class _Group(BaseModel):
    targets: list[str]
    weights: _QuantizationArgs | None = None
    input_activations: _QuantizationArgs | None = None
    format: str | None = None


class _Rotation(BaseModel):
    location: str = ""
    targets: list[str] | str = []
    ignore: list[str] | str | None = None


class _Transform(BaseModel):
    apply: list[_Rotation] = []


class _Transforms(BaseModel):
    config_groups: dict[str, _Transform] = {}


class _Config(BaseModel):
    config_groups: dict[str, _Group] | None = None
    format: str | None = None
    ignore: list[str] | None = None
    kv_cache_scheme: _QuantizationArgs | None = None
    sparsity_config: dict[str, Any] | None = None
    transform_config: _Transforms | None = None


class CompressedTensors(Format):
    methods = ("compressed-tensors", "compressed_tensors")
    exclusion_key = "ignore"

    def read(self, config: dict[str, Any], checkpoint: Checkpoint, release: Release) -> None:
        parsed = _Config.model_validate(config)
        self.exclusions = parsed.ignore or []
        self.has_targets = any(group.weights for group in (parsed.config_groups or {}).values())
        self.has_fp8_cache = parsed.kv_cache_scheme is not None
        self.has_cache_scales = bool(parsed.kv_cache_scheme and not parsed.kv_cache_scheme.dynamic)
        transforms = (parsed.transform_config or _Transforms()).config_groups
        rotations = [rotation for transform in transforms.values() for rotation in transform.apply]
        self._online = [
            (_Entries(rotation.targets), _Entries(rotation.ignore or []))
            for rotation in rotations
            if rotation.location in ("input", "output")
        ]
        self.transforms, self.transforms_at_run_time = tuple(transforms), bool(self._online)
        if any(rotation.location in ("q_attn", "k_cache") for rotation in rotations):
            fix = "Quantize again with no rotation of queries and keys (SpinQuant's R3)."
            self.reject("a rotation that runs inside attention", fix)
        family = str(checkpoint.text_config.get("model_type"))
        self._names_embedding = release > _NAMELESS_EMBEDDING.get(family, (0, 0))
        self._has_plain_tower = checkpoint.config.get("model_type") in _PLAIN_TOWERS
        self._check_keys(parsed, release)
        self._check_sparsity(parsed.sparsity_config or {})
        self._targets: dict[str, Layout] = {}
        for name, group in (parsed.config_groups or {}).items():
            if len(group.targets) == 1 and group.targets[0].endswith("Attention"):
                continue
            if group.weights is None:
                raise RejectedError(f"config_groups.{name} has no weights")
            self._targets |= dict.fromkeys(
                group.targets, _layout(group, group.weights, parsed.format)
            )
            if group.weights.actorder in (True, "group", "dynamic"):
                fix = 'Quantize with actorder="weight", or none.'
                self.reject("a group activation order", fix, Scope(since=(0, 30)))
        self._ignored, self._targeted = _Entries(self.exclusions), _Entries(list(self._targets))

    def choose(self, query: Query) -> Choice:
        # Of a layer's experts, vLLM asks only about the first one's projections.
        names = (query.name,) if query.kind == "experts" else (query.fused_name, query.name)
        if query.kind == "tower" and self._has_plain_tower:
            why = "its class for this model never quantizes the tower"
            return Choice(PLAIN, advice=(why, "Quantize again with the tower left out."))
        if query.kind == "embedding" and not self._names_embedding:
            entry = self._targeted.first(names)
            if entry and not any(
                target.lower() in _CLASSES["embedding"] for target in self._targeted.class_names
            ):
                why = "its class for this model gives the embedding no name for a target to match"
                return Choice(
                    PLAIN,
                    advice=(why, f'Replace the target "{entry}" with "Embedding" in {self.file}.'),
                )
        if entry := self._ignored.first(names):
            return Choice(PLAIN, entry)
        class_name = _CLASSES.get(query.kind, "linear")
        entry = self._targeted.first(names) or next(
            (target for target in self._targeted.class_names if target.lower() in class_name), None
        )
        return Choice(self._targets[entry] if entry else PLAIN)

    def has_online_rotation(self, projection: str) -> bool:
        """Whether the config rotates this projection's inputs or outputs at run time.

        The files can't tell: a matrix that modules share is stored under one of them.
        """

        def covers(entries: _Entries) -> bool:
            return bool(entries.first((projection,))) or any(
                "Linear" in target for target in entries.class_names
            )

        return any(covers(targets) and not covers(ignored) for targets, ignored in self._online)

    def entries_for(self, names: list[str], endings: list[str] | None) -> Any:
        def end(name: str) -> str:
            return r"\..*" if name.endswith(".experts") else "$"

        if endings:
            return [f"re:.*{re.escape(ending)}{end(ending)}" for ending in endings]
        return [name if end(name) == "$" else f"re:{re.escape(name)}{end(name)}" for name in names]

    def _check_keys(self, config: _Config, release: Release) -> None:
        """Reject the keys of weights and activations that this vLLM release does not know."""
        groups = (config.config_groups or {}).values()
        numbers = [
            args for group in groups for args in (group.weights, group.input_activations) if args
        ]
        keys = {key for args in numbers for key in args.model_extra or ()}
        since = {key: _OTHER_KEYS.get(key, (NEWEST[0], NEWEST[1] + 1)) for key in sorted(keys)}
        # Many valid exports have keys that old releases refuse, so only the chosen one counts.
        if refused := [key for key, first in since.items() if max(release, OLDEST) < first]:
            major, minor = max(since[key] for key in refused)
            listed = " and ".join(f'"{key:.40}"' for key in refused)
            fix = (
                f"Delete {listed} from every group's weights and input_activations in {self.file}."
            )
            self.reject(f"the key {listed}", fix, Scope(until=(major, minor - 1)))

    def _check_sparsity(self, sparsity: dict[str, Any]) -> None:
        if sparsity.get("targets"):
            fix = "Export without sparse compression."
            if sparsity.get("format") == "dense":
                # It only notes how many weights happen to be zero.
                fix = f'Delete "sparsity_config" from {self.file}.'
            self.reject("a sparsity_config", fix, Scope(since=(0, 22)))


class _Entries:
    """A list of targets or ignores: whole names, class names and `re:` patterns."""

    def __init__(self, entries: list[str] | str) -> None:
        entries = [entries] if isinstance(entries, str) else entries
        self._names = set(entries)
        self._patterns = Patterns(marked(entries))
        self.class_names = [entry for entry in entries if entry.isidentifier()]

    def first(self, names: tuple[str, ...]) -> str | None:
        """The entry that matches the first of these names to have one."""
        found = (
            name if name in self._names else self._patterns.first(name)
            for name in dict.fromkeys(names)
        )
        return next(filter(None, found), None)


def _layout(group: _Group, weights: _QuantizationArgs, default_format: str | None) -> Layout:
    storage = group.format or default_format or ""
    if storage.startswith(("marlin", "sparse")):
        raise UnknownSchemeError(f"compressed-tensors' storage format {storage:.60}")
    size = weights.group_size if (weights.group_size or 0) > 0 else None
    strategy = weights.strategy or ("tensor" if weights.group_size is None else "group")
    inputs, bits = group.input_activations, weights.num_bits
    activations = Numbers()
    if inputs:
        activation_group = inputs.group_size if (inputs.group_size or 0) > 0 else None
        activations = Numbers(
            inputs.type,
            min(inputs.num_bits, 16),
            activation_group,
            static=not inputs.dynamic,
            symmetric=inputs.symmetric,
        )
    singles: tuple[str, ...] = ()
    if weights.type == "float" and bits == 4:
        if size == 16:
            singles = ("weight_global_scale", "input_global_scale")[: 2 if inputs else 1]
        return Layout(
            "fp4",
            4,
            size,
            codes="weight_packed",
            singles=singles,
            activations=activations,
        )
    if inputs and not inputs.dynamic:
        singles = ("input_scale", "input_zero_point")[: 1 if inputs.symmetric else 2]
    shared: dict[str, Any] = {
        "group": size,
        "block": weights.block_structure if strategy == "block" else None,
        "per_tensor": strategy == "tensor",
        "zero_points": not weights.symmetric,
        "singles": singles,
        "activations": activations,
    }
    if weights.type == "float":
        return Layout("fp8", 8, **shared)
    if storage == "pack-quantized" or (inputs is None and storage in ("", "mixed-precision")):
        return Layout("int32", bits, codes="weight_packed", **shared)
    return Layout("int8", bits, **shared)
