"""In the workers: what the comparison from the files needs of the loaded model."""

from torch import Tensor

from quantcheck._hooks.norms import measure_norm
from quantcheck._hooks.rpc import worker_call
from quantcheck._hooks.worker import Worker


@worker_call
def norm_gain(worker: Worker, site: str) -> Tensor | None:
    """Measure a norm's gain [H], if this pipeline stage holds it."""
    norm = worker.structure.norms.get(site)
    return None if norm is None else measure_norm(worker.adapter, norm).gain
