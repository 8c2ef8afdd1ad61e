"""A report's tables, as plain text for the terminal, HTML and Markdown to escape."""

import math
import shlex
from collections.abc import Sequence
from dataclasses import dataclass

from quantcheck._checkpoint.schemes import display_scheme
from quantcheck._report import summary, traffic
from quantcheck._report.gate import gate_flags
from quantcheck._report.text import counted, number, percent, printable, shortened
from quantcheck._schema.report import End, Layer, Model, Module, Results, Slice

MODULE_NOTE = (
    "Error is on fixed inputs, and expected is what the format should cost. Gain is the factor on "
    "the output, and a healthy one is 1."
)
_MAX_PROMPT_KINDS = 40


@dataclass(frozen=True, slots=True)
class Table:
    """A titled table of text. Every renderer leaves out one that has no rows."""

    title: str
    headers: Sequence[str]
    rows: Sequence[Sequence[str]]
    note: str = ""


def command(results: Results) -> str:
    """Return the shell command that repeats the run."""
    return printable(shlex.join(results.run.command))


def what_was_run(results: Results) -> Table:
    run, server = results.run, results.server
    prompts = ", ".join(f"{key.replace('_', ' ')}: {value}" for key, value in run.prompts.items())
    values = {
        "Command": f"quantcheck {run.quantcheck} {results.command}",
        "When": f"{run.created}, in {run.seconds:,.0f} s",
        "Recording" if results.command == "record" else "Quantized": _model(run.quantized),
        "Reference": _model(run.reference) if run.reference else None,
        "Format": summary.format_name(run),
        "Engine": summary.engine_and_version(run),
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
        "Gate": gate_flags(run),
        "Checks that ran": summary.checks_that_ran(results) or "none",
    }
    rows = [(item, str(value)) for item, value in values.items() if value]
    return Table("What was run", ("Item", "Value"), rows)


def not_exercised(results: Results) -> Table:
    """List the parts of the model that no prompt reached, and the checks that did not run."""
    rows = [(part, "not run", "no prompt reaches it") for part in results.run.not_exercised]
    by_outcome: dict[tuple[str, str], list[str]] = {}
    for check in sorted(results.checks, key=lambda check: check.status != "skipped"):
        if check.status != "ran":
            status = check.status.replace("-", " ") + (", waived" if check.allowed else "")
            by_outcome.setdefault((status, check.reason or ""), []).append(check.name)
    rows += [(", ".join(names), status, reason) for (status, reason), names in by_outcome.items()]
    if unreached := sum(len(layer.unreached_experts) for layer in results.layers):
        rows.append((counted(unreached, "expert"), "not reached", "no prompt was routed to them"))
    return Table("Not exercised", ("Part or check", "Status", "Why"), rows)


def file_hashes(results: Results) -> Table:
    models = {"quantized": results.run.quantized, "reference": results.run.reference}
    rows = [
        (side, name, digest)
        for side, model in models.items()
        if model
        for name, digest in model.files.items()
    ]
    return Table("Files", ("Model", "File", "SHA-256"), rows)


def tensor_parallel(results: Results) -> Table:
    """List the tensor-parallel sizes, with those that have the same outcome in one row."""
    by_outcome: dict[tuple[bool, bool, str], list[str]] = {}
    for split in sorted(
        results.parallel, key=lambda split: (not split.works, split.expert_parallel)
    ):
        outcome = (split.expert_parallel, split.works, split.reason or "")
        by_outcome.setdefault(outcome, []).append(str(split.tensor_parallel_size))
    rows = [
        (
            ", ".join(sizes) + (", with expert parallelism" if expert_parallel else ""),
            "yes" if works else "no",
            reason,
        )
        for (expert_parallel, works, reason), sizes in by_outcome.items()
    ]
    headers = ("Ranks", "Can be split", "Why not")
    return Table("Tensor-parallel sizes", headers, rows, "Predicted from the files, and not run.")


def serving_checks(results: Results) -> Table:
    rows = [
        (
            condition.name,
            str(condition.requests),
            _if_measured(condition.kl, ".2g"),
            _if_measured(condition.limit, ".2g"),
        )
        for condition in (results.server.conditions if results.server else ())
    ]
    note = "The server against itself: each request under the condition, and again without it."
    return Table("Serving checks", ("Condition", "Requests", "Typical KL", "Limit"), rows, note)


def traffic_checked(results: Results) -> Table:
    return Table(
        "Context, streaming and soak", ("What", "Result"), [*traffic.lines(results).items()]
    )


