"""A report on one screen. Everything goes through Text, so nothing in it is read as markup."""

import re
from collections.abc import Iterator

from rich.cells import cell_len, set_cell_size
from rich.console import Group, RenderableType
from rich.table import Table
from rich.text import Text

from quantcheck._report import chart, sign_off, summary, traffic
from quantcheck._report.console import plain_text, rich_tables
from quantcheck._report.gate import gate_parts
from quantcheck._report.repairs import ignore_lists, repair_tables
from quantcheck._report.summary import FindingGroup
from quantcheck._report.text import number, printable, shortened
from quantcheck._schema.codes import LINT_CHECKS
from quantcheck._schema.report import Generation, Logits, Parallel, Results

_COLOURS = {
    "pass": "green",
    "warn": "yellow",
    "inconclusive": "magenta",
    "fail": "red",
    "info": "blue",
}
_MAX_FINDINGS = _MAX_SYMPTOMS = _MAX_TASKS = 4
# With no metrics to make room for, every cause can be shown.
_MAX_FINDINGS_WITHOUT_METRICS = 20
_SAMPLE_ANSWERS = 2
_LABELS_WIDTH, _MIN_PATH_WIDTH = 11, 12
_SHELL_WORD = r"""(?:'[^']*'|"[^"]*"|\S)+"""
# A label, and what is shown beside it.
_Row = tuple[Text, Text]


def render(results: Results, width: int) -> RenderableType:
    sections = [
        _repairs(results),
        _headline(results, width),
        _grid([*_finding_rows(results, width), *_skipped_rows(results), *_info_rows(results)]),
        _grid(
            [*_metric_rows(results, width), *_sparkline_rows(results, width), *_scope_rows(results)]
        ),
        _sample_answers(results, width),
        _footer(results),
    ]
    spaced = [part for section in sections if section is not None for part in (section, Text())]
    return Group(*spaced[:-1])


def as_text(results: Results, width: int = 100) -> str:
    return plain_text(render(results, width), width)


def _repairs(results: Results) -> RenderableType | None:
    if results.repair is None:
        return None
    lists = (
        Text(f"\nFor {quantizer}:\n", "bold") + Text(printable(argument))
        for quantizer, argument in ignore_lists(results).items()
    )
    return Group(rich_tables(repair_tables(results)), *lists)


def _headline(results: Results, width: int) -> Text:
    """Show the verdict, the two models, the gate and the first divergent module."""
    colour, run = _COLOURS[results.verdict], results.run
    line = Text.assemble((f" {results.verdict.upper()} ", f"bold reverse {colour}"), " ")
    indent = line.cell_len
    line.append(_path_tail(run.quantized.source, width - indent), "bold")
    # Each part follows its separator, or starts a new line if it does not fit.
    parts = []
    if run.reference:
        relation = summary.relation(results)
        reference = _path_tail(run.reference.source, width - indent - len(relation) - 1)
        parts.append((" ", Text(f"{relation} {reference}")))
    if caveat := summary.short_caveat(results):
        parts.append((" ", Text(f"({caveat})", "dim")))
    if standing := sign_off.against_rtn(results):
        parts.append((" · ", Text(printable(standing), "bold")))
    for label, text in gate_parts(run).items():
        parts.append((" · ", Text.assemble((f"{label}: ", "bold"), printable(text))))
    for separator, part in parts:
        fits = line.split()[-1].cell_len + len(separator) + part.cell_len <= width
        line = Text.assemble(line, separator if fits else "\n" + " " * indent, part)
    if location := results.first_divergent:
        layer = "" if location.layer is None else f"layer {location.layer}, "
        line.append("\nFirst divergent: ").append(printable(f"{layer}{location.module}"), "bold")
    return line


