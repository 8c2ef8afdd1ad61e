"""A report on one screen. Everything goes through Text, so nothing in it is read as markup."""

import re

from rich.cells import cell_len, set_cell_size
from rich.console import Group, RenderableType
from rich.table import Table
from rich.text import Text

from quantcheck._report import chart, summary, views
from quantcheck._report.gate import gate_parts
from quantcheck._report.repairs import ignore_lists, repair_tables
from quantcheck._report.summary import coverage, is_on_its_own_text, relation, unseen
from quantcheck._report.text import number, printable, shortened
from quantcheck._schema.report import Finding, Generation, Logits, Parallel, Results

_COLOURS = {
    "pass": "green",
    "warn": "yellow",
    "inconclusive": "magenta",
    "fail": "red",
    "info": "blue",
}
_MOST_FINDINGS = 4
# With no figures to make room for, every cause can be shown.
_MOST_FINDINGS_ALONE = 20
_SAMPLES = 2
_LABELS_WIDTH, _SHORTEST_PATH = 11, 12
_SHELL_WORD = r"""(?:'[^']*'|"[^"]*"|\S)+"""


def render(results: Results, width: int) -> RenderableType:
    parts = [
        _repairs(results),
        _headline(results, width),
        _findings(results, width),
        _figures(results, width),
        _samples(results, width),
        _footer(results),
    ]
    spaced = (line for part in parts if part is not None for line in (part, Text()))
    return Group(*list(spaced)[:-1])


def as_text(results: Results, width: int = 100) -> str:
    return views.as_text(render(results, width), width)


def _repairs(results: Results) -> RenderableType | None:
    if results.repair is None:
        return None
    lists = (
        Text(f"\nFor {name}:\n", "bold") + Text(printable(it))
        for name, it in ignore_lists(results).items()
    )
    return Group(views.for_terminal([], repair_tables(results)), *lists)


def _headline(results: Results, width: int) -> Text:
    colour, run = _COLOURS[results.verdict], results.run
    line = Text.assemble((f" {results.verdict.upper()} ", f"bold reverse {colour}"), " ")
    indent = line.cell_len
    line.append(_ending(run.quantized.source, width - indent), "bold")
    rest = []
    if run.reference:
        words = relation(results)
        rest.append(
            Text(f"{words} {_ending(run.reference.source, width - indent - len(words) - 1)}")
        )
    if limit := unseen(results):
        rest.append(Text(f"({limit})", "dim"))
    joined = [(" ", part) for part in rest]
    for label, said in gate_parts(run).items():
        joined.append((" · ", Text.assemble((f"{label}: ", "bold"), printable(said))))
    for between, part in joined:
        fits = line.split()[-1].cell_len + len(between) + part.cell_len <= width
        line = Text.assemble(line, between if fits else "\n" + " " * indent, part)
    if place := results.first_divergent:
        layer = "" if place.layer is None else f"layer {place.layer}, "
        line.append("\nFirst divergent: ").append(printable(f"{layer}{place.module}"), "bold")
    return line


def _ending(source: str, room: int) -> str:
    """A long path is told apart by how it ends."""
    shown = printable(source)
    if cell_len(shown) <= room:
        return shown
    return "…" + set_cell_size(shown[::-1], max(room, _SHORTEST_PATH) - 1)[::-1].lstrip()