def behaviours(results: Results) -> Table:
    """Count each model's well-formed thinking blocks and tool calls."""

    def rate(valid: int | None, begun: int | None) -> str:
        return "not measured" if valid is None or begun is None else f"{valid} of {begun}"

    rows = [
        (
            behaviour.name,
            rate(behaviour.reference_sound, behaviour.reference_begun),
            rate(behaviour.quantized_sound, behaviour.quantized_begun),
        )
        for behaviour in results.behaviours
    ]
    note = "Of the answers that began one or were asked for one, how many were well formed."
    return Table("Thinking and tool calls", ("Structure", "Reference", "Quantized"), rows, note)


def kl_by_kind(results: Results) -> Table:
    kinds = results.logits.by_kind if results.logits else []
    worst_first = sorted(kinds, key=lambda kind: -none_as_inf(kind.kl_mean))
    return _kl_table("KL by kind of prompt", "Kind", worst_first[:_MAX_PROMPT_KINDS])


def kl_by_position(results: Results) -> Table:
    positions = results.logits.by_position if results.logits else []
    return _kl_table("KL by position", "Position", positions)


def worst_modules(results: Results, count: int) -> Table:
    """List the projections with a defect, then those furthest above their expected error."""
    defective = summary.defective_modules(results)
    worst = sorted(
        results.modules, key=lambda module: (module.module not in defective, -error_ratio(module))
    )[:count]
    note = f"{len(worst)} of {len(results.modules):,}. {MODULE_NOTE}"
    return modules("The projections furthest from their expected error", worst, note)


def modules(title: str, projections: list[Module], note: str = "") -> Table:
    rows = [
        (
            projection.module,
            display_scheme(projection.scheme),
            percent(projection.error),
            percent(projection.expected_error),
            number(projection.gain),
        )
        for projection in projections
    ]
    return Table(title, ("Module", "Format", "Error", "Expected", "Gain"), rows, note)


def layers(results: Results) -> Table:
    """List the vision tower, embedding, layers, final norm and lm_head, in forward order."""
    has_errors = summary.has_layer_errors(results)

    def row(name: str, part: Layer | End) -> list[str]:
        peak = "not finite" if part.non_finite else _if_measured(part.absmax, ".3g")
        if not has_errors:
            return [name, peak]
        if isinstance(part, Layer):
            limit = _if_measured(part.own_error_limit)
            errors = [percent(part.own_error), limit, percent(part.drift)]
        else:
            errors = [_if_measured(part.own_error), "", _if_measured(part.drift)]
        return [name, *errors, peak, _if_measured(part.absmax_reference, ".3g")]

    rows = [row(part.module, part) for part in (*results.tower, *results.ends[:1])]
    rows += [row(str(layer.layer), layer) for layer in results.layers]
    rows += [row(part.module, part) for part in results.ends[1:]]
    if has_errors:
        headers = ["Layer", "Own error", "Limit", "Drift", "Peak", "Reference's peak"]
    else:
        headers = ["Layer", "Peak"]
    return Table("Every layer", headers, rows)


def answers(results: Results, count: int, length: int) -> Table:
    """List the `count` most notable answers, with each text truncated to `length` characters."""
    generations = summary.notable_answers(results)[:count]
    has_reference = any(generation.reference for generation in generations)
    rows = []
    for generation in generations:
        texts = [summary.prompt_text(results, generation.prompt)]
        if has_reference:
            texts.append(generation.reference.text if generation.reference else "")
        texts.append(generation.quantized.text)
        symptoms = ", ".join(generation.quantized.symptoms)
        rows.append([*(shortened(text, length) for text in texts), symptoms])
    headers = ["Prompt", *(["Reference"] if has_reference else []), "Quantized", "Symptoms"]
    note = f"{len(generations)} of {len(results.generations):,}, those with symptoms first."
    return Table("Answers", headers, rows, note)


def none_as_inf(value: float | None) -> float:
    """Return a sort key by which a value that is not finite is the worst."""
    return math.inf if value is None else value


def error_ratio(module: Module) -> float:
    """Return a projection's error as a multiple of what its format should cost."""
    return none_as_inf(module.error) / (module.expected_error or 1e-9)


def _kl_table(title: str, header: str, slices: list[Slice]) -> Table:
    rows = [
        (part.name, f"{part.tokens:,}", number(part.kl_mean), _if_measured(part.kl_rtn, ".3g"))
        for part in slices
    ]
    return Table(title, (header, "Tokens", "Mean KL", "RTN's"), rows)


def _if_measured(value: float | None, spec: str = "%") -> str:
    """Format a value for which None means that it was not measured."""
    if value is None:
        return "n/a"
    return percent(value) if spec == "%" else number(value, spec)


def _model(model: Model) -> str:
    source = model.source + (f"@{model.revision}" if model.revision else "")
    facts = [model.implementation, model.dtype, shlex.join(model.flags), model.engine, model.device]
    if model.streamed:
        facts.append("offloaded to disk")
    return ", ".join(filter(None, (source, *facts)))
