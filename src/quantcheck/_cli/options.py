"""The options that more than one command takes."""

from pathlib import Path
from typing import Annotated, Any

from typer import Option


def _engine_flag(*names: str, help: str, metavar: str | None = None) -> Any:
    panel = "Engine flags, as `vllm serve` spells them. More may follow `--`"
    return Option(*names, help=help, metavar=metavar, rich_help_panel=panel, show_default=False)


Preset = Annotated[
    str | None,
    Option(metavar="quick|standard|thorough", help="How much to run. Default: standard."),
]
Prompts = Annotated[
    str | None,
    Option(metavar="SOURCE", help="A .txt, .jsonl, .json, .csv or .parquet file, or a data set."),
]
PromptsSplit = Annotated[
    str | None, Option(metavar="SPLIT", help="A split, rows or both, as in test[:200].")
]
PromptsColumn = Annotated[str | None, Option(metavar="NAME", help="The column that holds them.")]
ChatTemplateKwargs = Annotated[
    str | None, Option(metavar="JSON", help="""Such as '{"enable_thinking": false}'.""")
]
MaxNewTokens = Annotated[int | None, Option(metavar="N", help="The length of each answer.")]
Engine = Annotated[
    str | None,
    Option(metavar="auto|vllm|transformers", help="Default: auto, vLLM where it is installed."),
]
RefArgs = Annotated[str, Option(metavar="FLAGS", help="Engine flags for REF.")]
NoCache = Annotated[bool, Option("--no-cache", help="Run REF again, and cache nothing.")]
VllmVersion = Annotated[
    str | None,
    Option(metavar="X", help="The release that lint judges by. Default: the installed one."),
]
Config = Annotated[
    Path | None, Option(metavar="PATH", help="The policy file. Default: the nearest one.")
]
Strict = Annotated[
    bool | None,
    Option("--strict/--no-strict", help="Exit with 1 on a warning too.", show_default=False),
]
Allow = Annotated[
    list[str] | None,
    Option(metavar="CODE[:MODULE_GLOB]", help="Waive a finding or a skipped check. Repeatable."),
]
Json = Annotated[Path | None, Option("--json", metavar="PATH", help="Write the JSON report.")]
Html = Annotated[Path | None, Option(metavar="PATH", help="Write one page that works offline.")]
Markdown = Annotated[
    Path | None, Option(metavar="PATH", help="Write it for a pull request or model card.")
]

Dtype = Annotated[str | None, _engine_flag("--dtype", help="Default: what vLLM would choose.")]
KvCacheDtype = Annotated[str | None, _engine_flag("--kv-cache-dtype", help="Such as fp8.")]
Quantization = Annotated[str | None, _engine_flag("--quantization", "-q", help="Force a method.")]
TensorParallel = Annotated[
    int | None, _engine_flag("--tensor-parallel-size", "-tp", metavar="N", help="Ranks per layer.")
]
PipelineParallel = Annotated[
    int | None, _engine_flag("--pipeline-parallel-size", "-pp", metavar="N", help="Stages.")
]
ExpertParallel = Annotated[
    bool | None,
    _engine_flag(
        "--enable-expert-parallel/--no-enable-expert-parallel", help="Keep each expert on one rank."
    ),
]
MaxModelLen = Annotated[
    str | None, _engine_flag("--max-model-len", metavar="N", help="Default: what the prompts need.")
]
GpuMemory = Annotated[
    float | None, _engine_flag("--gpu-memory-utilization", metavar="X", help="Default: 0.85.")
]
TrustRemoteCode = Annotated[
    bool | None,
    _engine_flag(
        "--trust-remote-code/--no-trust-remote-code", help="Run the code that a checkpoint brings."
    ),
]
