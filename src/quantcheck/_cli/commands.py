"""The commands. Each parameter is passed on to the API under the same name."""

from pathlib import Path
from typing import Annotated, Any, NoReturn

import typer
from rich.console import Console
from rich.text import Text
from typer.core import TyperGroup

import quantcheck
from quantcheck._cli import cache
from quantcheck._cli.show import show
from quantcheck._cli.signature import with_options, without_unset
from quantcheck._errors import QuantcheckError, describe
from quantcheck._options.declared import (
    CompareOptions,
    JudgeOptions,
    LintOptions,
    RecordOptions,
    RepairOptions,
    SmokeOptions,
    outputs_of,
)
from quantcheck._options.flags import EngineFlags
from quantcheck._outputs import require_safe_outputs, write_output


class _Commands(TyperGroup):
    def invoke(self, context: Any) -> Any:
        try:
            return super().invoke(context)
        except (EOFError, BrokenPipeError) as error:
            # For these typer would exit with 1, which reads as a verdict on the model.
            raise RuntimeError(describe(error)) from error


app = typer.Typer(
    cls=_Commands,
    help="Check a quantized language model before you release it.",
    epilog="Exit codes: 0 for pass or warn, 1 for fail, 2 for inconclusive or no report.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"]},
)
# `_engine_args` refuses extra arguments, since click's own message would quote them.
_ALLOW_EXTRA_ARGS = {"allow_extra_args": True}
_SELF_TEST_REPORT = "quantcheck-self-test.md"


def _print_version(is_requested: bool) -> None:
    if is_requested:
        typer.echo(f"quantcheck {quantcheck.__version__}")
        raise typer.Exit


@app.callback()
def _root(
    version: Annotated[
        bool,
        typer.Option("--version", callback=_print_version, is_eager=True, help="Show the version."),
    ] = False,
) -> None:
    """Check a quantized language model before you release it."""


@app.command(context_settings=_ALLOW_EXTRA_ARGS)
@with_options(CompareOptions)
def compare(context: typer.Context, **keywords: Any) -> None:
    """Run both models on the same prompts: is QUANT broken, where, why, and what to change."""
    _print_and_exit(
        quantcheck.compare(**without_unset(keywords), engine_args=_engine_args(context))
    )


@app.command(context_settings=_ALLOW_EXTRA_ARGS)
@with_options(LintOptions)
def lint(context: typer.Context, **keywords: Any) -> None:
    """Read the files, with no engine or GPU: will it load in vLLM, and what to change."""
    _print_and_exit(quantcheck.lint(**without_unset(keywords), engine_args=_engine_args(context)))


@app.command(context_settings=_ALLOW_EXTRA_ARGS)
@with_options(SmokeOptions)
def smoke(context: typer.Context, **keywords: Any) -> None:
    """With no reference: look for degenerate output and the first module that is not finite."""
    _print_and_exit(quantcheck.smoke(**without_unset(keywords), engine_args=_engine_args(context)))


@app.command(context_settings=_ALLOW_EXTRA_ARGS)
@with_options(RecordOptions)
def record(context: typer.Context, **keywords: Any) -> None:
    """Run the reference once. DIR can then replace it on any machine, without its weights."""
    _print_and_exit(quantcheck.record(**without_unset(keywords), engine_args=_engine_args(context)))


@app.command(context_settings=_ALLOW_EXTRA_ARGS)
@with_options(RepairOptions)
def repair(context: typer.Context, **keywords: Any) -> None:
    """Write a repaired copy of QUANT and check it. --max-kl adds a mixed-precision search."""
    _print_and_exit(quantcheck.repair(**without_unset(keywords), engine_args=_engine_args(context)))


@app.command()
@with_options(JudgeOptions)
def judge(
    context: typer.Context,
    report: Annotated[Path, typer.Argument(metavar="REPORT.json", help="A saved report.")],
    **keywords: Any,
) -> None:
    """Give a saved report's verdict under other budgets or waivers, with no engine."""
    if context.obj:
        raise QuantcheckError("judge runs no engine, so nothing can follow `--`.")
    options = without_unset(keywords)
    require_safe_outputs(outputs_of(JudgeOptions(**options)), [("the report", report)])
    _print_and_exit(quantcheck.load_report(report).judged(**options))


app.command()(show)
app.add_typer(cache.app, name="cache")


@app.command()
def demo(
    engine: Annotated[str, typer.Option(metavar="auto|vllm|transformers")] = "auto",
    self_test: Annotated[
        bool, typer.Option("--self-test", help="Plant faults in tiny models, with no download.")
    ] = False,
    tensor_parallel_size: Annotated[
        int | None, typer.Option("--tensor-parallel-size", "-tp", metavar="N", min=1)
    ] = None,
    pipeline_parallel_size: Annotated[
        int | None, typer.Option("--pipeline-parallel-size", "-pp", metavar="N", min=1)
    ] = None,
    enable_expert_parallel: Annotated[
        bool, typer.Option("--enable-expert-parallel", "-ep")
    ] = False,
    markdown: Annotated[
        Path | None, typer.Option(metavar="PATH", help=f"Default: {_SELF_TEST_REPORT}.")
    ] = None,
) -> None:
    """Quantize a small real model, break a copy, and check both. Or test this machine's engine."""
    flags = EngineFlags(
        tensor_parallel_size=tensor_parallel_size,
        pipeline_parallel_size=pipeline_parallel_size,
        enable_expert_parallel=enable_expert_parallel or None,
    )
    if self_test:
        _self_test(engine, flags, markdown or Path(_SELF_TEST_REPORT))
    if given := [*flags.argv()[:1], *(["--markdown"] if markdown else [])]:
        raise QuantcheckError(f"{given[0]} is for `quantcheck demo --self-test`.")
    from quantcheck._commands.demo import demo_steps

    console, exit_codes = Console(), []
    for step in demo_steps(engine):
        console.print(Text(step, "bold") if isinstance(step, str) else step)
        console.print()
        if not isinstance(step, str):
            exit_codes.append(step.exit_code)
    # It worked if the healthy copy got through and the broken one failed.
    raise typer.Exit(0 if exit_codes == [0, 1] else 2)


def _self_test(engine: str, flags: EngineFlags, path: Path) -> NoReturn:
    require_safe_outputs({"--markdown": path}, [])
    from quantcheck._commands.self_test.run import self_test
    from quantcheck._report.console import rich_tables
    from quantcheck._report.text import printable

    result, console = self_test(engine, flags), Console()
    console.print(rich_tables([result.table()]))
    write_output(path, result.markdown())
    for line in (*result.reasons(), f"{path} has this table, and is safe to share."):
        console.print(Text(printable(line)))
    raise typer.Exit(0 if result.has_passed else 1)


def _engine_args(context: typer.Context) -> list[str]:
    """Return what follows `--`, and refuse any extra argument before it."""
    if context.args:
        raise QuantcheckError(
            f"`quantcheck {context.info_name}` got too many arguments. Quote a path that has "
            "spaces, and put a `vllm serve` command after `--`."
        )
    return context.obj or []


def _print_and_exit(report: "quantcheck.Report") -> None:
    Console().print(report)
    raise typer.Exit(report.exit_code)
