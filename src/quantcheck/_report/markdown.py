"""Markdown for a pull request.

A backslash does not stop a site from making a link, a mention or an emoji of some text, and a code
span does. So every word that is not plain prose goes in one.
"""

import itertools
import re
from collections.abc import Callable

from quantcheck._report import repairs, summary, tables
from quantcheck._report.gate import gate_parts
from quantcheck._report.tables import Table
from quantcheck._report.text import counted, printable, shortened
from quantcheck._schema.report import Finding, Results

_PLAIN = re.compile(
    r"""[("']*([-+]?\d[\d.,]*(e[-+]\d+|%)?|[^\W_]+([-'/][^\W_]+)*|[→…])[)"',.;:?!]*"""
)
# Our own messages mark some phrases as code already.
_WORD = re.compile(r"`([^`]+)`([.,;]?)(?!\S)|(\S+)")
# With these, it fits the 65,536 characters that GitHub allows a comment.
_MOST_FINDINGS, _MOST_SYMPTOMS, _LONGEST_MESSAGE = 12, 4, 700
_MODULES, _ANSWERS, _LONGEST_ANSWER = 5, 3, 200


def report_markdown(results: Results) -> str:
    statistics = [(it.name, it.value, it.meaning) for it in summary.statistics(results)]
    blocks = [
        *opening(results),
        table(Table("Figures", ("Figure", "Value", "Meaning"), statistics)),
        *map(table, repairs.repair_tables(results)),
        *(f"For {name}: {code(it)}" for name, it in repairs.ignore_lists(results).items()),
        table(tables.conditions(results)),
        table(tables.behaviours(results)),
        (table if results.command == "lint" else folded)(tables.parallel(results)),
        folded(tables.kl_by_kind(results)),
        folded(tables.worst_modules(results, _MODULES), value),
        folded(tables.answers(results, _ANSWERS, _LONGEST_ANSWER), code),
        *provenance(results),
    ]
    return document(blocks)


def opening(results: Results) -> list[str]:
    run = results.run
    against = f" {summary.relation(results)} {code(run.reference.source)}" if run.reference else ""
    blocks = [
        f"## quantcheck: {results.verdict.upper()}",
        f"{code(run.quantized.source)}{against}. {summary.meaning(results)}",
    ]
    gate = gate_parts(run).items()
    blocks.append(" · ".join(f"**{label}:** {code(said)}" for label, said in gate))
    if place := results.first_divergent:
        layer = "" if place.layer is None else f"layer {place.layer}, "
        blocks.append(f"**First divergent:** {layer}{code(place.module)}")
    return [*blocks, _findings(results)]


def provenance(results: Results) -> list[str]:
    command = tables.command(results)
    fence = _fence(command, 3)
    return [
        table(tables.what_was_run(results), value),
        table(tables.not_exercised(results))
        or "### Not exercised\n\nEvery check ran, and the report names no part that was left out.",
        "### To repeat it",
        f"{fence}sh\n{command}\n{fence}" if command else "This report does not hold its command.",
    ]


def document(blocks: list[str]) -> str:
    return "\n\n".join(filter(None, blocks)) + "\n"


def code(text: str) -> str:
    text = printable(text).strip()
    fence, gap = _fence(text, 1), " " if "`" in text else ""
    return f"{fence}{gap}{text}{gap}{fence}" if text else ""


def prose(text: str) -> str:
    """For the middle of a line, where a leading digit can't start a list."""
    words = ["".join(groups) for groups in _WORD.findall(printable(text))]
    runs = itertools.groupby(words, key=lambda word: bool(_PLAIN.fullmatch(word)))
    return " ".join(" ".join(run) if plain else _code_run(" ".join(run)) for plain, run in runs)


def value(text: str) -> str:
    """A name or a setting, which reads better all as code than partly so."""
    return prose(text) if all(map(_PLAIN.fullmatch, text.split())) else code(text)


def table(shown: Table, cell: Callable[[str], str] = prose) -> str:
    return f"### {shown.title}\n\n{_grid(shown, cell)}" if shown.rows else ""


def folded(shown: Table, cell: Callable[[str], str] = prose) -> str:
    if not shown.rows:
        return ""
    body = _grid(shown, cell)
    return f"<details><summary>{shown.title}</summary>\n\n{body}\n\n</details>"


def _findings(results: Results) -> str:
    threads = summary.threads(results)
    lines = []
    for thread in threads[:_MOST_FINDINGS]:
        finding = thread.finding
        place = f" in {code(finding.location.module)}" if finding.location else ""
        lines.append(f"- **{thread.label.upper()}** {code(finding.code)}{place}: {_said(finding)}")
        for symptom in thread.symptoms[:_MOST_SYMPTOMS]:
            lines.append(f"  - It causes {code(symptom.code)}: {_said(symptom)}")
        if more := thread.symptoms[_MOST_SYMPTOMS:]:
            lines.append(f"  - And {counted(len(more), 'more symptom')}.")
        if finding.fix:
            fix = prose(shortened(finding.fix, _LONGEST_MESSAGE))
            lines.append(f"  - **{'Tip' if finding.severity == 'info' else 'Fix'}:** {fix}")
        if finding.repair:
            lines.append(f"  - **Or run:** {code(finding.repair)}")
    if rest := threads[_MOST_FINDINGS:]:
        lines.append(f"- And {counted(len(rest), 'more finding')}, in the JSON and HTML reports.")
    return "### Findings\n\n" + "\n".join(lines) if lines else ""


def _said(finding: Finding) -> str:
    waived = " (Waived.)" if finding.allowed else ""
    return prose(shortened(finding.message, _LONGEST_MESSAGE)) + waived


def _grid(shown: Table, cell: Callable[[str], str]) -> str:
    def line(cells: list[str]) -> str:
        # Parsers disagree on whether a pipe after two backslashes ends the cell.
        safe = (it.replace("\\|", "\\\\x7c").replace("|", "\\|") for it in cells)
        return f"| {' | '.join(safe)} |"

    lines = [line([prose(it) for it in shown.headers]), "|---" * len(shown.headers) + "|"]
    lines += [line([cell(it) for it in row]) for row in shown.rows]
    return "\n".join(lines) + (f"\n\n{prose(shown.note)}" if shown.note else "")


def _code_run(words: str) -> str:
    """The punctuation that follows belongs to the sentence."""
    inner = words.rstrip(".,;") or words
    return code(inner) + words[len(inner) :]


def _fence(text: str, least: int) -> str:
    return "`" * max([least, *(len(run) + 1 for run in re.findall("`+", text))])
