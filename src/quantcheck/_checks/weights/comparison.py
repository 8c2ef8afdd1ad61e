"""Every tensor of QUANT against the reference's: the layers in parallel, each read once."""

import math
import threading
from collections.abc import Callable
from concurrent.futures import CancelledError, ThreadPoolExecutor, wait

import psutil
import torch

from quantcheck import _thresholds as thresholds
from quantcheck._checkpoint.files import Checkpoint
from quantcheck._checks.weights.blocks import LayerMatrices
from quantcheck._checks.weights.models import Models
from quantcheck._checks.weights.pairing import Layer, MatrixPair
from quantcheck._checks.weights.records import Comparison, Matrix
from quantcheck._checks.weights.vectors import compare_vectors

# What a thread holds at its peak, for each weight of its largest block.
_BYTES_PER_WEIGHT = 16
# More would only wait for the GIL. Each thread's torch operations use its share of the cores.
_MOST_THREADS = 16
_REDRAW_SECONDS = 0.2


def compare_weights(
    reference: Checkpoint, quantized: Checkpoint, on_progress: Callable[[float], None]
) -> Comparison:
    """Dequantize both checkpoints a block at a time, and measure QUANT's errors."""
    on_progress(0.0)
    models = Models(reference, quantized)
    found = Comparison(
        is_made=True,
        is_sketched=reference.sketches is not None,
        skipped=models.skipped,
        is_rebased=models.is_rebased,
    )
    for part in _in_parallel(models, on_progress):
        found.matrices += part.matrices
        found.changed += part.changed
        found.matching += part.matching
        found.unchanged += part.unchanged
        found.skipped += part.skipped
    # A tensor that stacks experts is unchanged only if all of them are.
    changed = {name for matrix in found.matrices if _is_changed(matrix) for name in matrix.tensors}
    stored = dict.fromkeys(name for matrix in found.matrices for name in matrix.tensors)
    found.unchanged += [name for name in stored if name not in changed]
    return found


def _in_parallel(models: Models, on_progress: Callable[[float], None]) -> list[Comparison]:
    layers, cores = list(models.layers.values()), torch.get_num_threads()
    total = max(1, sum(_weights(layer.pairs) for layer in layers))
    # The weights of each block that is done.
    done, is_stopped = list[int](), threading.Event()

    @torch.inference_mode()
    def compare(layer: Layer) -> Comparison:
        matrices, found = LayerMatrices(models, layer), Comparison()
        # Experts come first, since they show best which norm their router reads.
        for site in sorted(layer.blocks, key=lambda site: ".experts." not in site):
            if is_stopped.is_set():
                raise CancelledError
            measured, skipped = matrices.measure(layer.blocks[site])
            found.matrices += measured
            found.skipped += skipped
            done.append(_weights(layer.blocks[site]))
        others = compare_vectors(models, layer, matrices)
        return others.model_copy(
            update={"matrices": found.matrices, "skipped": found.skipped + others.skipped}
        )

    workers = _worker_count(layers, cores)
    pool = ThreadPoolExecutor(
        workers, initializer=torch.set_num_threads, initargs=(max(1, cores // workers),)
    )
    try:
        futures = [pool.submit(compare, layer) for layer in layers]
        for future in futures:
            while not wait([future], _REDRAW_SECONDS).done:
                on_progress(sum(done) / total)
            future.result()
        on_progress(1.0)
        return [future.result() for future in futures]
    finally:
        is_stopped.set()
        pool.shutdown(cancel_futures=True)
        torch.set_num_threads(cores)


def _worker_count(layers: list[Layer], cores: int) -> int:
    """A thread for each core, or as many as half of the free memory has room for."""
    sizes = [max(map(_weights, layer.blocks.values()), default=0) for layer in layers]
    room, count = psutil.virtual_memory().available // 2, 0
    for size in sorted(sizes, reverse=True)[: min(cores, _MOST_THREADS)]:
        room -= _BYTES_PER_WEIGHT * size
        count += room > 0
    return max(1, count)


def _weights(pairs: list[MatrixPair]) -> int:
    return sum(math.prod(pair.shape) for pair in pairs)


def _is_changed(matrix: Matrix) -> bool:
    rounding = thresholds.DTYPE_ROUNDING if matrix.numbers[1] >= 16 else 0
    is_off = matrix.strays or matrix.outliers or matrix.zeroed
    return matrix.is_moved or bool(is_off) or not matrix.error <= rounding
