"""What was measured of the residual stream, layer by layer."""

from quantcheck._schema.measurements import Deviation, Record


class Trace(Record):
    """One of the worst prompts, followed through the layers."""

    prompt: int
    text: list[str]
    # [layer][token]
    own_error: list[list[float]]
    drift: list[list[float]]
    # For each token: the layer with most own error, and there its worst channels and their shares.
    worst_layers: list[int]
    channels: dict[int, list[tuple[int, float]]] = {}
    # By the position of a badly predicted token, worst first: the layer where the models diverge.
    partings: dict[int, int] = {}


class LayersRecord(Record):
    drift: dict[str, Deviation] = {}
    own_error: dict[str, Deviation] = {}
    # Each replayed sequence's tokens, and by layer the errors of those sequences end to end.
    replayed_text: list[list[str]] = []
    token_drift: dict[int, list[float]] = {}
    token_own_error: dict[int, list[float]] = {}
    # By layer: the channels with most of its own error, each with its share.
    worst_channels: dict[int, list[tuple[int, float]]] = {}
    # How far each layer's own error moves the residual stream, and the KL that goes without it.
    stream_error: dict[int, float] = {}
    kl_effect: dict[int, float] = {}
    traces: list[Trace] = []