def _path_tail(source: str, width: int) -> str:
    """Truncate a path from the left, since paths are told apart by how they end."""
    path = printable(source)
    if cell_len(path) <= width:
        return path
    return "…" + set_cell_size(path[::-1], max(width, _MIN_PATH_WIDTH) - 1)[::-1].lstrip()


def _finding_rows(results: Results, width: int) -> Iterator[_Row]:
    """Yield the findings that warn or fail, each with its symptoms and its fix."""
    groups = [
        group for group in summary.finding_groups(results) if group.finding.severity != "info"
    ]
    has_metrics = results.layers or results.generations
    limit = _MAX_FINDINGS if has_metrics else _MAX_FINDINGS_WITHOUT_METRICS
    for group in groups[:limit]:
        style = "dim" if group.label == "waived" else f"bold {_COLOURS[group.label]}"
        yield Text(group.label.upper(), style), _finding(group, width - _LABELS_WIDTH)
    if rest := [group.finding for group in groups[limit:]]:
        names = (finding.location.module if finding.location else finding.code for finding in rest)
        yield Text(), Text(shortened(f"{len(rest)} more, in --json: {', '.join(names)}", 200))


def _skipped_rows(results: Results) -> Iterator[_Row]:
    """Yield the checks that were skipped, with those that share a reason in one row."""
    by_reason: dict[tuple[str, bool], list[str]] = {}
    for check in results.checks:
        if check.status == "skipped":
            by_reason.setdefault((check.reason or "", check.allowed), []).append(check.name)
    for (reason, is_waived), names in by_reason.items():
        # A failure that stopped the run has said why already.
        if results.verdict != "fail" or len(names) < 3 or results.parallel:
            which = ", ".join(names) if len(names) < 5 else "Nothing was measured"
            label = "WAIVED" if is_waived else "SKIP"
            yield Text(label, "bold magenta"), Text(printable(f"{which}: {reason}"))


def _info_rows(results: Results) -> Iterator[_Row]:
    for group in summary.finding_groups(results):
        if (finding := group.finding).severity == "info":
            # The tip of `loss-sources` is an ignore list to copy. No other tip is worth a line.
            note = finding.message + (f" {finding.fix}" if finding.code == "loss-sources" else "")
            yield Text("INFO", "blue"), Text(printable(note), "dim")


def _finding(group: FindingGroup, width: int) -> Text:
    finding = group.finding
    text = Text(printable(finding.code), "bold")
    if finding.location:
        text.append(f"  {printable(finding.location.module)}")
    text = Text.assemble(text, "\n", printable(finding.message))
    for symptom in group.symptoms[:_MAX_SYMPTOMS]:
        message = shortened(symptom.message, 160)
        text.append(f"\n↳ {printable(symptom.code)}: {message}", "dim")
    text.append("\nFix: ", "bold green").append(printable(finding.fix))
    if finding.repair:
        text.append("\nOr run: ", "bold green").append(_wrap_command(finding.repair, width))
    return text


def _wrap_command(command: str, width: int) -> str:
    """Wrap a command with backslashes, so that it can still be pasted into a shell."""
    lines = _wrap(re.findall(_SHELL_WORD, printable(command)), " ", width - len("Or run:  \\"))
    return " \\\n  ".join(lines)


def _wrap(parts: list[str], separator: str, width: int) -> list[str]:
    """Join the parts into lines that break only between two of them."""
    lines = parts[:1]
    for part in parts[1:]:
        if cell_len(lines[-1] + separator + part) <= width:
            lines[-1] += separator + part
        else:
            lines.append(part)
    return lines