def _findings(results: Results, width: int) -> RenderableType | None:
    table = _grid()
    threads = summary.threads(results)
    serious = [it for it in threads if it.finding.severity != "info"]
    most = _MOST_FINDINGS if results.layers or results.generations else _MOST_FINDINGS_ALONE
    for it in serious[:most]:
        style = "dim" if it.label == "waived" else f"bold {_COLOURS[it.label]}"
        said = _finding(it.finding, it.symptoms, width - _LABELS_WIDTH)
        table.add_row(Text(it.label.upper(), style), said)
    if rest := [it.finding for it in serious[most:]]:
        places = (it.location.module if it.location else it.code for it in rest)
        table.add_row("", Text(shortened(f"{len(rest)} more, in --json: {', '.join(places)}", 200)))
    skipped: dict[tuple[str, bool], list[str]] = {}
    for check in (it for it in results.checks if it.status == "skipped"):
        skipped.setdefault((check.reason or "", check.allowed), []).append(check.name)
    for (reason, allowed), names in skipped.items():
        # A failure that stopped the run has said why already.
        if results.verdict != "fail" or len(names) < 3 or results.parallel:
            which = ", ".join(names) if len(names) < 5 else "Nothing was measured"
            label = "WAIVED" if allowed else "SKIP"
            table.add_row(Text(label, "bold magenta"), Text(printable(f"{which}: {reason}")))
    for finding in (it.finding for it in threads if it.finding.severity == "info"):
        note = finding.message + (f" {finding.fix}" if finding.code == "loss-sources" else "")
        table.add_row(Text("INFO", "blue"), Text(printable(note), "dim"))
    return table if table.row_count else None


def _finding(finding: Finding, symptoms: list[Finding], width: int) -> Text:
    text = Text(printable(finding.code), "bold")
    if finding.location:
        text.append(f"  {printable(finding.location.module)}")
    text = Text.assemble(text, "\n", printable(finding.message))
    for symptom in symptoms[:_MOST_FINDINGS]:
        message = shortened(symptom.message, 160)
        text.append(f"\n↳ {printable(symptom.code)}: {message}", "dim")
    text.append("\nFix: ", "bold green").append(printable(finding.fix))
    if finding.repair:
        text.append("\nOr run: ", "bold green").append(_command(finding.repair, width))
    return text


def _command(command: str, width: int) -> str:
    """On several lines if need be, so that it can still be pasted into a shell."""
    lines = _filled(re.findall(_SHELL_WORD, printable(command)), " ", width - len("Or run:  \\"))
    return " \\\n  ".join(lines)


def _filled(parts: list[str], between: str, width: int) -> list[str]:
    """Lines that break only between the parts."""
    lines = parts[:1]
    for part in parts[1:]:
        if cell_len(lines[-1] + between + part) <= width:
            lines[-1] += between + part
        else:
            lines.append(part)
    return lines


def _figures(results: Results, width: int) -> RenderableType | None:
    table = _grid()
    if results.logits:
        table.add_row(Text("KL", "bold"), Text(_kl_line(results.logits)))
        table.add_row(
            Text("top-1", "bold"),
            Text(_agreement_line(results.logits) + ", estimated" * is_on_its_own_text(results)),
        )
        if results.logits.kl_mean and len(kinds := results.logits.by_kind) > 1:
            worst_first = sorted(kinds, key=lambda part: -(part.kl_mean or 0))
            parts = [f"{printable(it.name)} {number(it.kl_mean, '.2g')}" for it in worst_first]
            shown, *rest = _filled(parts, ", ", width - _LABELS_WIDTH - len(", …"))
            table.add_row(Text("by kind", "bold"), Text(shown + ", …" * bool(rest)))
    if (server := results.server) and server.same_answers is not None:
        said = f"{server.same_answers:.0%} equal the reference's; they share its first "
        table.add_row(Text("answers", "bold"), Text(said + number(server.shared_start, ".0%")))
    if server and (rows := [it for it in server.conditions if it.kl is not None]):
        said = ", ".join(f"{it.name} {number(it.kl, '.2g')}" for it in rows)
        table.add_row(Text("serving", "bold"), Text(printable(f"KL from itself: {said}")))
    if covered := coverage(results):
        table.add_row(Text("tensors", "bold"), Text(covered))
    if results.parallel and results.command == "lint":
        table.add_row(Text("-tp", "bold"), Text(_ranks_line(results.parallel)))
    layers = results.layers
    if routing := [it.routing_agreement for it in layers if it.routing_agreement is not None]:
        unreached = sum(len(layer.unreached_experts) for layer in layers)
        said = f"routing agrees {min(routing):.0%} or more; {unreached} that no prompt reached"
        table.add_row(Text("experts", "bold"), Text(said))
    marked = summary.defective_layers(results)
    series = {"own error": [it.own_error for it in layers], "drift": [it.drift for it in layers]}
    if not summary.has_layer_errors(results):
        series = {"peak": [it.absmax for it in layers]} if layers else {}
    room = max(8, width - 30)
    for name, values in series.items():
        top = max((value for value in values if value is not None), default=None)
        scale = (
            "" if top is None else f"  up to {number(top, ',.0f' if name == 'peak' else ',.0%')}"
        )
        line = chart.bars(values, marked, room, least_top=0.2).append(scale, "dim")
        table.add_row(Text(name, "bold"), line)
    if series:
        table.add_row(Text("layer", "dim"), chart.pointer(len(layers), marked, room))
    return table if table.row_count else None


