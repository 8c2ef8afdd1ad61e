"""Replay the reference's activations through QUANT, and measure its static scales on them.

Each attention block and MLP is given the reference's input, so what reaches a scale is the
reference's activations in QUANT's own basis, however that was smoothed or rotated.
"""

import math
from collections import defaultdict

from quantcheck._checkpoint.experts import expert_part
from quantcheck._checkpoint.formats import read_format
from quantcheck._checkpoint.fusion import fused_name
from quantcheck._checkpoint.naming import Naming
from quantcheck._checkpoint.schemes import FP4_MAX, FP8_MAX
from quantcheck._checkpoint.stored import read_tensor
from quantcheck._checks.layers.capture import replay_sublayers
from quantcheck._checks.scales import capture
from quantcheck._checks.scales.metrics import scale_errors
from quantcheck._checks.scales.records import ScalesRecord, StaticScale
from quantcheck._checks.scales.stored import StoredScale, stored_scales
from quantcheck._checks.session import Session
from quantcheck._hooks.residual import RESIDUAL_HOOKS
from quantcheck._schema import sites

_INT8_ENDS = (-128, 127)


def compare(session: Session) -> None:
    if "layers" not in session.skipped and (scales := _scales(session)):
        with session.optional("The static scales' errors"):
            _measure(session, scales)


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
    session.of(ScalesRecord).measured = [
        scale_errors(scales[index], by_rank) for index, by_rank in sorted(by_scale.items())
    ]


def _scales(session: Session) -> list[StaticScale]:
    """The scales that a replay can reach. vLLM keeps the widest of those that it fuses."""
    checkpoint = session.checkpoint
    naming, format = Naming(checkpoint), read_format(checkpoint)
    # Engines and files have other names for some blocks.
    site_of = {naming.exact(fact.site): fact.site for fact in session.manifest.projections}
    moe_blocks = {sites.layer_of(site): site for site in session.moe_blocks}
    widest: dict[tuple[str, str], StaticScale] = {}
    for stored in stored_scales(checkpoint.tensors):
        site: str | None = naming.site(stored.module)
        if (layer := sites.layer_of(site or "")) is None:
            continue
        if part := expert_part(stored.name):
            site = None if part.role == "down_proj" else moe_blocks.get(layer)
        elif stored.scaled == "inputs":
            # A hook sees the inputs before an online rotation, and the scale is for those after it.
            site = None if format.has_online_rotation(stored.module) else site_of.get(stored.module)
        if site and (scale := _range(session, stored, site.partition("[")[0])):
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
