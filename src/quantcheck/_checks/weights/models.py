"""Both models' tensors in pairs, and the changes of basis that hold throughout QUANT."""

from collections.abc import Iterator
from dataclasses import replace
from functools import cached_property

from torch import Tensor

from quantcheck import _thresholds as thresholds
from quantcheck._checkpoint.files import Checkpoint
from quantcheck._checks.weights import sketches
from quantcheck._checks.weights.frames import (
    WRITER,
    Frame,
    Norm,
    distance,
    frames,
    misfit,
    stream_axis,
)
from quantcheck._checks.weights.matrices import Weights
from quantcheck._checks.weights.pairing import Layer, MatrixPair, is_transform, paired_layers
from quantcheck._checks.weights.places import vector_error
from quantcheck._checks.weights.references import Compared, reference_of
from quantcheck._checks.weights.smoothing import Heads
from quantcheck._metrics.alignment import ResidualMap, find_residual_map
from quantcheck._schema import sites

_LAYERS_SAMPLED, _BLOCKS_SAMPLED = 3, 3


class Models:
    def __init__(self, reference: Checkpoint, quantized: Checkpoint) -> None:
        self.ours, self.reference = Weights(quantized), reference_of(reference)
        self.layers, self.skipped = paired_layers(self.ours, self.reference)
        self.hidden_size = self.reference.weights.hidden_size
        queries = reference.size("num_attention_heads") or 1
        self.heads = Heads(queries, reference.size("num_key_value_heads") or queries)
        self.stream, self._is_centred = self._solve_stream()
        is_moved = bool(stream_axis(self.stream).steps)
        self.is_rebased = is_moved or bool(self.ours.format.transforms)
        if is_moved and not self.layers[sites.LM_HEAD].blocks:
            # A tied lm_head moves with the embedding, and only it can account for the final norm.
            (embedding,) = self.layers[sites.EMBEDDING].pairs
            tied = replace(embedding, ours=replace(embedding.ours, site=sites.LM_HEAD))
            self.layers[sites.LM_HEAD].blocks[sites.LM_HEAD].append(tied)

    def read(self, pairs: list[MatrixPair]) -> list[Compared | None]:
        """Read both models' matrices. One that is not understood in either gives None."""
        shapes = []
        for pair in pairs:
            # A vocabulary may have been padded, or cut.
            is_table = pair.site in (sites.EMBEDDING, sites.LM_HEAD)
            outputs = ((is_table and self.ours.shape(pair.ours)) or pair.shape)[0]
            shapes.append((pair.ours, (outputs, pair.shape[1])))
        return self.reference.compared([pair.key for pair in pairs], self.ours.read(shapes))

    def norms(self, layer: Layer, stream: ResidualMap) -> list[Norm]:
        """A layer's vectors that could be norms which a recipe has folded or smoothed."""
        found = []
        for name, key in layer.tensors.items():
            if name.endswith("weight") and len(self.ours.checkpoint.tensors[name].shape) == 1:
                ours, theirs = self.ours.tensor(name).float(), self.reference.tensor(key).float()
                is_rotated = stream.rotation is not None and len(ours) == self.hidden_size
                if is_rotated or vector_error(ours, theirs)[2] > thresholds.DTYPE_ROUNDING:
                    found.append(Norm(name, ours, theirs))
        return found

    def frames(self, pair: MatrixPair, norms: list[Norm], stream: ResidualMap) -> list[Frame]:
        """The frames that a matrix could be in, the plainest first."""
        if pair.site == sites.EMBEDDING:
            return [Frame(columns=stream_axis(stream), is_centred=self._is_centred)]
        if WRITER.fullmatch(pair.role) and not sites.is_auxiliary(pair.site):
            # Such a projection reads no norm but its own block's, as a gated one in DeltaNet.
            block = sites.parent_of(pair.ours.module)
            norms = [norm for norm in norms if sites.is_within(norm.name, block)]
        found = list(frames(pair.shape, pair.role, norms, stream, self.hidden_size))
        if pair.site == sites.LM_HEAD and self._is_centred:
            # If it was tied to the embedding, it may have been centred with it.
            found += [replace(frame, is_centred=True) for frame in found]
        if sites.is_auxiliary(pair.site) and (writes := stream_axis(stream)).steps:
            # A tower has a stream of its own, and its last projection writes to the model's.
            found += frames(pair.shape, pair.role, norms, ResidualMap(), self.hidden_size)
            found += [Frame(rows=writes)] if pair.shape[0] == self.hidden_size else []
        return found

    @cached_property
    def online_rotations(self) -> list[Tensor]:
        """The Hadamard matrices [B, B] that QUANT stores, made orthonormal."""
        found = []
        for matrix in self.ours.matrices.values():
            if is_transform(self.ours, matrix) and not self.ours.is_quantized(matrix):
                rotation = self.ours.tensor(matrix.names["weight"]).float()
                if rotation.shape == (len(rotation),) * 2:
                    found.append(rotation / len(rotation) ** 0.5)
        return found

    def _solve_stream(self) -> tuple[ResidualMap, bool]:
        """The map between the residual streams, and whether QUANT's embedding was centred."""
        pairs = self.layers[sites.EMBEDDING].pairs
        if len(pairs) != 1 or pairs[0].shape[1] != self.hidden_size:
            return ResidualMap(), False
        if (table := self.read(pairs)[0]) is None:
            return ResidualMap(), False
        actual = table.actual[sketches.embedding_sample(*pairs[0].shape)].float()
        expected = self.reference.embedding_sample()[: len(actual)].float()
        stream, source = find_residual_map(
            actual,
            expected,
            more_rows=lambda _: self._rows_along_stream(),
            projection_errors=self._projection_errors,
        )
        return stream, source is not expected

    def _samples(self) -> Iterator[tuple[MatrixPair, Compared, Layer]]:
        """The first blocks of a few decoder layers, from all depths."""
        layers = [layer for site, layer in self.layers.items() if sites.layer_of(site) is not None]
        for layer in layers[:: max(1, len(layers) // _LAYERS_SAMPLED)][:_LAYERS_SAMPLED]:
            for block in list(layer.blocks.values())[:_BLOCKS_SAMPLED]:
                for pair, matrix in zip(block, self.read(block), strict=True):
                    if matrix:
                        yield pair, matrix, layer

    def _projection_errors(self, stream: ResidualMap) -> Iterator[float]:
        for pair, matrix, layer in self._samples():
            tried = self.frames(pair, self.norms(layer, stream), stream)
            yield distance(*min(map(matrix.samples, tried), key=lambda rows: misfit(*rows))) ** 0.5

    def _rows_along_stream(self) -> list[tuple[Tensor, Tensor]]:
        """The reference's and QUANT's vectors [N, H] in the residual stream, from projections.

        A rotation within heads or an MLP mixes some of them, which adds noise and no bias.
        """
        found = []
        for pair, matrix, layer in self._samples():
            if WRITER.fullmatch(pair.role) and pair.shape[0] == self.hidden_size:
                found.append(matrix.along_stream(writes=True)[::-1])
            elif pair.shape[1] == self.hidden_size:
                actual, expected = matrix.along_stream(writes=False)
                for norm in self.norms(layer, ResidualMap()):
                    # A norm that was folded away is left at 1, or at 0 if it adds 1.
                    if len(norm.ours) == self.hidden_size:
                        found.append((expected * (norm.theirs + (not norm.ours.any())), actual))
        return found
