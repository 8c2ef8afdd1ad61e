"""Which numbers of ranks a checkpoint can be split over."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, replace

from quantcheck import _thresholds as thresholds
from quantcheck._checkpoint.formats.layouts import Layout
from quantcheck._checkpoint.fusion import SPLIT_BY_INPUTS, SPLIT_BY_OUTPUTS
from quantcheck._lint.agreement import is_mixed
from quantcheck._lint.kernels import Obstacle, expert_obstacles, linear_obstacles
from quantcheck._lint.module_map import FusedModule, ModuleMap
from quantcheck._lint.problems import Target
from quantcheck._schema.problems import Problem
from quantcheck._schema.report import Parallel

_SIZES = range(1, 17)
_USUAL_SIZES = (2, 4, 8)
_VOCABULARY_PADDING = 64
_HEAD_COUNTS = {
    "num_attention_heads": "attention heads",
    "linear_num_key_heads": "linear-attention key heads",
    "linear_num_value_heads": "linear-attention value heads",
}


@dataclass(frozen=True, slots=True)
class _Form:
    """All that decides whether a module splits. Most layers repeat a few of these."""

    role: str
    layout: Layout
    outputs: tuple[int, ...]
    inputs: int


class Splits:
    def __init__(self, module_map: ModuleMap, target: Target) -> None:
        self._module_map, self._target = module_map, target
        self._forms: dict[_Form, list[FusedModule]] = defaultdict(list)
        for unit in module_map.units:
            first = unit.members[0]
            if unit.kind in ("linear", "experts") and first.sizes and not is_mixed(unit):
                members = unit.members[:1] if unit.kind == "experts" else unit.members
                outputs = tuple(it.sizes[0] for it in members if it.sizes)
                layout = first.choice.layout if first.is_quantized else Layout()
                self._forms[_Form(unit.role, layout, outputs, first.sizes[1])].append(unit)
        has_experts = any(unit.kind == "experts" for unit in module_map.units)
        self.table = [
            self._row(ranks, whole)
            for whole in (False, True)[: 1 + has_experts]
            for ranks in _SIZES
        ]

    def problems(self) -> Iterator[Problem]:
        flags = self._target.flags
        ranks, whole = flags.tensor_parallel_size, bool(flags.enable_expert_parallel)
        on_one = dict(self._obstacles(1, whole_experts=False))
        for form, obstacle in on_one.items():
            if form and self._matters(obstacle):
                yield self._kernel_problem(form, obstacle)
        if ranks is not None:
            for form, obstacle in self._obstacles(ranks, whole_experts=whole):
                if self._matters(obstacle) and not self._is_known(obstacle, on_one.get(form)):
                    yield self._split_problem(ranks, form, obstacle)
        elif self._module_map.checkpoint.weight_bytes > thresholds.ONE_GPU_BYTES:
            for size in _USUAL_SIZES:
                found = list(self._obstacles(size, whole_experts=whole))
                # What the architecture itself rules out is no news about the quantization.
                if any(form is None for form, _ in found):
                    return
                for form, obstacle in found:
                    if form not in on_one and not obstacle.is_possible_only:
                        yield replace(self._split_problem(size, form, obstacle), severity="warn")
                        return

    def _matters(self, obstacle: Obstacle) -> bool:
        return not obstacle.is_possible_only or self._target.is_in(obstacle.scope)

    def _blocks(self, obstacle: Obstacle) -> bool:
        return not obstacle.is_possible_only and self._target.is_in(obstacle.scope)

    def _is_known(self, obstacle: Obstacle, on_one: Obstacle | None) -> bool:
        """What stops one rank has been reported already."""
        return on_one is not None and (self._blocks(on_one) or not self._blocks(obstacle))

    def _row(self, ranks: int, whole: bool) -> Parallel:
        found = (it for it in self._obstacles(ranks, whole_experts=whole) if self._blocks(it[1]))
        reason = next(
            (f"{form.role}: {it.reason}" if form else it.reason for form, it in found), None
        )
        return Parallel(
            tensor_parallel_size=ranks, expert_parallel=whole, works=reason is None, reason=reason
        )

    def _obstacles(
        self, ranks: int, *, whole_experts: bool
    ) -> Iterator[tuple[_Form | None, Obstacle]]:
        size, method = self._module_map.checkpoint.size, self._module_map.format.methods[0]
        kv_heads = size("num_key_value_heads") or size("num_attention_heads") or ranks
        counts = {noun: size(key) or 0 for key, noun in _HEAD_COUNTS.items()}
        # With more ranks than KV heads, each head is copied to several.
        counts["KV heads"] = 0 if ranks % kv_heads == 0 else kv_heads
        counts["padded vocabulary rows"] = (
            -(-(size("vocab_size") or 0) // _VOCABULARY_PADDING) * _VOCABULARY_PADDING
        )
        for noun, count in counts.items():
            if count % ranks:
                yield None, Obstacle(f"{count:,} {noun} can't be shared out evenly")
                return
        for form in self._forms:
            layout, outputs, inputs = form.layout, form.outputs, form.inputs
            shares, split = [ranks] * len(outputs), "outputs"
            if form.role == "experts":
                shares = [1 if whole_experts else ranks]
            elif form.role == "qkv_proj" and len(outputs) == 3:
                shares[1:] = [min(ranks, kv_heads)] * 2
            elif form.role in SPLIT_BY_INPUTS:
                shares, split = [1] * len(outputs), "inputs"
            elif form.role not in SPLIT_BY_OUTPUTS or self._is_copied(form):
                shares, split = [1] * len(outputs), ""
            sides = [
                *zip(outputs, shares, strict=True),
                (inputs, ranks if split == "inputs" else 1),
            ]
            if uneven := next((length for length, share in sides if length % share), None):
                yield form, Obstacle(f"{uneven:,} channels can't be shared out evenly")
                continue
            *own, inputs = (length // share for length, share in sides)
            if form.role == "experts":
                found = expert_obstacles(layout, method, own[0], inputs, is_split=shares[0] > 1)
            else:
                found = linear_obstacles(
                    layout, method, tuple(own), inputs, split if ranks > 1 else None
                )
            yield from ((form, obstacle) for obstacle in found)

    def _is_copied(self, form: _Form) -> bool:
        """vLLM gives every rank the whole of a small quantized gate, and copies fused KV heads."""
        is_gate = form.role == "in_proj_ba" and form.layout.packing in ("awq", "gptq")
        return is_gate or (form.role == "qkv_proj" and len(form.outputs) == 1)

    def _kernel_problem(self, form: _Form, obstacle: Obstacle) -> Problem:
        units = self._forms[form]
        fused = f"Fused as {form.role}, its " if len(form.outputs) > 1 else ""
        message = f"{fused or ('' if form.role == 'experts' else 'Its ')}{obstacle.reason}."
        fix = (
            f"Quantize again without these, and add them {self._module_map.exclusion_advice(units)}"
        )
        return self._problem("kernel-shape", message[0].upper() + message[1:], fix, form, obstacle)

    def _split_problem(self, ranks: int, form: _Form | None, obstacle: Obstacle) -> Problem:
        def working(whole: bool) -> str:
            rows = (it for it in self.table if it.expert_parallel == whole and it.works)
            return ", ".join(str(it.tensor_parallel_size) for it in rows)

        usable = working(False)
        if not self._blocks(obstacle):
            # The table is for the release at hand, and the advice is for those where this bites.
            there = replace(self._target, release=obstacle.scope.until, on_gpu=True)
            flags = replace(there.flags, quantization=obstacle.scope.forced)
            if (there := replace(there, flags=flags)).is_in(
                obstacle.scope
            ) and there != self._target:
                return Splits(self._module_map, there)._split_problem(ranks, form, obstacle)
        fix = f"Use --tensor-parallel-size {usable}." if usable else "Use pipeline parallelism."
        if working(True) not in ("", usable):
            fix += (
                " Or add --enable-expert-parallel, which keeps each expert whole on one rank, and "
                f"works with {working(True)}."
            )
        message = f"With --tensor-parallel-size {ranks}, {obstacle.reason}."
        return self._problem("tensor-parallel", message, fix, form, obstacle)

    def _problem(
        self, code: str, message: str, fix: str, form: _Form | None, obstacle: Obstacle
    ) -> Problem:
        units = self._forms[form] if form else []
        return Problem(
            code,
            message,
            fix,
            tuple(name for unit in units for name in unit.listed_names),
            "warn" if obstacle.is_possible_only else "fail",
            obstacle.effect,
            obstacle.scope,
        )
