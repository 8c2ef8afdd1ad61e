"""Whether REF can be what QUANT was made from."""

from quantcheck._checkpoint.files import Checkpoint
from quantcheck._errors import QuantcheckError

# Exporters pad a vocabulary to a multiple of up to this.
_VOCABULARY_PADDING = 1024


def require_related(reference: Checkpoint, quantized: Checkpoint) -> None:
    slack = {"hidden_size": 0, "num_hidden_layers": 0, "vocab_size": _VOCABULARY_PADDING}
    sizes = {key: (reference.size(key), quantized.size(key)) for key in slack}
    differences = [
        f"{key} is {before:,} against {after:,}"
        for key, (before, after) in sizes.items()
        if before and after and abs(before - after) > slack[key]
    ]
    if differences:
        raise QuantcheckError(
            f"{reference.source} and {quantized.source} are unrelated models: "
            f"{'; '.join(differences)}. REF must be the model that QUANT was made from."
        )
