"""Markdown for a pull request.

A backslash does not stop a site from making a link, a mention or an emoji of some text, and a code
span does. So every word that is not plain prose goes in one.
"""

import itertools
import re
from collections.abc import Callable

from quantcheck._report import headline, repairs, sign_off, summary, tables
from quantcheck._report.gate import gate_parts
from quantcheck._report.tables import Table
from quantcheck._report.text import counted, printable, shortened
from quantcheck._schema.report import Finding, Results

_PLAIN_WORD = re.compile(
    r"""[("']*([-+]?\d[\d.,]*(e[-+]\d+|%)?|[^\W_]+([-'/][^\W_]+)*|[→…])[)"',.;:?!]*"""
)
# Our own messages mark some phrases as code already.
_WORD = re.compile(r"`([^`]+)`([.,;]?)(?!\S)|(\S+)")
# With these limits, a report fits the 65,536 characters that GitHub allows a comment.
_MAX_FINDINGS, _MAX_SYMPTOMS, _MAX_MESSAGE_LENGTH = 12, 4, 700
_MAX_MODULES, _MAX_ANSWERS, _MAX_ANSWER_LENGTH = 5, 3, 200


def code(text: str) -> str:
    """Put text in a code span that no backtick in it can end."""
    text = printable(text).strip()
    fence, gap = _fence(text, 1), " " if "`" in text else ""
    return f"{fence}{gap}{text}{gap}{fence}" if text else ""


def prose(text: str) -> str:
    """Escape a sentence, by putting each run of words that are not plain in a code span.

    Use it only in the middle of a line, where a leading digit can't start a list.
    """
    words = ["".join(groups) for groups in _WORD.findall(printable(text))]
    runs = itertools.groupby(words, key=lambda word: bool(_PLAIN_WORD.fullmatch(word)))
    return " ".join(" ".join(run) if plain else _code_run(" ".join(run)) for plain, run in runs)


def value(text: str) -> str:
    """Escape a name or a setting, which reads better all as code than partly so."""
    return prose(text) if all(map(_PLAIN_WORD.fullmatch, text.split())) else code(text)


def table(content: Table, escape: Callable[[str], str] = prose) -> str:
    return f"### {content.title}\n\n{_grid(content, escape)}" if content.rows else ""


def collapsed_table(content: Table, escape: Callable[[str], str] = prose) -> str:
    if not content.rows:
        return ""
    return f"<details><summary>{content.title}</summary>\n\n{_grid(content, escape)}\n\n</details>"


def document(blocks: list[str]) -> str:
    """Join the blocks that are not empty."""
    return "\n\n".join(filter(None, blocks)) + "\n"


def report_markdown(results: Results) -> str:
    metrics = [(metric.name, metric.value, metric.meaning) for metric in headline.metrics(results)]
    ignore_lists = repairs.ignore_lists(results)
    blocks = [
        *verdict_and_findings(results),
        table(Table("Metrics", ("Metric", "Value", "Meaning"), metrics)),
        table(sign_off.tasks_table(results), value),
        *map(table, repairs.repair_tables(results)),
        *(f"For {quantizer}: {code(argument)}" for quantizer, argument in ignore_lists.items()),
        table(tables.serving_checks(results)),
        table(tables.traffic_checked(results)),
        table(tables.behaviours(results)),
        (table if results.command == "lint" else collapsed_table)(tables.tensor_parallel(results)),
        collapsed_table(tables.kl_by_kind(results)),
        collapsed_table(tables.worst_modules(results, _MAX_MODULES), value),
        collapsed_table(tables.answers(results, _MAX_ANSWERS, _MAX_ANSWER_LENGTH), code),
        *provenance(results),
    ]
    return document(blocks)


def verdict_and_findings(results: Results) -> list[str]:
    """Return the blocks that a report opens with."""
    run = results.run
    against = f" {summary.relation(results)} {code(run.reference.source)}" if run.reference else ""
    standing = f" It is {prose(words)}." if (words := sign_off.against_rtn(results)) else ""
    blocks = [
        f"## quantcheck: {results.verdict.upper()}",
        f"{code(run.quantized.source)}{against}.{standing} {summary.verdict_meaning(results)}",
        " · ".join(f"**{label}:** {code(text)}" for label, text in gate_parts(run).items()),
    ]
    if location := results.first_divergent:
        layer = "" if location.layer is None else f"layer {location.layer}, "
        blocks.append(f"**First divergent:** {layer}{code(location.module)}")
    return [*blocks, _findings(results)]


def provenance(results: Results) -> list[str]:
    """Return the blocks that say what was run, what was not, and how to repeat it."""
    command = tables.command(results)
    fence = _fence(command, 3)
    return [
        table(tables.what_was_run(results), value),
        table(tables.not_exercised(results))
        or "### Not exercised\n\nEvery check ran, and the report names no part that was left out.",
        "### To repeat it",
        f"{fence}sh\n{command}\n{fence}" if command else "This report does not hold its command.",
    ]


def _findings(results: Results) -> str:
    groups = summary.finding_groups(results)
    lines = []
    for group in groups[:_MAX_FINDINGS]:
        finding = group.finding
        where = f" in {code(finding.location.module)}" if finding.location else ""
        lines.append(
            f"- **{group.label.upper()}** {code(finding.code)}{where}: {_message(finding)}"
        )
        for symptom in group.symptoms[:_MAX_SYMPTOMS]:
            lines.append(f"  - It causes {code(symptom.code)}: {_message(symptom)}")
        if more := group.symptoms[_MAX_SYMPTOMS:]:
            lines.append(f"  - And {counted(len(more), 'more symptom')}.")
        if finding.fix:
            fix = prose(shortened(finding.fix, _MAX_MESSAGE_LENGTH))
            lines.append(f"  - **{'Tip' if finding.severity == 'info' else 'Fix'}:** {fix}")
        if finding.repair:
            lines.append(f"  - **Or run:** {code(finding.repair)}")
    if rest := groups[_MAX_FINDINGS:]:
        lines.append(f"- And {counted(len(rest), 'more finding')}, in the JSON and HTML reports.")
    return "### Findings\n\n" + "\n".join(lines) if lines else ""


def _message(finding: Finding) -> str:
    waived = " (Waived.)" if finding.allowed else ""
    return prose(shortened(finding.message, _MAX_MESSAGE_LENGTH)) + waived


def _grid(content: Table, escape: Callable[[str], str]) -> str:
    def line(cells: list[str]) -> str:
        # Parsers disagree on whether a pipe after two backslashes ends the cell.
        safe = (cell.replace("\\|", "\\\\x7c").replace("|", "\\|") for cell in cells)
        return f"| {' | '.join(safe)} |"

    lines = [line(list(map(prose, content.headers))), "|---" * len(content.headers) + "|"]
    lines += [line(list(map(escape, row))) for row in content.rows]
    return "\n".join(lines) + (f"\n\n{prose(content.note)}" if content.note else "")


def _code_run(words: str) -> str:
    """Put words in a code span, less their last punctuation, which belongs to the sentence."""
    inner = words.rstrip(".,;") or words
    return code(inner) + words[len(inner) :]


def _fence(text: str, min_length: int) -> str:
    """Return a run of backticks that is longer than any in the text."""
    return "`" * max([min_length, *(len(run) + 1 for run in re.findall("`+", text))])
