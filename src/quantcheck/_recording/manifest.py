"""The JSON half of a recording. docs/recording.md lists the tensor files beside it."""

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
    Speculation,
    not_applicable,
    skipped,
)
from quantcheck._schema.report import Model

FORMAT_VERSION = 5


class Sequence(Record):
    """Token ids that both models score, from `first_scored` on."""

    prompt: int
    token_ids: list[int]
    first_scored: int
    is_answer: bool


class Replayed(Record):
    """The start of a sequence, whose activations are stored for every layer."""

    sequence: int
    length: int


class RecordedMoEBlock(Record):
    site: str
    norm: str | None
    experts: int
    unreached: list[int]
    # If not, a recording by transformers may lack the router's scaling factor in its answers.
    is_weighted: bool = False
    # If not, its routing is the router's largest logits, which a bias or groups may overrule.
    has_choices: bool = False


class Manifest(Record):
    format_version: int = FORMAT_VERSION
    reference: Model
    engine: EngineInfo
    # Its layers were read from disk one at a time, so it gave no answers.
    streamed: bool = False
    prompts_source: str = ""
    preset: Preset
    prompts: list[Prompt]
    prompt_ids: list[list[int]]
    answers: list[Answer] = []
    sequences: list[Sequence] = []
    # Indices into `sequences`. QUANT is given the same batches, so that equal models agree exactly.
    batches: list[list[int]] = []
    # Those that have pictures, which are filled in. Each is scored alone.
    picture_sequences: list[Sequence] = []
    replayed: list[Replayed] = []
    width: int = 0
    layers: list[str] = []
    sublayers: list[str] = []
    ranges: list[Range] = []
    projections: list[ProjectionFacts] = []
    has_experts: bool = False
    mixtures: list[RecordedMoEBlock] = []
    embedding_ids: list[int] = []
    # The groups of its vision tower's sites, and the layers whose activations are stored, in order.
    tower: list[str] = []
    tower_layers: list[str] = []
    # What its processor was called with.
    picture_settings: dict[str, Any] = {}
    # site: (outputs, inputs), for the projections outside the language model.
    side_shapes: dict[str, tuple[int, int]] = {}
    speculation: Speculation | None = None
    # The soft cap and the scale that follow the head.
    head_finish: tuple[float | None, float] = (None, 1.0)
    # What its own rounding costs in KL, where that was measured.
    kl_floor: float | None = None
    # Its own cached decoding against its prefill.
    decode: list[DecodeRun] = []
    # check name: why the reference could not be measured for it
    skipped: dict[str, str] = {}
    # file name: SHA-256
    files: dict[str, str] = {}

    def replayed_ids(self) -> list[list[int]]:
        return [self.sequences[it.sequence].token_ids[: it.length] for it in self.replayed]

    def probes_file(self, group: str) -> str:
        return (
            f"probes-tower{self.tower.index(group)}" if group in self.tower else f"probes-{group}"
        )

    def checks(self) -> Checks:
        """What it can serve. Its own part of a check ran if it holds what that needs."""
        held = {
            **dict.fromkeys(("self-check", "logits"), self.batches),
            **dict.fromkeys(("layers", "decode"), self.replayed),
            "range": self.ranges,
            "probes": self.projections,
            "experts": self.mixtures,
            "generation": self.answers or self.streamed,
            "images": self.tower_layers,
        }
        found = {name: RAN for name, data in held.items() if data}
        found |= {name: skipped(reason) for name, reason in self.skipped.items()}
        if not self.has_experts:
            found["experts"] = not_applicable("the model has no routed experts")
        return found
