"""The JSON half of a recording. docs/recording.md lists the tensor files beside it."""

import re
from typing import Any

from quantcheck._options.presets import Preset
from quantcheck._prompts.rows import Prompt
from quantcheck._schema.measurements import (
    RAN,
    Answer,
    Checks,
    DecodeRun,
    EngineInfo,
    ProjectionFacts,
    Range,
    Record,
    Sensitivities,
    Speculation,
    not_applicable,
    skipped,
)
from quantcheck._schema.report import Model
from quantcheck._schema.tasks import TaskReplies

FORMAT_VERSION = 9


class Sequence(Record):
    """Token ids that both models score, from `first_scored` on."""

    prompt: int
    token_ids: list[int]
    first_scored: int
    is_answer: bool

    @property
    def scored(self) -> int:
        """How many of its tokens are scored."""
        return len(self.token_ids) - self.first_scored


class Replayed(Record):
    """The start of a sequence, whose activations are stored for every layer."""

    sequence: int
    length: int


class RecordedMoEBlock(Record):
    """An MoE block of the reference, whose routing and experts' outputs are stored."""

    site: str
    norm: str | None
    experts: int
    unreached: list[int]
    # If False, a recording by transformers may lack the router's scaling factor in its outputs.
    is_weighted: bool = False
    # If False, the routing is the router's largest logits, which a bias or groups may overrule.
    has_choices: bool = False


class Manifest(Record):
    """The content of recording.json. Its fields' names are a stored format."""

    format_version: int = FORMAT_VERSION
    reference: Model
    engine: EngineInfo
    # The reference ran with disk offload, a layer at a time, so it generated no answers.
    streamed: bool = False
    prompts_source: str = ""
    preset: Preset
    prompts: list[Prompt]
    prompt_ids: list[list[int]]
    answers: list[Answer] = []
    sequences: list[Sequence] = []
    # Indices into `sequences`. QUANT is given the same batches, so that equal models agree exactly.
    batches: list[list[int]] = []
    # The sequences with images, their placeholders expanded. Each is scored in a batch of one.
    picture_sequences: list[Sequence] = []
    replayed: list[Replayed] = []
    # The hidden size.
    width: int = 0
    layers: list[str] = []
    sublayers: list[str] = []
    ranges: list[Range] = []
    projections: list[ProjectionFacts] = []
    has_experts: bool = False
    mixtures: list[RecordedMoEBlock] = []
    embedding_ids: list[int] = []
    # The groups of the vision tower's sites, and its layers with stored activations, in order.
    tower: list[str] = []
    tower_layers: list[str] = []
    # The keywords that the image processor was called with.
    picture_settings: dict[str, Any] = {}
    # Up to format 5: the (outputs, inputs) of each auxiliary module's projections, by site.
    side_shapes: dict[str, tuple[int, int]] = {}
    speculation: Speculation | None = None
    # The soft cap and the scale that follow lm_head.
    head_finish: tuple[float | None, float] = (None, 1.0)
    # What the reference's own rounding costs in KL, where that was measured.
    kl_floor: float | None = None
    # By site: its relative error from one run to the next. Empty if the engine repeats itself.
    noise: dict[str, float] = {}
    # What the RTN baseline is composed from, or why that could not be measured.
    sensitivities: Sensitivities | None = None
    no_sensitivities: str | None = None
    # The reference's own cached decoding against its prefill.
    decode: list[DecodeRun] = []
    # Its replies to the requests of `--tasks`. They are scored beside QUANT's.
    task_replies: TaskReplies = {}
    # Why the reference could not be measured, by the check's name.
    skipped: dict[str, str] = {}
    # Each file's SHA-256, by name.
    files: dict[str, str] = {}

    def replayed_ids(self) -> list[list[int]]:
        """The token ids of each replayed sequence."""
        return [
            self.sequences[replay.sequence].token_ids[: replay.length] for replay in self.replayed
        ]

    def probes_file(self, group: str) -> str:
        """The name, without its suffix, of the tensor file that holds a group's probes."""
        return (
            f"probes-tower{self.tower.index(group)}" if group in self.tower else f"probes-{group}"
        )

    def checks(self) -> Checks:
        """The status of each check's reference side: it ran if the recording holds its data."""
        held = {
            **dict.fromkeys(("self-check", "logits"), self.batches),
            **dict.fromkeys(("layers", "decode"), self.replayed),
            "range": self.ranges,
            "probes": self.projections,
            "experts": self.mixtures,
            "generation": self.answers or self.streamed,
            "images": self.tower_layers,
            "tasks": self.task_replies,
        }
        found = {name: RAN for name, data in held.items() if data}
        own_files = (re.fullmatch(r"check-(.+)\.safetensors", name) for name in self.files)
        found |= {match[1]: RAN for match in own_files if match}
        found |= {name: skipped(reason) for name, reason in self.skipped.items()}
        if not self.has_experts:
            found["experts"] = not_applicable("the model has no routed experts")
        return found
