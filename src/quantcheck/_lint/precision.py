"""float16 for a model that was trained in bfloat16, whose activations may not fit it."""

import re
from collections.abc import Iterator

from quantcheck._checkpoint.dtypes import named_dtype, serving_dtype
from quantcheck._checkpoint.files import Checkpoint, read_json_object
from quantcheck._checkpoint.hub import download_config
from quantcheck._errors import QuantcheckError, explained
from quantcheck._files import MB, read_text
from quantcheck._lint.problems import Target
from quantcheck._schema.problems import Problem

_HUB_ID = re.compile(r"\w[\w.-]*/\w[\w.-]*")


def precision_problems(
    checkpoint: Checkpoint, reference: Checkpoint | None, target: Target
) -> Iterator[Problem]:
    by_config = serving_dtype(checkpoint, None) == "float16"
    if not by_config and serving_dtype(checkpoint, target.flags.dtype) != "float16":
        return
    if reference is not None:
        base, dtype = reference.source, named_dtype(reference.config)
    elif any(tensor.dtype == "BF16" for tensor in checkpoint.tensors.values()):
        base, dtype = "the stored model", "bfloat16"
    else:
        try:
            base, dtype = _base_model(checkpoint)
        except QuantcheckError as error:
            message = f"It is served in float16, and its base model's dtype is not known. {error}"
            yield Problem("not-checked", message, "Pass --reference.", severity="info")
            return
    if dtype == "bfloat16":
        who = "config.json makes vLLM run" if by_config else "--dtype runs"
        message = (
            f"{who} it in float16, and {base} is bfloat16. An activation above 65,504 becomes "
            "infinite, and the model then prints one token over and over, such as !!!!"
        )
        fix = 'Set "dtype": "bfloat16" in config.json, or serve with --dtype bfloat16.'
        fix = fix if by_config else "Serve with --dtype bfloat16."
        yield Problem("dtype-narrowed", message, fix, severity="warn")


def _base_model(checkpoint: Checkpoint) -> tuple[str, str | None]:
    """The model card's `base_model`, and its dtype."""
    from huggingface_hub import ModelCard

    path, base = checkpoint.folder / "README.md", None
    if path.is_file():
        with explained("README.md's metadata can't be read"):
            base = ModelCard(read_text(path, 16 * MB), ignore_metadata_errors=True).data.get(
                "base_model"
            )
    base = base[0] if isinstance(base, list) and base else base
    if not (isinstance(base, str) and _HUB_ID.fullmatch(base := base.strip())):
        raise QuantcheckError("README.md names no base_model on the Hub.")
    return base, named_dtype(read_json_object(download_config(base)))
