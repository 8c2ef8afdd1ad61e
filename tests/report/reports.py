"""Saved reports of every shape, as JSON data, made from the example that real vLLM wrote."""

import json

from quantcheck import load_report
from zoo.store import ROOT

EXAMPLE = ROOT / "reports/example.json"
VERSION_1 = ROOT / "tests/report-version-1.json"
FIGURES = ("layers", "heatmap", "modules", "kl", "entropy", "peaks")
CONTROLS = "\x1b\x07\x00\x9b\u202e\r"
HOSTILE = (
    "<b>x</b>$a$</script><!--<img src=//host.invalid onerror=alert(1)>\"'&amp; %{x} {{7*7}} "
    "[bold]r[/] ![i](//host.invalid) **m** `c` ``` a|b\\|c @user #1 :smile: www.host.invalid "
    f"\n\n# h\n{CONTROLS}[2J"
)
_VOCABULARY = ("verdict", "severity", "status", "blame")


def example():
    return json.loads(EXAMPLE.read_text())


def opened(data, path):
    path.write_text(json.dumps(data))
    return load_report(path)


def with_extras():
    data = example()
    data["run"] |= {
        "command": ["quantcheck", "compare", "org/model", "my model"],
        "not_exercised": ["vision tower"],
    }
    counts = {
        "reference_begun": 9,
        "reference_sound": 8,
        "quantized_begun": 7,
        "quantized_sound": 2,
    }
    data["behaviours"] = [{"name": "tool calls", **counts}]
    split = {"tensor_parallel_size": 4, "expert_parallel": False, "works": False}
    data["parallel"] = [split | {"reason": "9 heads do not divide by 4"}]
    data["checks"][0] |= {"status": "skipped", "reason": "the ranks disagree"}
    return data


def hostile():
    """Every string that is free text, names included, begins with HOSTILE."""

    def poisoned(value, key=None):
        if isinstance(value, dict):
            is_named = key in ("files", "sublayers")
            return {HOSTILE * is_named + k: poisoned(it, k) for k, it in value.items()}
        if isinstance(value, list):
            return [poisoned(it, key) for it in value]
        if isinstance(value, str) and key not in _VOCABULARY:
            # Figures name a projection by what follows its layer.
            return HOSTILE + value + (HOSTILE[:11] if key == "module" else "")
        return value

    data = with_extras()
    data["tokens"], data["replays"] = data["tokens"][:2], data["replays"][:1]
    return poisoned(data)


def bare(command, verdict, code):
    """As from `lint`, or from a run whose engine crashed: findings, and nothing measured."""
    finding = {"code": code, "severity": "fail", "message": "It can't load.", "fix": "Export it."}
    run = {"quantcheck": "0.1.0", "created": "2026-01-01T00:00:00+00:00", "engine": "vllm"}
    return {
        "format_version": 1,
        "command": command,
        "verdict": verdict,
        "findings": [finding],
        "checks": [{"name": "logits", "status": "skipped", "reason": "nothing ran"}],
        "run": run | {"quantized": {"source": "out/model"}},
    }


def not_finite():
    """NaN from the first layer on."""
    data = example()
    data["logits"] |= dict.fromkeys(("kl_mean", "kl_p99", "kl_max", "perplexity_quantized"))
    data["logits"]["kl_interval"] = [None, None]
    for layer in data["layers"]:
        layer |= {"own_error": None, "drift": None, "absmax": None, "non_finite": 5}
    for module in data["modules"]:
        module |= {"error": None, "gain": None}
    for prompt in data["prompts"]:
        prompt["kl_mean"] = None
    for it in data["tokens"]:
        it["kl"] = it["entropy_quantized"] = [None] * len(it["text"])
        it["choices_quantized"] = [[["!", None]]] * len(it["text"])
    for it in data["replays"]:
        it["own_error"] = it["drift"] = [[None] * len(it["text"])] * len(data["layers"])
    return data


def every_view(report, folder):
    """Text by view. Figures are their JSON."""
    report.save_html(folder / "report.html")
    report.save_markdown(folder / "report.md")
    views = {name: (folder / f"report.{name}").read_text("utf-8") for name in ("html", "md")}
    shown = {"report": report, "token view": report.token_view()}
    shown |= {it: getattr(report, it) for it in ("layers", "modules", "tokens", "generations")}
    if len(report.layers):
        layer = shown["layer"] = report.layer(report.layers.index[-1])
        shown |= {f"layer {it}": getattr(layer, it) for it in ("modules", "tokens", "channels")}
    for name, it in shown.items():
        views |= {f"{name} html": it._repr_html_(), f"{name} text": str(it)}
    return views | {f"{name} figure": report.figure(name).to_json() for name in FIGURES}
