"""A short section for a model card. It has no local path, no prompt and no advice."""

import hashlib
import itertools
import os
import re
import shlex

from quantcheck._report import sign_off, summary
from quantcheck._report.gate import gate_parts
from quantcheck._report.markdown import code, prose, value
from quantcheck._report.text import counted, number, percent, shortened
from quantcheck._schema.report import Logits, Model, Results

_PATH = re.compile(r"""(?:[A-Za-z]:\\|~|[^\s=:,"'{\[]*[/\\])[^\s,"'}\]]*""")


def model_card(results: Results) -> str:
    run, logits, reference = results.run, results.logits, results.run.reference
    against = f" against {_reference_name(reference)}" if reference else ""
    rows = {
        "Format": value(summary.format_name(run)),
        "Parameters": prose(sign_off.what_was_quantized(results)) if results.quantization else "",
        "Weights": sign_off.weights_size(results),
        **(_metrics(logits) if logits else {}),
        **{
            f"Recovery on {code(task.name)}, {code(task.metric)}": prose(sign_off.task_line(task))
            for task in sign_off.worst_tasks(results)
        },
        **_weights_hash(run.quantized),
        "Prompts": _prompts(results),
        "Engine": code(sign_off.engine_and_hardware(results)),
        "Checks that ran": prose(summary.checks_that_ran(results)),
        "Tensors": prose(summary.coverage(results)),
        "Not tested": prose(", ".join(sign_off.not_checked(results))),
        "Findings": ", ".join(_findings(results)),
        "Gate": "" if gate_parts(run) else "the default",
        **{label: code(text) for label, text in gate_parts(run, os.path.basename).items()},
    }
    cells = [[cell.replace("|", "\\|") for cell in row] for row in rows.items() if row[1]]
    standing = f", {prose(words)}" if (words := sign_off.against_rtn(results)) else ""
    lines = [
        "## Quantization check",
        "",
        f"quantcheck {value(run.quantcheck)} on {value(run.created[:10])}{against}: "
        f"**{results.verdict}**{standing}.",
        "",
        "| | |",
        "|---|---|",
        *(f"| {name} | {cell} |" for name, cell in cells),
    ]
    if not run.is_of_server and results.command != "record":
        lines += ["", f"Serve it with {code(_serve_command(run.quantized))}."]
    return "\n".join(lines) + "\n"


def _serve_command(model: Model) -> str:
    """Return `vllm serve` with the variables and flags that were checked, and no local path."""
    argv = [_PATH.sub(lambda path: os.path.basename(path[0]) or "PATH", arg) for arg in model.flags]
    variables = list(itertools.takewhile(lambda arg: not arg.startswith("-"), argv))
    flags = argv[len(variables) :]
    repo, _, revision = model.source.partition("@") if model.revision else ("MODEL", "", "")
    if revision and not any(flag.partition("=")[0] == "--revision" for flag in flags):
        flags = ["--revision", revision, *flags]
    # A shell takes an assignment that is quoted whole for the command.
    pairs = (variable.partition("=") for variable in variables)
    assignments = (f"{shlex.quote(name)}={shlex.quote(value)}" for name, _, value in pairs)
    return " ".join([*assignments, shlex.join(["vllm", "serve", repo, *flags])])


def _reference_name(reference: Model) -> str:
    """Name the reference only if it is on the Hub, which its having a revision shows."""
    if not reference.revision:
        return "the unquantized model"
    return code(f"{reference.source.partition('@')[0]}@{reference.revision[:12]}")


def _metrics(logits: Logits) -> dict[str, str]:
    kl, top1 = number(logits.kl_mean), percent(logits.top1_agreement)
    low, high = logits.kl_interval
    if low is not None:
        kl += f" (95% interval {number(low)} to {number(high)})"
    low, high = logits.top1_interval
    if low is not None:
        top1 += f" (95% interval {percent(low)} to {percent(high)})"
    return {
        "Mean KL" if logits.is_exact else "Mean KL, estimated": kl,
        "KL to compare with": prose(sign_off.baselines(logits)),
        "Top-1 agreement": top1,
        "Perplexity": (
            f"{number(logits.perplexity_quantized)}, against the reference's "
            f"{number(logits.perplexity_reference)}"
        ),
    }


def _weights_hash(model: Model) -> dict[str, str]:
    """Return one row with a hash of the weights, which a reader can check with `sha256sum`."""
    shards = [entry for entry in sorted(model.files.items()) if entry[0].endswith(".safetensors")]
    if len(shards) < 2:
        return {f"SHA-256 of {value(shortened(name, 60))}": code(digest) for name, digest in shards}
    printed = "".join(f"{digest}  {name}\n" for name, digest in shards).encode(errors="replace")
    combined = hashlib.sha256(printed).hexdigest()
    return {"SHA-256 of what `sha256sum *.safetensors` prints": code(combined)}


def _prompts(results: Results) -> str:
    if not results.prompts:
        return ""
    settings = results.run.prompts
    origin = "built-in" if settings.get("source") == "built-in" else "custom"
    tokens = f", {counted(results.logits.tokens, 'scored token')}" if results.logits else ""
    return prose(f"{len(results.prompts)} {origin} ({settings.get('preset')} preset){tokens}")


def _findings(results: Results) -> list[str]:
    labelled = (
        f"{code(finding.code)} ({'waived' if finding.allowed else finding.severity})"
        for finding in results.findings
        if finding.severity != "info"
    )
    return list(dict.fromkeys(labelled))
