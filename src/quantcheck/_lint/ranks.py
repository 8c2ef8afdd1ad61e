"""The tensor-parallel sizes that a checkpoint can be served with."""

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
class _ModuleShape:
    """All that decides whether a module splits. Most layers repeat a few of these."""

    role: str
    layout: Layout
    outputs: tuple[int, ...]
    inputs: int


class ParallelSizes:
    """Whether each module fits its kernel on 1 to 16 ranks, with and without expert parallelism."""

    def __init__(self, module_map: ModuleMap, target: Target) -> None:
        self._module_map, self._target = module_map, target
        self._shapes: dict[_ModuleShape, list[FusedModule]] = defaultdict(list)
        for fused in module_map.fused_modules:
            first = fused.projections[0]
            if fused.kind in ("linear", "experts") and first.sizes and not is_mixed(fused):
                projections = (
                    fused.projections[:1] if fused.kind == "experts" else fused.projections
                )
                outputs = tuple(
                    projection.sizes[0] for projection in projections if projection.sizes
                )
                layout = first.choice.layout if first.is_quantized else Layout()
                self._shapes[_ModuleShape(fused.role, layout, outputs, first.sizes[1])].append(
                    fused
                )
        has_experts = any(fused.kind == "experts" for fused in module_map.fused_modules)
        self.table = [
            self.row(ranks, expert_parallel)
            for expert_parallel in ((False, True) if has_experts else (False,))
            for ranks in _SIZES
        ]

    def problems(self) -> Iterator[Problem]:
        flags = self._target.flags
        ranks, expert_parallel = flags.tensor_parallel_size, bool(flags.enable_expert_parallel)
        ranks = ranks or (1 if flags.data_parallel_size > 1 else None)
        on_one = dict(self._obstacles(1, expert_parallel=True))
        for shape, obstacle in on_one.items():
            if shape and self._matters(obstacle):
                yield self._kernel_problem(shape, obstacle)
        if ranks is not None:
            for shape, obstacle in self._obstacles(ranks, expert_parallel=expert_parallel):
                if self._matters(obstacle) and not self._is_known(obstacle, on_one.get(shape)):
                    yield self._split_problem(ranks, shape, obstacle)
        elif self._module_map.checkpoint.weight_bytes > thresholds.ONE_GPU_BYTES:
            for size in _USUAL_SIZES:
                found = list(self._obstacles(size, expert_parallel=expert_parallel))
                # What the architecture itself rules out is no news about the quantization.
                if any(shape is None for shape, _ in found):
                    return
                for shape, obstacle in found:
                    if shape not in on_one and not obstacle.is_possible_only:
                        yield replace(self._split_problem(size, shape, obstacle), severity="warn")
                        return

    def _matters(self, obstacle: Obstacle) -> bool:
        return not obstacle.is_possible_only or self._target.is_in(obstacle.scope)

    def _blocks(self, obstacle: Obstacle) -> bool:
        return not obstacle.is_possible_only and self._target.is_in(obstacle.scope)

    def _is_known(self, obstacle: Obstacle, on_one: Obstacle | None) -> bool:
        """Whether an obstacle was already reported for a single rank."""
        return on_one is not None and (self._blocks(on_one) or not self._blocks(obstacle))

    def row(self, ranks: int, expert_parallel: bool) -> Parallel:
        reasons = (
            f"{shape.role}: {obstacle.reason}" if shape else obstacle.reason
            for shape, obstacle in self._obstacles(ranks, expert_parallel=expert_parallel)
            if self._blocks(obstacle)
        )
        reason = next(reasons, None)
        return Parallel(
            tensor_parallel_size=ranks,
            expert_parallel=expert_parallel,
            works=reason is None,
            reason=reason,
        )

    def _obstacles(
        self, ranks: int, *, expert_parallel: bool
    ) -> Iterator[tuple[_ModuleShape | None, Obstacle]]:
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
        for shape in self._shapes:
            layout, outputs, inputs = shape.layout, shape.outputs, shape.inputs
            shares, split = [ranks] * len(outputs), "outputs"
            if shape.role == "experts":
                shares = [1 if expert_parallel else ranks * self._target.flags.data_parallel_size]
            elif shape.role == "qkv_proj" and len(outputs) == 3:
                shares[1:] = [min(ranks, kv_heads)] * 2
            elif shape.role in SPLIT_BY_INPUTS:
                shares, split = [1] * len(outputs), "inputs"
            elif shape.role not in SPLIT_BY_OUTPUTS or self._is_replicated(shape):
                shares, split = [1] * len(outputs), ""
            sides = [
                *zip(outputs, shares, strict=True),
                (inputs, ranks if split == "inputs" else 1),
            ]
            if uneven := next((length for length, share in sides if length % share), None):
                yield shape, Obstacle(f"{uneven:,} channels can't be shared out evenly")
                continue
            *own, inputs = (length // share for length, share in sides)
            if shape.role == "experts":
                found = expert_obstacles(layout, method, own[0], inputs, is_split=shares[0] > 1)
            else:
                found = linear_obstacles(
                    layout, method, tuple(own), inputs, split if ranks > 1 else None
                )
            yield from ((shape, obstacle) for obstacle in found)

    def _is_replicated(self, shape: _ModuleShape) -> bool:
        """Whether vLLM may replicate a module over ranks: a small quantized gate, or fused QKV."""
        is_gate = shape.role == "in_proj_ba" and shape.layout.packing in ("awq", "gptq")
        return is_gate or (shape.role == "qkv_proj" and len(shape.outputs) == 1)

    def _kernel_problem(self, shape: _ModuleShape, obstacle: Obstacle) -> Problem:
        fused_modules = self._shapes[shape]
        prefix = f"Fused as {shape.role}, its " if len(shape.outputs) > 1 else ""
        message = f"{prefix or ('' if shape.role == 'experts' else 'Its ')}{obstacle.reason}."
        advice = self._module_map.exclusion_advice(fused_modules)
        fix = f"Quantize again without these, and add them {advice}"
        return self._problem("kernel-shape", message[0].upper() + message[1:], fix, shape, obstacle)

    def _split_problem(self, ranks: int, shape: _ModuleShape | None, obstacle: Obstacle) -> Problem:
        def working(expert_parallel: bool) -> str:
            rows = (
                row for row in self.table if row.expert_parallel == expert_parallel and row.works
            )
            return ", ".join(str(row.tensor_parallel_size) for row in rows)

        usable = working(False)
        if not self._blocks(obstacle):
            # The table is for the release at hand, and the advice is for those where this holds.
            there = replace(self._target, release=obstacle.scope.until, on_gpu=True)
            flags = replace(there.flags, quantization=obstacle.scope.forced)
            if (there := replace(there, flags=flags)).is_in(
                obstacle.scope
            ) and there != self._target:
                return ParallelSizes(self._module_map, there)._split_problem(ranks, shape, obstacle)
        fix = f"Use --tensor-parallel-size {usable}." if usable else "Use pipeline parallelism."
        if working(True) not in ("", usable):
            fix += (
                " Or add --enable-expert-parallel, which keeps each expert whole on one rank, and "
                f"works with {working(True)}."
            )
        replicas = self._target.flags.data_parallel_size
        both = f" and --data-parallel-size {replicas}" if replicas > 1 else ""
        message = f"With --tensor-parallel-size {ranks}{both}, {obstacle.reason}."
        return self._problem("tensor-parallel", message, fix, shape, obstacle)

    def _problem(
        self, code: str, message: str, fix: str, shape: _ModuleShape | None, obstacle: Obstacle
    ) -> Problem:
        fused_modules = self._shapes[shape] if shape else []
        return Problem(
            code,
            message,
            fix,
            tuple(name for fused in fused_modules for name in fused.listed_names),
            "warn" if obstacle.is_possible_only else "fail",
            obstacle.effect,
            obstacle.scope,
        )
