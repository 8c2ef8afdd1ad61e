"""The `mxfp4` method, as gpt-oss is published: stacked experts in blocks, and nothing else."""

from typing import Any

from quantcheck._checkpoint.files import Checkpoint
from quantcheck._checkpoint.formats.base import Choice, Format, Query, UnknownSchemeError
from quantcheck._checkpoint.formats.layouts import PLAIN, Layout
from quantcheck._schema.problems import Release

_BLOCKS = Layout("fp4", 4, group=32, codes="blocks", scale="scales")


class Mxfp4(Format):
    methods = ("mxfp4", "gpt_oss_mxfp4")
    overrides_flag = True
    exclusion_key = "modules_to_not_convert"

    def read(self, config: dict[str, Any], checkpoint: Checkpoint, release: Release) -> None:
        if checkpoint.text_config.get("model_type") != "gpt_oss":
            raise UnknownSchemeError("the mxfp4 method outside gpt-oss")

    def choose(self, query: Query) -> Choice:
        if query.kind == "experts":
            return Choice(_BLOCKS)
        why = "its mxfp4 method is for routed experts alone"
        return Choice(PLAIN, advice=(why, f"Export again with {query.name} in 16 bits."))

    def exclusion_advice(self, names: list[str], endings: list[str] | None) -> str:
        return (
            f'MXFP4 experts to every layer, or delete "quantization_config" from {self.file} if no '
            f'layer has them. vLLM does not read "{self.exclusion_key}".'
        )
