"""Every option, once. Flags, keywords, policy keys and the repeat command all come from here.

An option that is None was left out, and the policy may then set it.
"""

import os
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field
from pathlib import Path
from typing import Annotated, Any

from quantcheck._engines.registry import default_engine, engine_choices
from quantcheck._errors import QuantcheckError
from quantcheck._options import values
from quantcheck._options.option import Option, explicit_options, flag
from quantcheck._options.task_names import TaskList

PathLike = str | os.PathLike[str]
PromptSource = PathLike | Iterable[Any] | None
TemplateKwargs = str | Mapping[str, Any] | None
Pasted = str | Sequence[str]


@dataclass(frozen=True, kw_only=True)
class Workload:
    """Which prompts are run, how much of each, and on which engine."""

    preset: Annotated[
        str | None,
        Option(
            "How much to run. Default: standard.", "quick|standard|thorough", stored=values.Word
        ),
    ] = None
    prompts: Annotated[
        PromptSource,
        Option(
            "A .txt, .jsonl, .json, .csv or .parquet file, or a data set.",
            "SOURCE",
            stored=values.Text | list[Any],
        ),
    ] = None
    prompts_split: Annotated[
        str | None, Option("A split, rows or both, as in test[:200].", "SPLIT", stored=values.Text)
    ] = None
    prompts_column: Annotated[
        str | None, Option("The column that holds them.", "NAME", stored=values.Text)
    ] = None
    chat_template_kwargs: Annotated[
        TemplateKwargs,
        Option(
            """Such as '{"enable_thinking": false}'.""", "JSON", stored=dict[str, Any] | values.Text
        ),
    ] = None
    max_new_tokens: Annotated[
        int | None, Option("The length of each answer.", "N", int, values.Count)
    ] = None
    engine: Annotated[
        str | None,
        Option(
            f"Default: auto, {default_engine().capabilities.title} where it is installed.",
            "|".join(engine_choices()),
            str,
            values.Engine,
        ),
    ] = None


@dataclass(frozen=True, kw_only=True)
class TaskOptions:
    """The lm-eval tasks that both models are scored on."""

    tasks: Annotated[
        TaskList | None,
        Option("lm-eval tasks or YAML files, separated by commas.", "LIST", stored=values.Words),
    ] = None
    tasks_limit: Annotated[
        int | None, Option("At most this many items of each task.", "N", int, values.Count)
    ] = None
    confirm_run_unsafe_code: Annotated[
        bool, Option("Let a task run its own code, or the model's.", typed=bool)
    ] = False


@dataclass(frozen=True, kw_only=True)
class Budgets:
    """The limits on loss that the verdict holds QUANT to."""

    max_kl: Annotated[
        float | None, Option("Fail above this mean KL.", "X", float, values.Amount)
    ] = None
    max_kl_p99: Annotated[
        float | None, Option("Fail above this 99th percentile of KL.", "X", float, values.Amount)
    ] = None
    min_top1: Annotated[
        float | None, Option("Fail below this share of top-1 agreement.", "X", float, values.Share)
    ] = None
    max_perplexity_ratio: Annotated[
        float | None,
        Option("Fail above this multiple of REF's perplexity.", "X", float, values.Amount),
    ] = None
    min_recovery: Annotated[
        float | None,
        Option("Fail below this multiple of REF's score on a task.", "X", float, values.Share),
    ] = None
    baseline: Annotated[
        PathLike | None,
        Option("Fail if KL has risen since that report.", "REPORT.json", Path, values.Text),
    ] = None


@dataclass(frozen=True, kw_only=True)
class PolicyOptions:
    """The option that names a policy file."""

    config: Annotated[
        PathLike | None, Option("The policy file. Default: the nearest one.", "PATH", Path)
    ] = None


@dataclass(frozen=True, kw_only=True)
class PageOutputs:
    """The rendered forms of a report that can be written."""

    html: Annotated[PathLike | None, Option("Write one page that works offline.", "PATH", Path)] = (
        None
    )
    markdown: Annotated[PathLike | None, Option("Write it for a pull request.", "PATH", Path)] = (
        None
    )
    model_card: Annotated[
        PathLike | None, Option("Write a short section to publish.", "PATH", Path)
    ] = None


@dataclass(frozen=True, kw_only=True)
class Outputs(PageOutputs):
    json: Annotated[PathLike | None, Option("Write the JSON report.", "PATH", Path)] = None


@dataclass(frozen=True, kw_only=True)
class ReportOptions(Outputs, PolicyOptions):
    """The options of every command that ends in a report."""

    strict: Annotated[bool | None, Option("Exit with 1 on a warning too.", None, bool, bool)] = None
    allow: Annotated[
        str | Sequence[str],
        Option(
            "Waive a finding or a skipped check. Repeatable.",
            "CODE[:MODULE_GLOB]",
            list[str],
            values.Words,
        ),
    ] = ()