def _metric_rows(results: Results, width: int) -> Iterator[_Row]:
    def row(label: str, text: str) -> _Row:
        return Text(label, "bold"), Text(text)

    stored = (sign_off.what_was_quantized(results), sign_off.weights_size(results))
    if results.command == "compare" and any(stored):
        yield row("weights", printable("; ".join(filter(None, stored))))
    if logits := results.logits:
        yield row("KL", _kl_line(logits))
        if against := sign_off.baselines(logits):
            yield row("against", printable(against))
        estimated = ", estimated" if summary.is_scored_on_own_answers(results) else ""
        yield row("top-1", _agreement_line(logits) + estimated)
        if logits.kl_mean and len(logits.by_kind) > 1:
            yield row("by kind", _kl_by_kind_line(logits, width - _LABELS_WIDTH))
    for task in sign_off.worst_tasks(results, _MAX_TASKS):
        yield row("recovery", printable(f"{task.name} {task.metric}: {sign_off.task_line(task)}"))
    if rest := results.tasks[_MAX_TASKS:]:
        yield row("", f"{len(rest):,} more, in --json")
    if (server := results.server) and server.same_answers is not None:
        yield row(
            "answers",
            f"{server.same_answers:.0%} equal the reference's; they share its first "
            f"{number(server.shared_start, '.0%')}",
        )
    conditions = [
        f"{condition.name} {number(condition.kl, '.2g')}"
        for condition in (server.conditions if server else ())
        if condition.kl is not None
    ]
    if conditions:
        yield row("serving", printable(f"KL from itself: {', '.join(conditions)}"))
    for label, line in traffic.lines(results).items():
        yield row(label, line)
    if coverage := summary.coverage(results):
        yield row("tensors", coverage)
    if results.parallel and results.command == "lint":
        yield row("-tp", _tensor_parallel_line(results.parallel))
    routing = [
        layer.routing_agreement for layer in results.layers if layer.routing_agreement is not None
    ]
    if routing:
        unreached = sum(len(layer.unreached_experts) for layer in results.layers)
        yield row(
            "experts",
            f"routing agrees {min(routing):.0%} or more; {unreached} that no prompt reached",
        )


def _scope_rows(results: Results) -> Iterator[_Row]:
    """Yield what a comparison did and did not check."""
    if results.command == "compare" and results.logits:
        ran = (check.name for check in results.checks if check.status == "ran")
        names = dict.fromkeys("lint" if name in LINT_CHECKS else name for name in ran)
        yield Text("checked", "bold"), Text(printable(", ".join(names)), "dim")
        if left_out := ", ".join(sign_off.not_checked(results)):
            yield Text("unchecked", "bold"), Text(printable(left_out), "dim")


def _sparkline_rows(results: Results, width: int) -> Iterator[_Row]:
    """Yield own error and drift by layer, or the peak activations if there was no reference."""
    if not (layers := results.layers):
        return
    if summary.has_layer_errors(results):
        spec = ",.0%"
        series = {
            "own error": [layer.own_error for layer in layers],
            "drift": [layer.drift for layer in layers],
        }
    else:
        spec, series = ",.0f", {"peak": [layer.absmax for layer in layers]}
    defective, chart_width = summary.defective_layers(results), max(8, width - 30)
    for name, values in series.items():
        top = max((value for value in values if value is not None), default=None)
        scale = "" if top is None else f"  up to {number(top, spec)}"
        bars = chart.bars(values, defective, chart_width, min_top=0.2)
        yield Text(name, "bold"), bars.append(scale, "dim")
    yield Text("layer", "dim"), chart.axis(len(layers), defective, chart_width)


def _tensor_parallel_line(splits: list[Parallel]) -> str:
    def sizes(*, expert_parallel: bool) -> str:
        working = (
            split for split in splits if split.works and split.expert_parallel == expert_parallel
        )
        return ", ".join(str(split.tensor_parallel_size) for split in working) or "none"

    largest = splits[-1].tensor_parallel_size
    line = f"Sizes up to {largest} that its shapes allow: {sizes(expert_parallel=False)}"
    if splits[-1].expert_parallel:
        line += f"; with --enable-expert-parallel: {sizes(expert_parallel=True)}"
    return line


