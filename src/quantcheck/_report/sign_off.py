"""What a release is signed on, as plain text that the terminal, the HTML and the card share."""

from quantcheck._checkpoint.schemes import display_scheme
from quantcheck._judge.rtn import standing
from quantcheck._report import summary
from quantcheck._report.gate import gate_flags
from quantcheck._report.tables import Table
from quantcheck._report.text import number, percent, size
from quantcheck._schema.report import Logits, Results, Task

_MOST_SCHEMES, _MOST_TASKS = 3, 40


def what_was_quantized(results: Results) -> str:
    """Give each scheme's share of the parameters, and the KV cache's dtype if it is quantized."""
    run, total = results.run, sum(part.parameters for part in results.quantization)
    parts = [
        f"{_share(part.parameters / total)} {display_scheme(part.scheme)}"
        for part in results.quantization[:_MOST_SCHEMES]
        if total
    ]
    # Online quantization leaves the files as they were.
    if run.format not in [part.scheme for part in results.quantization]:
        parts = [summary.format_name(run)]
    text = ", ".join(parts)
    if run.kv_cache_dtype not in (None, "auto", "bfloat16", "float16"):
        text += f"; {run.kv_cache_dtype} KV cache"
    return text


def weights_size(results: Results) -> str:
    quantized, reference = results.run.quantized, results.run.reference
    if not quantized.weight_bytes:
        return ""
    if not (reference and reference.weight_bytes):
        return size(quantized.weight_bytes)
    share = quantized.weight_bytes / reference.weight_bytes
    return f"{size(quantized.weight_bytes)}, {share:.0%} of the reference's"


def against_rtn(results: Results) -> str:
    """Say how QUANT stands against RTN, as a phrase for the verdict's line."""
    return standing(results.logits) if results.logits else ""


def baselines(logits: Logits) -> str:
    """Give what mean KL is to be read against: RTN's, or why there is none, and the noise floor."""
    floor = "" if logits.kl_floor is None else f"the noise floor is {logits.kl_floor:.2g}"
    if logits.kl_rtn is None:
        reason = logits.rtn and logits.rtn.reason
        rtn = f"no RTN baseline, as {reason}" if reason else ""
    elif logits.rtn and logits.rtn.scheme:
        rtn = f"RTN gives {logits.kl_rtn:.3g} in {display_scheme(logits.rtn.scheme)}"
    else:
        rtn = f"RTN in this scheme gives {logits.kl_rtn:.3g}"
    return "; ".join(filter(None, (rtn, floor)))


def recovery(task: Task) -> str:
    """Give one task's recovery with its interval, or say that it can't be judged."""
    if task.at_chance:
        return "not judged: the reference is at chance"
    low, high = task.recovery_interval
    interval = "" if low is None or high is None else f" (95%: {low:.1%} to {high:.1%})"
    return number(task.recovery, ".1%") + interval


def task_line(task: Task) -> str:
    changes = "" if task.lost is None else f", {task.lost:,} lost, {task.gained:,} gained"
    scores = f"{number(task.reference)} → {number(task.quantized)}"
    return f"{recovery(task)}; {scores} on {task.items:,} items{changes}"


def worst_tasks(results: Results, count: int = _MOST_TASKS) -> list[Task]:
    return sorted(results.tasks, key=lambda task: (task.at_chance, task.recovery or 0.0))[:count]


def tasks_table(results: Results) -> Table:
    rows = [
        (
            task.name,
            task.metric,
            recovery(task),
            number(task.reference),
            number(task.quantized),
            f"{task.items:,}",
            *("n/a" if count is None else f"{count:,}" for count in (task.lost, task.gained)),
        )
        for task in worst_tasks(results)
    ]
    headers = ("Task", "Metric", "Recovery", "Reference", "Quantized", "Items", "Lost", "Gained")
    note = f"The worst {len(rows)} of {len(results.tasks):,}." if results.tasks[len(rows) :] else ""
    return Table("Task recovery", headers, rows, note)


def not_checked(results: Results) -> list[str]:
    """List what the verdict says nothing about."""
    run = results.run
    found = [summary.short_caveat(results), *run.not_exercised]
    found += [check.name for check in results.checks if check.status == "skipped"]
    if results.command == "compare" and not (run.tasks or results.tasks):
        found.append("task accuracy")
    if results.logits and (ends := [row.first_position + len(row.text) for row in results.tokens]):
        found.append(f"KL past {max(ends):,} tokens")
    if (run.device or "").startswith("CPU"):
        found.append("a GPU's kernels")
    return list(filter(None, found))


def engine_and_hardware(results: Results) -> str:
    run = results.run
    return ", ".join(filter(None, (summary.engine_and_version(run), run.device)))


def facts(results: Results) -> dict[str, str]:
    """Return the page's first table, by label."""
    rows = {
        "Quantized": what_was_quantized(results),
        "Checked": summary.checks_that_ran(results),
        "Not checked": ", ".join(not_checked(results)),
        "Ran on": engine_and_hardware(results) if results.command != "lint" else "",
        "Gate": gate_flags(results.run) or "the default",
    }
    return {label: text for label, text in rows.items() if text}


def _share(share: float) -> str:
    return f"{share:.0%}" if 0.01 <= share <= 0.99 or share == 1 else percent(share)