@dataclass(frozen=True, kw_only=True)
class Flags:
    """The engine flags that quantcheck reads itself, as `vllm serve` spells them."""

    dtype: Annotated[
        str | None, Option("Default: what vLLM would choose.", stored=values.Dtype)
    ] = None
    kv_cache_dtype: Annotated[str | None, Option("Such as fp8.", stored=values.Word)] = None
    quantization: Annotated[
        str | None, Option("Force a method.", stored=values.Word, short="-q")
    ] = None
    tensor_parallel_size: Annotated[
        int | None, Option("Ranks per layer.", "N", int, values.Count, "-tp")
    ] = None
    pipeline_parallel_size: Annotated[
        int | None, Option("Stages.", "N", int, values.Count, "-pp")
    ] = None
    enable_expert_parallel: Annotated[
        bool | None, Option("Keep each expert on one rank.", None, bool, bool, "-ep")
    ] = None
    max_model_len: Annotated[
        int | None, Option("Default: what the prompts need.", "N", str, values.Length)
    ] = None
    gpu_memory_utilization: Annotated[
        float | None,
        Option(
            "Default: 0.85, and vLLM's if that is too little.", "X", float, values.PositiveShare
        ),
    ] = None
    trust_remote_code: Annotated[
        bool | None, Option("Run the code that a checkpoint brings.", None, bool, bool)
    ] = None


@dataclass(frozen=True, kw_only=True)
class EngineOptions(Flags, PolicyOptions):
    """The options of every command that takes engine flags."""

    engine_args: Annotated[
        Pasted, Option("What follows `--`.", typed=None, stored=str | tuple[str, ...])
    ] = field(default=(), repr=False)
    progress: bool = True


@dataclass(frozen=True, kw_only=True)
class ModelOptions(EngineOptions, ReportOptions):
    """The options of every command that takes engine flags and ends in a report."""


@dataclass(frozen=True, kw_only=True)
class VllmVersionOption:
    """The options of every command that lints."""

    vllm_version: Annotated[
        str | None,
        Option(
            "The release that lint judges by. Default: the installed one.", "X", str, values.Text
        ),
    ] = None


@dataclass(frozen=True, kw_only=True)
class ReferenceOptions:
    """The options for running the reference."""

    ref_args: Annotated[
        Pasted, Option("Engine flags for REF.", "FLAGS", stored=str | tuple[str, ...])
    ] = field(default=(), repr=False)
    no_cache: Annotated[bool, Option("Run REF again, and cache nothing.", typed=bool)] = False


@dataclass(frozen=True, kw_only=True)
class ServerOptions:
    """The options for a QUANT that is a server's URL."""

    model: Annotated[str | None, Option("Which of a server's models to ask.")] = None
    timeout: Annotated[float, Option("Seconds to wait for a server's answer.", typed=float)] = 300.0
    soak: Annotated[
        int | None,
        Option("Send a server this many more requests of mixed traffic.", "N", int, values.Count),
    ] = None

    def require_unused(self) -> None:
        """Refuse `--model` and `--soak` where QUANT is not a server."""
        if self.soak is not None:
            raise QuantcheckError("--soak sends requests to a running server, and needs a URL.")
        if self.model is not None:
            raise QuantcheckError("--model chooses among a server's models, and needs a URL.")


def outputs_of(options: object) -> dict[str, PathLike]:
    """The output paths that the options ask for, by flag."""
    return {flag(name): path for name, path in explicit_options(options, Outputs).items()}


def _model(metavar: str, help: str) -> Option:
    return Option(help, metavar, is_argument=True)


@dataclass(frozen=True)
class CompareOptions(
    ServerOptions, ModelOptions, VllmVersionOption, ReferenceOptions, Budgets, TaskOptions, Workload
):
    reference: Annotated[PathLike, _model("REF", "The bf16 model: a folder, Hub id or recording.")]
    quantized: Annotated[PathLike, _model("QUANT|URL", "The quantized model, or its server.")]


@dataclass(frozen=True)
class LintOptions(ModelOptions, VllmVersionOption):
    quantized: Annotated[PathLike, _model("QUANT", "A folder or a Hub id.")]
    _: KW_ONLY
    reference: Annotated[PathLike | None, Option("Also look for drift from this model.", "REF")] = (
        None
    )
    headers_only: Annotated[
        bool, Option("Read no values, and download no weights.", typed=bool)
    ] = False
    download_reference: Annotated[
        bool, Option("Download all of a Hub reference, to compare every weight.", typed=bool)
    ] = False


@dataclass(frozen=True)
class SmokeOptions(ServerOptions, ModelOptions, VllmVersionOption, Workload):
    quantized: Annotated[PathLike, _model("QUANT|URL", "A folder, a Hub id, or a running server.")]


@dataclass(frozen=True)
class RecordOptions(ModelOptions, ReferenceOptions, TaskOptions, Workload):
    reference: Annotated[PathLike, _model("REF", "The bf16 model: a folder or Hub id.")]
    out: Annotated[PathLike, Option("A new folder, or a recording to replace.", "DIR")]


@dataclass(frozen=True)
class RepairOptions(
    ModelOptions, VllmVersionOption, ReferenceOptions, Budgets, TaskOptions, Workload
):
    reference: Annotated[
        PathLike | None, _model("[REF]", "The bf16 model. Without it, fewer faults are repaired.")
    ] = None
    quantized: Annotated[PathLike | None, _model("QUANT", "The quantized model.")] = None
    _: KW_ONLY
    out: Annotated[PathLike, Option("A new folder, for the repaired copy.", "DIR")]


@dataclass(frozen=True)
class ExploreOptions(EngineOptions, ReferenceOptions, Workload):
    reference: PathLike
    quantized: PathLike


@dataclass(frozen=True, kw_only=True)
class JudgeOptions(ReportOptions, Budgets):
    fresh: Annotated[
        bool, Option("Forget the budgets and waivers that the report has.", typed=bool)
    ] = False
