"""A short section for a model card. It has no local path, no prompt and no advice."""

import hashlib
import itertools
import os
import re
import shlex

from quantcheck._report import summary
from quantcheck._report.gate import gate_parts
from quantcheck._report.markdown import code, prose, value
from quantcheck._report.text import counted, number, percent, shortened, size
from quantcheck._schema.report import Logits, Model, Results

_PATH = re.compile(r"""(?:[A-Za-z]:\\|~|[^\s=:,"'{\[]*[/\\])[^\s,"'}\]]*""")


def model_card(results: Results) -> str:
    run, logits, theirs = results.run, results.logits, results.run.reference
    against = f" against {_name(theirs, 'the unquantized model')}" if theirs else ""
    rows = {
        "Format": run.format and value(run.format),
        "Weights": _size(run.quantized, theirs),
        **(_figures(logits) if logits else {}),
        **_digest(run.quantized),
        "Prompts": _prompts(results),
        "Engine": code(", ".join(filter(None, (f"{run.engine} {run.version or ''}", run.device)))),
        "Checks that ran": prose(", ".join(it.name for it in results.checks if it.status == "ran")),
        "Tensors": prose(summary.coverage(results)),
        "Not tested": prose(", ".join(_untested(results))),
        "Findings": ", ".join(_findings(results)),
        **{label: code(said) for label, said in gate_parts(run, os.path.basename).items()},
    }
    lines = [
        "## Quantization check",
        "",
        f"quantcheck {value(run.quantcheck)} on {value(run.created[:10])}{against}: "
        f"**{results.verdict}**.",
        "",
        "| | |",
        "|---|---|",
        *(
            f"| {name} | {said.replace('|', chr(92) + '|')} |"
            for name, said in rows.items()
            if said
        ),
    ]
    if run.engine != "server" and results.command != "record":
        lines += ["", f"Serve it with {code(_serve_command(run.quantized))}."]
    return "\n".join(lines) + "\n"


def _serve_command(model: Model) -> str:
    """The variables and flags that were checked, with no local path."""
    words = [
        _PATH.sub(lambda path: os.path.basename(path[0]) or "PATH", word) for word in model.flags
    ]
    variables = list(itertools.takewhile(lambda word: not word.startswith("-"), words))
    flags = words[len(variables) :]
    repo, _, revision = model.source.partition("@") if model.revision else ("MODEL", "", "")
    if revision and not any(flag.partition("=")[0] == "--revision" for flag in flags):
        flags = ["--revision", revision, *flags]
    # A shell takes a word that is quoted whole for the command.
    pairs = (variable.partition("=") for variable in variables)
    assignments = (f"{shlex.quote(name)}={shlex.quote(value)}" for name, _, value in pairs)
    return " ".join([*assignments, shlex.join(["vllm", "serve", repo, *flags])])


def _name(model: Model, otherwise: str) -> str:
    """Only a model from the Hub has a revision."""
    return (
        code(f"{model.source.partition('@')[0]}@{model.revision[:12]}")
        if model.revision
        else otherwise
    )


def _size(ours: Model, theirs: Model | None) -> str:
    if not (ours.weight_bytes and theirs and theirs.weight_bytes):
        return size(ours.weight_bytes) if ours.weight_bytes else ""
    share = ours.weight_bytes / theirs.weight_bytes
    return f"{size(ours.weight_bytes)}, {share:.0%} of the reference's"


def _figures(logits: Logits) -> dict[str, str]:
    low, high = logits.kl_interval
    interval = "" if low is None else f" (95% interval {number(low)} to {number(high)})"
    least, most = logits.top1_interval
    spread = "" if least is None else f" (95% interval {percent(least)} to {percent(most)})"
    perplexities = number(logits.perplexity_quantized), number(logits.perplexity_reference)
    return {
        "Mean KL" + ", estimated" * (not logits.is_exact): number(logits.kl_mean) + interval,
        "Same top token": percent(logits.top1_agreement) + spread,
        "Perplexity": "{}, against the reference's {}".format(*perplexities),
    }


def _digest(model: Model) -> dict[str, str]:
    shards = {name: it for name, it in sorted(model.files.items()) if name.endswith(".safetensors")}
    if len(shards) < 2:
        return {f"SHA-256 of {value(shortened(name, 60))}": code(it) for name, it in shards.items()}
    listing = "".join(f"{it}  {name}\n" for name, it in shards.items()).encode(errors="replace")
    return {
        "SHA-256 of what `sha256sum *.safetensors` prints": code(
            hashlib.sha256(listing).hexdigest()
        )
    }


def _prompts(results: Results) -> str:
    asked = results.run.prompts
    if not results.prompts:
        return ""
    whose = "built-in" if asked.get("source") == "built-in" else "custom"
    tokens = f", {counted(results.logits.tokens, 'scored token')}" if results.logits else ""
    return prose(f"{len(results.prompts)} {whose} ({asked.get('preset')} preset){tokens}")


def _untested(results: Results) -> list[str]:
    skipped = [it.name for it in results.checks if it.status == "skipped"]
    kernels = ["a GPU's kernels"] * (results.run.device or "").startswith("CPU")
    return list(
        filter(None, [summary.unseen(results), *results.run.not_exercised, *skipped, *kernels])
    )


def _findings(results: Results) -> list[str]:
    serious = (it for it in results.findings if it.severity != "info")
    named = (f"{code(it.code)} ({'waived' if it.allowed else it.severity})" for it in serious)
    return list(dict.fromkeys(named))
