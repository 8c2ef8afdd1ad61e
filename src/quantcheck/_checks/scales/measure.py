"""Replay the reference's activations through QUANT, and measure its static scales on them.

Each attention block and MLP is given the reference's input, so what reaches a scale is the
reference's activations in QUANT's own basis, however that was smoothed or rotated.
"""

import math
from collections import defaultdict
from collections.abc import Iterator

from torch import Tensor

from quantcheck._checkpoint.experts import expert_part
from quantcheck._checkpoint.formats import read_format
from quantcheck._checkpoint.fusion import fused_name
from quantcheck._checkpoint.naming import Naming
from quantcheck._checkpoint.schemes import FP4_MAX, FP8_MAX
from quantcheck._checkpoint.stored import read_tensor
from quantcheck._checks.layers.capture import replay_sublayers
from quantcheck._checks.moe.from_files import run_expert
from quantcheck._checks.scales import capture
from quantcheck._checks.scales.metrics import scale_errors, token_sums
from quantcheck._checks.scales.records import WITHIN_EXPERTS, ScalesRecord, StaticScale
from quantcheck._checks.scales.stored import StoredScale, stored_scales
from quantcheck._checks.session import Session
from quantcheck._checks.weights.matrices import Weights
from quantcheck._hooks.residual import RESIDUAL_HOOKS
from quantcheck._schema import sites

_INT8_ENDS = (-128, 127)


def compare(session: Session) -> None:
    scales = list(_scales(session))
    if inputs := _widest([scale for scale, _ in scales if scale.scaled == "inputs"]):
        with session.attempt("probes"):
            stages = session.call_all(capture.unapplied, scales=inputs)
            session.of(ScalesRecord).unapplied = [site for stage in stages for site in stage]
    reached = [scale for scale, is_reached in scales if is_reached]
    if "layers" not in session.skipped and reached:
        with session.optional("The static scales' errors"):
            _measure(session, _widest(reached))


def _measure(session: Session, scales: list[StaticScale]) -> None:
    hooks = [replay_sublayers(), capture.watch_scales(scales=scales)]
    for token_ids in session.track("trying the static scales", [session.manifest.replayed_ids()]):
        captured = session.prefill(token_ids, hooks)
        captured.require(RESIDUAL_HOOKS)
        captured.require(capture.SCALE_HOOKS)
    by_scale = defaultdict(list)
    for rank in session.call_all(capture.watched_sums):
        for index, sums in rank.items():
            by_scale[index].append(sums)
    if any(scale.is_within_experts for scale in scales):
        by_scale |= _within_experts(session, scales)
    session.of(ScalesRecord).measured = [
        scale_errors(scales[index], by_rank) for index, by_rank in sorted(by_scale.items())
    ]


def _within_experts(session: Session, scales: list[StaticScale]) -> dict[int, list[Tensor]]:
    """Try the scales of the experts' `down_proj` on one expert of each block, from the files."""
    weights, found = Weights(session.checkpoint), {}
    places = {scale.site: index for index, scale in enumerate(scales)}
    for stage in session.call_all(capture.kept_inputs):
        for site, inputs in stage.items():
            expert = run_expert(weights, site, inputs)
            if expert and expert["up_proj"][1].shape == inputs.shape:
                index = places[site.rpartition(".experts.")[0] + WITHIN_EXPERTS]
                found[index] = [token_sums(expert["down_proj"][1], scales[index])]
    return found


def _scales(session: Session) -> Iterator[tuple[StaticScale, bool]]:
    """Yield the decoder's static scales, each with whether a replay can reach it."""
    checkpoint = session.checkpoint
    naming, format = Naming(checkpoint), read_format(checkpoint)
    # Engines and files have other names for some blocks.
    site_of = {naming.exact(fact.site): fact.site for fact in session.manifest.projections}
    moe_blocks = {sites.layer_of(site): site for site in session.moe_blocks}
    for stored in stored_scales(checkpoint.tensors):
        site: str | None = naming.site(stored.module)
        if (layer := sites.layer_of(site or "")) is None:
            continue
        is_reached = True
        if part := expert_part(stored.name):
            site = moe_blocks.get(layer)
            site = site + WITHIN_EXPERTS if site and part.role == "down_proj" else site
        elif stored.scaled == "inputs":
            # A hook sees the inputs before an online rotation, and the scale is for those after it.
            site, is_reached = (
                site_of.get(stored.module),
                not format.has_online_rotation(stored.module),
            )
        if site and (scale := _range(session, stored, site.partition("[")[0])):
            yield scale, is_reached


def _widest(scales: list[StaticScale]) -> list[StaticScale]:
    """Keep the widest of the scales that vLLM fuses, as it does."""
    widest: dict[tuple[str, str], StaticScale] = {}
    for scale in scales:
        key = fused_name(scale.site), scale.scaled
        widest[key] = max(widest.get(key, scale), scale, key=lambda one: one.high - one.low)
    return list(widest.values())


def _range(session: Session, stored: StoredScale, site: str) -> StaticScale | None:
    """The range that a scale gives, or None for one that lint reports as zero or not finite."""
    tensors, module = session.checkpoint.tensors, stored.module
    values = read_tensor(session.checkpoint, stored.name).float().abs()
    if not values.numel():
        return None
    is_inverse = stored.name.endswith("input_global_scale")
    step = float((1 / values if is_inverse else values).max())
    if not 0 < step < math.inf:
        return None
    codes = tensors.get(f"{module}.weight")
    if stored.scaled == "inputs" and codes and codes.dtype == "I8":
        name = f"{module}.input_zero_point"
        zero = float(read_tensor(session.checkpoint, name).float().mean()) if name in tensors else 0
        low, high = ((end - zero) * step for end in _INT8_ENDS)
        return StaticScale(site=site, scaled="inputs", low=low, high=high, is_integer=True)
    # NVFP4's is a global scale, on the FP8 scales of blocks of FP4 values.
    beside = stored.name.removesuffix("input_scale") + "weight_scale_2"
    is_global = is_inverse or beside in tensors
    high = step * FP8_MAX * (FP4_MAX if is_global else 1)
    return StaticScale(site=site, scaled=stored.scaled, low=-high, high=high, is_integer=False)
