"""A report's tables, as plain text for the HTML and the Markdown to escape."""

import math
import shlex
from collections.abc import Sequence
from dataclasses import dataclass

from quantcheck._report import summary
from quantcheck._report.text import counted, number, percent, printable, shortened
from quantcheck._schema.report import End, Layer, Model, Module, Results, Slice

MODULE_NOTE = (
    "Error is on fixed inputs, and expected is what the format should cost. Gain is the factor on "
    "the output, and a healthy one is 1."
)
_MOST_KINDS = 40


@dataclass(frozen=True, slots=True)
class Table:
    """Renderers leave out a table that has no rows."""

    title: str
    headers: Sequence[str]
    rows: Sequence[Sequence[str]]
    note: str = ""


def command(results: Results) -> str:
    return printable(shlex.join(results.run.command))


def what_was_run(results: Results) -> Table:
    run, server = results.run, results.server
    prompts = ", ".join(f"{key.replace('_', ' ')}: {value}" for key, value in run.prompts.items())
    rows = {
        "Command": f"quantcheck {run.quantcheck} {results.command}",
        "When": f"{run.created}, in {run.seconds:,.0f} s",
        "Recording" if results.command == "record" else "Quantized": _model(run.quantized),
        "Reference": _model(run.reference) if run.reference else None,
        "Format": run.format,
        "Engine": " ".join(filter(None, (run.engine, run.version))),
        "Model root": server and server.root,
        "Requests": server and f"{server.requests:,}",
        "Scored by": server and server.scoring and f"{server.scoring}, top {server.top_tokens}",
        "Rules for vLLM": run.vllm_version,
        "Device": run.device,
        "KV cache": run.kv_cache_dtype,
        "Kernels": ", ".join(run.kernels),
        "Emulated": ", ".join(run.emulated),
        "Basis": run.basis if run.basis != "same" else None,
        "Prompts": prompts,
        "Gate": summary.gate(results),
        "Checks that ran": ", ".join(it.name for it in results.checks if it.status == "ran")
        or "none",
    }
    return Table("What was run", ("Item", "Value"), [(k, str(v)) for k, v in rows.items() if v])


def not_exercised(results: Results) -> Table:
    rows = [(part, "not run", "no prompt reaches it") for part in results.run.not_exercised]
    names: dict[tuple[str, str], list[str]] = {}
    for check in sorted(results.checks, key=lambda it: it.status != "skipped"):
        if check.status != "ran":
            status = check.status.replace("-", " ") + (", waived" if check.allowed else "")
            names.setdefault((status, check.reason or ""), []).append(check.name)
    rows += [(", ".join(them), status, reason) for (status, reason), them in names.items()]
    if unreached := sum(len(layer.unreached_experts) for layer in results.layers):
        rows.append((counted(unreached, "expert"), "not reached", "no prompt was routed to them"))
    return Table("Not exercised", ("Part or check", "Status", "Why"), rows)


def file_hashes(results: Results) -> Table:
    models = {"quantized": results.run.quantized, "reference": results.run.reference}
    rows = [(side, *it) for side, model in models.items() if model for it in model.files.items()]
    return Table("Files", ("Model", "File", "SHA-256"), rows)


def parallel(results: Results) -> Table:
    sizes: dict[tuple[bool, bool, str], list[str]] = {}
    for it in sorted(results.parallel, key=lambda it: (not it.works, it.expert_parallel)):
        outcome = (it.expert_parallel, it.works, it.reason or "")
        sizes.setdefault(outcome, []).append(str(it.tensor_parallel_size))
    rows = [
        (
            ", ".join(them) + (", with expert parallelism" if by_expert else ""),
            "yes" if works else "no",
            reason,
        )
        for (by_expert, works, reason), them in sizes.items()
    ]
    headers = ("Ranks", "Can be split", "Why not")
    return Table("Tensor-parallel sizes", headers, rows, "Predicted from the files, and not run.")


def conditions(results: Results) -> Table:
    rows = [
        (it.name, str(it.requests), _measured(it.kl, ".2g"), _measured(it.limit, ".2g"))
        for it in (results.server.conditions if results.server else ())
    ]
    note = "The server against itself: each request under the condition, and its like without."
    return Table("Serving checks", ("Condition", "Requests", "Typical KL", "Limit"), rows, note)


