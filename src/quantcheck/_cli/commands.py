"""The commands. Each parameter is passed on to the API under the same name."""

from pathlib import Path
from typing import Annotated, Any

import typer
from rich.console import Console
from rich.text import Text

import quantcheck
from quantcheck._cli import cache, options
from quantcheck._cli.show import show
from quantcheck._options import context_length

app = typer.Typer(
    help="Check a quantized language model before you release it.",
    epilog="Exit codes: 0 for pass or warn, 1 for fail, 2 for inconclusive or no report.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"]},
)


def _print_version(wanted: bool) -> None:
    if wanted:
        typer.echo(f"quantcheck {quantcheck.__version__}")
        raise typer.Exit


@app.callback()
def _root(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, is_eager=True, help="Show it.")
    ] = False,
) -> None:
    """Check a quantized language model before you release it."""


@app.command()
def compare(
    context: typer.Context,
    reference: Annotated[
        str, typer.Argument(metavar="REF", help="The bf16 model: a folder, Hub id or recording.")
    ],
    quantized: Annotated[str, typer.Argument(metavar="QUANT", help="The quantized model.")],
    preset: options.Preset = None,
    prompts: options.Prompts = None,
    prompts_split: options.PromptsSplit = None,
    prompts_column: options.PromptsColumn = None,
    chat_template_kwargs: options.ChatTemplateKwargs = None,
    max_new_tokens: options.MaxNewTokens = None,
    engine: options.Engine = None,
    max_kl: Annotated[
        float | None, typer.Option(metavar="X", help="Fail above this mean KL.")
    ] = None,
    max_kl_p99: Annotated[
        float | None, typer.Option(metavar="X", help="Fail above this 99th percentile of KL.")
    ] = None,
    min_top1: Annotated[
        float | None, typer.Option(metavar="X", help="Fail below this share of top-1 agreement.")
    ] = None,
    max_perplexity_ratio: Annotated[
        float | None,
        typer.Option(metavar="X", help="Fail above this multiple of REF's perplexity."),
    ] = None,
    baseline: Annotated[
        Path | None,
        typer.Option(metavar="REPORT.json", help="Fail if KL has risen since that report."),
    ] = None,
    ref_args: options.RefArgs = "",
    no_cache: options.NoCache = False,
    strict: options.Strict = None,
    allow: options.Allow = None,
    vllm_version: options.VllmVersion = None,
    config: options.Config = None,
    json: options.Json = None,
    html: options.Html = None,
    markdown: options.Markdown = None,
    dtype: options.Dtype = None,
    kv_cache_dtype: options.KvCacheDtype = None,
    quantization: options.Quantization = None,
    tensor_parallel_size: options.TensorParallel = None,
    pipeline_parallel_size: options.PipelineParallel = None,
    enable_expert_parallel: options.ExpertParallel = None,
    max_model_len: options.MaxModelLen = None,
    gpu_memory_utilization: options.GpuMemory = None,
    trust_remote_code: options.TrustRemoteCode = None,
) -> None:
    """Run both models on the same prompts: is QUANT broken, where, why, and what to change."""
    _finish(quantcheck.compare(**_keywords(context)))


@app.command()
def lint(
    context: typer.Context,
    quantized: Annotated[str, typer.Argument(metavar="QUANT", help="A folder or a Hub id.")],
    reference: Annotated[
        str | None, typer.Option(metavar="REF", help="Also look for drift from this model.")
    ] = None,
    headers_only: Annotated[
        bool, typer.Option("--headers-only", help="Read no values, and download no weights.")
    ] = False,
    strict: options.Strict = None,
    allow: options.Allow = None,
    vllm_version: options.VllmVersion = None,
    config: options.Config = None,
    json: options.Json = None,
    html: options.Html = None,
    markdown: options.Markdown = None,
    dtype: options.Dtype = None,
    kv_cache_dtype: options.KvCacheDtype = None,
    quantization: options.Quantization = None,
    tensor_parallel_size: options.TensorParallel = None,
    pipeline_parallel_size: options.PipelineParallel = None,
    enable_expert_parallel: options.ExpertParallel = None,
    max_model_len: options.MaxModelLen = None,
    gpu_memory_utilization: options.GpuMemory = None,
    trust_remote_code: options.TrustRemoteCode = None,
) -> None:
    """Read the files, with no engine or GPU: will it load in vLLM, and what to change."""
    _finish(quantcheck.lint(**_keywords(context)))