def _ranks_line(parallel: list[Parallel]) -> str:
    def working(whole: bool) -> str:
        rows = (it for it in parallel if it.works and it.expert_parallel == whole)
        return ", ".join(str(it.tensor_parallel_size) for it in rows) or "none"

    line = (
        f"Sizes up to {parallel[-1].tensor_parallel_size} that its shapes allow: {working(False)}"
    )
    return (
        f"{line}; with --enable-expert-parallel: {working(True)}"
        if parallel[-1].expert_parallel
        else line
    )


def _kl_line(logits: Logits) -> str:
    low, high = logits.kl_interval
    interval = "" if low is None or high is None else f" (95%: {low:.3g} to {high:.3g})"
    floor = "" if logits.kl_floor is None else f"floor {logits.kl_floor:.2g}, "
    if logits.kl_mean is None:
        return f"not finite, over {logits.tokens:,} tokens"
    if not logits.is_exact:
        interval = f" estimated{interval}, at least {number(logits.kl_lower_bound)}"
    return (
        f"{number(logits.kl_mean)}{interval}, p99 {number(logits.kl_p99)}, "
        f"max {number(logits.kl_max)}, {floor}{logits.tokens:,} tokens"
    )


def _agreement_line(logits: Logits) -> str:
    return (
        f"{number(logits.top1_agreement, '.1%')} agree; perplexity "
        f"{number(logits.perplexity_reference)} → {number(logits.perplexity_quantized)}"
    )


def _samples(results: Results, width: int) -> RenderableType | None:

    def is_brief(it: Generation) -> bool:
        return it.reference is not None and it.reference.stopped

    shown = sorted(
        results.generations, key=lambda it: (summary.is_unremarkable(it), not is_brief(it))
    )
    if not shown:
        return None
    headers = ["prompt", *(["reference"] if shown[0].reference else []), "quantized"]
    table = Table(box=None, padding=(0, 2, 0, 0), pad_edge=False, expand=True)
    for header in headers:
        table.add_column(header, ratio=2 if header == "prompt" else 3, overflow="fold")
    unit = 1.7 * (min(width, 160) - 4) / (3 * len(headers) - 1)
    for it in shown[:_SAMPLES]:
        prompt = summary.prompt_text(results, it.prompt)
        answers = [shortened(a.text, int(3 * unit)) for a in (it.reference, it.quantized) if a]
        cells = [Text(answer) if answer else Text("(nothing)", "italic") for answer in answers]
        table.add_row(Text(shortened(prompt, int(2 * unit)), "dim"), *cells)
    return table


def _footer(results: Results) -> Text | None:
    run = results.run
    if results.command == "lint" and run.vllm_version:
        left_out = (it.reason for it in results.checks if it.name == "lint-values")
        judged = (
            f"for vLLM {run.vllm_version} on a GPU",
            run.format,
            *left_out,
            f"{run.seconds:.1f} s",
        )
        return Text(printable(" · ".join(filter(None, judged))), "dim")
    engine = " ".join(filter(None, (run.engine, run.version)))
    server = results.server
    asked = (server.root, f"{server.requests:,} requests") if server else ()
    facts = (engine, run.device, run.dtype, run.format, *asked, f"{run.seconds:.0f} s")
    return Text(printable(" · ".join(filter(None, facts))), "dim") if run.device or asked else None


def _grid() -> Table:
    table = Table.grid(padding=(0, 2, 0, 0))
    table.add_column(no_wrap=True)
    table.add_column(overflow="fold")
    return table