def behaviours(results: Results) -> Table:
    def rate(sound: int | None, begun: int | None) -> str:
        return "not measured" if sound is None or begun is None else f"{sound} of {begun}"

    rows = [
        (
            it.name,
            rate(it.reference_sound, it.reference_begun),
            rate(it.quantized_sound, it.quantized_begun),
        )
        for it in results.behaviours
    ]
    note = "Of the answers in which a model began one, how many were well formed."
    return Table("Thinking and tool calls", ("Structure", "Reference", "Quantized"), rows, note)


def kl_by_kind(results: Results) -> Table:
    parts = results.logits.by_kind if results.logits else []
    worst_first = sorted(parts, key=lambda it: -badness(it.kl_mean))[:_MOST_KINDS]
    return _slices("KL by kind of prompt", "Kind", worst_first)


def kl_by_position(results: Results) -> Table:
    return _slices(
        "KL by position", "Position", results.logits.by_position if results.logits else []
    )


def worst_modules(results: Results, count: int) -> Table:

    named = summary.defective_modules(results)
    worst = sorted(results.modules, key=lambda it: (it.module not in named, -excess(it)))[:count]
    note = f"{len(worst)} of {len(results.modules):,}. {MODULE_NOTE}"
    return modules("The projections furthest from their expected error", worst, note)


def modules(title: str, shown: list[Module], note: str = "") -> Table:
    rows = [
        (it.module, it.scheme, percent(it.error), percent(it.expected_error), number(it.gain))
        for it in shown
    ]
    return Table(title, ("Module", "Format", "Error", "Expected", "Gain"), rows, note)


def layers(results: Results) -> Table:
    compared = summary.has_layer_errors(results)

    def row(name: str, it: Layer | End) -> list[str]:
        peak = "not finite" if it.non_finite else _measured(it.absmax, ".3g")
        if not compared:
            return [name, peak]
        if isinstance(it, Layer):
            errors = [percent(it.own_error), _measured(it.own_error_limit), percent(it.drift)]
        else:
            errors = [_measured(it.own_error), "", _measured(it.drift)]
        return [name, *errors, peak, _measured(it.absmax_reference, ".3g")]

    rows = [row(it.module, it) for it in (*results.tower, *results.ends[:1])]
    rows += [row(str(it.layer), it) for it in results.layers]
    rows += [row(it.module, it) for it in results.ends[1:]]
    errors = ["Own error", "Limit", "Drift", "Peak", "Reference's peak"]
    return Table("Every layer", ["Layer", *(errors if compared else ["Peak"])], rows)


def answers(results: Results, count: int, length: int) -> Table:
    shown = summary.notable_answers(results)[:count]
    compared = any(it.reference for it in shown)
    rows = [
        [
            shortened(summary.prompt_text(results, it.prompt), length),
            *([shortened(it.reference.text if it.reference else "", length)] if compared else []),
            shortened(it.quantized.text, length),
            ", ".join(it.quantized.symptoms),
        ]
        for it in shown
    ]
    headers = ["Prompt", *(["Reference"] if compared else []), "Quantized", "Symptoms"]
    note = f"{len(shown)} of {len(results.generations):,}, those with symptoms first."
    return Table("Answers", headers, rows, note)


def badness(value: float | None) -> float:
    """For sorting: a figure that is not finite is the worst."""
    return math.inf if value is None else value


def excess(module: Module) -> float:
    return badness(module.error) / (module.expected_error or 1e-9)


def _slices(title: str, header: str, parts: list[Slice]) -> Table:
    rows = [(it.name, f"{it.tokens:,}", number(it.kl_mean)) for it in parts]
    return Table(title, (header, "Tokens", "Mean KL"), rows)


def _measured(value: float | None, spec: str = "%") -> str:
    if value is None:
        return "n/a"
    return percent(value) if spec == "%" else number(value, spec)


def _model(model: Model) -> str:
    source = model.source + (f"@{model.revision}" if model.revision else "")
    facts = (model.implementation, model.dtype, shlex.join(model.flags), model.engine, model.device)
    return ", ".join(filter(None, (source, *facts, "streamed from disk" * model.streamed)))