def _kl_line(logits: Logits) -> str:
    if logits.kl_mean is None:
        return f"not finite, over {logits.tokens:,} tokens"
    low, high = logits.kl_interval
    interval = "" if low is None or high is None else f" (95%: {low:.3g} to {high:.3g})"
    median = "" if logits.kl_median is None else f"median {logits.kl_median:.2g}, "
    if not logits.is_exact:
        interval = f" estimated{interval}, at least {number(logits.kl_lower_bound)}"
    return (
        f"{number(logits.kl_mean)}{interval}, {median}p99 {number(logits.kl_p99)}, "
        f"max {number(logits.kl_max)}, {logits.tokens:,} tokens"
    )


def _agreement_line(logits: Logits) -> str:
    flips = logits.confident_flips
    confident = "" if flips is None else f", {flips:.1%} confident flips"
    return (
        f"{number(logits.top1_agreement, '.1%')} agree{confident}; perplexity "
        f"{number(logits.perplexity_reference)} → {number(logits.perplexity_quantized)}"
    )


def _kl_by_kind_line(logits: Logits, width: int) -> str:
    """List as many kinds of prompt as fit on one line, the worst first."""
    worst_first = sorted(logits.by_kind, key=lambda kind: -(kind.kl_mean or 0))
    parts = [f"{printable(kind.name)} {number(kind.kl_mean, '.2g')}" for kind in worst_first]
    first, *rest = _wrap(parts, ", ", width - len(", …"))
    return f"{first}, …" if rest else first


def _sample_answers(results: Results, width: int) -> RenderableType | None:
    """Show a few answers: first those with a new symptom, then those that the reference ended."""

    def order(generation: Generation) -> tuple[bool, bool]:
        is_complete = generation.reference is not None and generation.reference.stopped
        return not summary.has_new_symptom(results, generation), not is_complete

    generations = sorted(results.generations, key=order)[:_SAMPLE_ANSWERS]
    if not generations:
        return None
    headers = ["prompt", *(["reference"] if generations[0].reference else []), "quantized"]
    table = Table(box=None, padding=(0, 2, 0, 0), pad_edge=False, expand=True)
    for header in headers:
        table.add_column(header, ratio=2 if header == "prompt" else 3, overflow="fold")
    # The characters for each unit of a column's ratio, so that a cell takes about two lines.
    unit = 1.7 * (min(width, 160) - 4) / (3 * len(headers) - 1)
    for generation in generations:
        prompt = summary.prompt_text(results, generation.prompt)
        answers = [
            shortened(answer.text, int(3 * unit))
            for answer in (generation.reference, generation.quantized)
            if answer
        ]
        cells = [Text(answer) if answer else Text("(nothing)", "italic") for answer in answers]
        table.add_row(Text(shortened(prompt, int(2 * unit)), "dim"), *cells)
    return table


def _footer(results: Results) -> Text | None:
    """Show what the model ran on, or for `lint` what it was checked for."""
    run, server = results.run, results.server
    if results.command == "lint" and run.vllm_version:
        # Under --headers-only, this says that no values were read.
        unread = (check.reason for check in results.checks if check.name == "lint-values")
        target = f"for vLLM {run.vllm_version} on a GPU"
        facts = [target, summary.format_name(run), *unread, f"{run.seconds:.1f} s"]
    elif run.device or server:
        facts = [summary.engine_and_version(run), run.device, run.dtype, summary.format_name(run)]
        if server:
            facts += [server.root, f"{server.requests:,} requests"]
        facts += ["" if gate_parts(run) else "default gate", f"{run.seconds:.0f} s"]
    else:
        return None
    return Text(printable(" · ".join(filter(None, facts))), "dim")


def _grid(rows: list[_Row]) -> Table | None:
    if not rows:
        return None
    table = Table.grid(padding=(0, 2, 0, 0))
    table.add_column(no_wrap=True)
    table.add_column(overflow="fold")
    for row in rows:
        table.add_row(*row)
    return table
