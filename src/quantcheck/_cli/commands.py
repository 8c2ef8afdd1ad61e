"""The commands. Each parameter is passed on to the API under the same name."""

from typing import Annotated, Any

import typer
from rich.console import Console
from rich.text import Text

import quantcheck
from quantcheck._cli import options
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
        str, typer.Argument(metavar="REF", help="The bf16 model: a folder or Hub id.")
    ],
    quantized: Annotated[str, typer.Argument(metavar="QUANT", help="The quantized model.")],
    preset: options.Preset = "standard",
    prompts: options.Prompts = None,
    max_new_tokens: options.MaxNewTokens = None,
    engine: options.Engine = "auto",
    max_kl: Annotated[
        float | None, typer.Option(metavar="X", help="Fail above this mean KL.")
    ] = None,
    ref_args: Annotated[str, typer.Option(metavar="FLAGS", help="Engine flags for REF.")] = "",
    no_cache: Annotated[
        bool, typer.Option("--no-cache", help="Run REF again, and keep nothing.")
    ] = False,
    strict: options.Strict = False,
    allow: options.Allow = None,
    json: options.Json = None,
    dtype: options.Dtype = None,
    kv_cache_dtype: options.KvCacheDtype = None,
    quantization: options.Quantization = None,
    tensor_parallel_size: options.TensorParallel = None,
    pipeline_parallel_size: options.PipelineParallel = None,
    enable_expert_parallel: options.ExpertParallel = False,
    max_model_len: options.MaxModelLen = None,
    gpu_memory_utilization: options.GpuMemory = None,
    trust_remote_code: options.TrustRemoteCode = False,
) -> None:
    """Run both models on the same prompts: is QUANT broken, where, why, and what to change."""
    _finish(quantcheck.compare(**_keywords(context)))


@app.command()
def smoke(
    context: typer.Context,
    quantized: Annotated[
        str, typer.Argument(metavar="QUANT|URL", help="A folder, a Hub id, or a running server.")
    ],
    preset: options.Preset = "standard",
    prompts: options.Prompts = None,
    max_new_tokens: options.MaxNewTokens = None,
    engine: options.Engine = "auto",
    model: Annotated[str | None, typer.Option(help="Which of a server's models to ask.")] = None,
    timeout: Annotated[float, typer.Option(help="Seconds to wait for a server's answer.")] = 300.0,
    strict: options.Strict = False,
    allow: options.Allow = None,
    json: options.Json = None,
    dtype: options.Dtype = None,
    kv_cache_dtype: options.KvCacheDtype = None,
    quantization: options.Quantization = None,
    tensor_parallel_size: options.TensorParallel = None,
    pipeline_parallel_size: options.PipelineParallel = None,
    enable_expert_parallel: options.ExpertParallel = False,
    max_model_len: options.MaxModelLen = None,
    gpu_memory_utilization: options.GpuMemory = None,
    trust_remote_code: options.TrustRemoteCode = False,
) -> None:
    """With no reference: look for degenerate output and the first module that is not finite."""
    _finish(quantcheck.smoke(**_keywords(context)))


@app.command()
def demo(engine: options.Engine = "auto") -> None:
    """Quantize a small real model, break a copy, and check both."""
    from quantcheck._workflows.demo import demo as steps

    console, exit_codes = Console(), []
    for step in steps(engine):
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
