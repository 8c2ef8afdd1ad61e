"""A third engine: transformers under another name, which refuses one dtype."""

from quantcheck._engines.transformers.engine import TransformersEngine
from quantcheck._errors import QuantcheckError


class ToyEngine(TransformersEngine):
    @classmethod
    def require_valid_flags(cls, flags):
        if flags.dtype == "float16":
            raise QuantcheckError("The toy engine has no float16.")

    def info(self):
        return super().info().model_copy(update={"name": "toy", "version": "7.7"})
