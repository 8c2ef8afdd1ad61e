"""Whether REF can be what QUANT was made from."""

from quantcheck._checkpoint.files import Checkpoint
from quantcheck._errors import QuantcheckError

# Exporters pad a vocabulary to a multiple of up to this.
_VOCABULARY_PADDING = 1024


def require_related(
    reference: Checkpoint, quantized: Checkpoint, *, may_have_fewer_layers: bool = False
) -> None:
    """Refuse models of different sizes. With `may_be_cut`, QUANT may have fewer layers."""
    slack = {"hidden_size": 0, "num_hidden_layers": 0, "vocab_size": _VOCABULARY_PADDING}
    sizes = {key: (reference.size(key), quantized.size(key)) for key in slack}
    if may_have_fewer_layers and (quantized.size("num_hidden_layers") or 0) < (
        reference.size("num_hidden_layers") or 0
    ):
        del sizes["num_hidden_layers"]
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