@app.command()
def smoke(
    context: typer.Context,
    quantized: Annotated[
        str, typer.Argument(metavar="QUANT|URL", help="A folder, a Hub id, or a running server.")
    ],
    preset: options.Preset = None,
    prompts: options.Prompts = None,
    prompts_split: options.PromptsSplit = None,
    prompts_column: options.PromptsColumn = None,
    chat_template_kwargs: options.ChatTemplateKwargs = None,
    max_new_tokens: options.MaxNewTokens = None,
    engine: options.Engine = None,
    model: Annotated[str | None, typer.Option(help="Which of a server's models to ask.")] = None,
    timeout: Annotated[float, typer.Option(help="Seconds to wait for a server's answer.")] = 300.0,
    strict: options.Strict = None,
    allow: options.Allow = None,
    vllm_version: options.VllmVersion = None,
    config: options.Config = None,
    json: options.Json = None,
    html: options.Html = None,
    markdown: options.Markdown = None,
    dtype: options.Dtype = None,
    kv_cache_dtype: options.KvCacheDtype = None,
    quantization: options.Quantization = None,
    tensor_parallel_size: options.TensorParallel = None,
    pipeline_parallel_size: options.PipelineParallel = None,
    enable_expert_parallel: options.ExpertParallel = None,
    max_model_len: options.MaxModelLen = None,
    gpu_memory_utilization: options.GpuMemory = None,
    trust_remote_code: options.TrustRemoteCode = None,
) -> None:
    """With no reference: look for degenerate output and the first module that is not finite."""
    _finish(quantcheck.smoke(**_keywords(context)))


@app.command()
def record(
    context: typer.Context,
    reference: Annotated[
        str, typer.Argument(metavar="REF", help="The bf16 model: a folder or Hub id.")
    ],
    out: Annotated[
        str, typer.Option(metavar="DIR", help="A new folder, or a recording to replace.")
    ],
    preset: options.Preset = None,
    prompts: options.Prompts = None,
    prompts_split: options.PromptsSplit = None,
    prompts_column: options.PromptsColumn = None,
    chat_template_kwargs: options.ChatTemplateKwargs = None,
    max_new_tokens: options.MaxNewTokens = None,
    engine: options.Engine = None,
    ref_args: options.RefArgs = "",
    no_cache: options.NoCache = False,
    allow: options.Allow = None,
    config: options.Config = None,
    json: options.Json = None,
    tensor_parallel_size: options.TensorParallel = None,
    pipeline_parallel_size: options.PipelineParallel = None,
    enable_expert_parallel: options.ExpertParallel = None,
    max_model_len: options.MaxModelLen = None,
    gpu_memory_utilization: options.GpuMemory = None,
    trust_remote_code: options.TrustRemoteCode = None,
) -> None:
    """Run the reference once. DIR then stands in for it on any machine, without its weights."""
    _finish(quantcheck.record(**_keywords(context)))


app.command()(show)
app.add_typer(cache.app, name="cache")


@app.command()
def demo(engine: options.Engine = None) -> None:
    """Quantize a small real model, break a copy, and check both."""
    from quantcheck._workflows.demo import demo as steps

    console, exit_codes = Console(), []
    for step in steps(engine or "auto"):
        console.print(Text(step, "bold") if isinstance(step, str) else step)
        console.print()
        if not isinstance(step, str):
            exit_codes.append(step.exit_code)
    # It worked if the healthy copy got through and the broken one failed.
    raise typer.Exit(0 if exit_codes == [0, 1] else 2)


def _keywords(context: typer.Context) -> dict[str, Any]:
    keywords = dict(context.params)
    length = keywords["max_model_len"]
    return keywords | {
        "allow": keywords["allow"] or (),
        "max_model_len": context_length(length) if length else None,
        "engine_args": context.obj or (),
    }


def _finish(report: "quantcheck.Report") -> None:
    Console().print(report)
    raise typer.Exit(report.exit_code)
