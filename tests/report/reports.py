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
_ENUM_KEYS = ("verdict", "severity", "status", "blame")


def example():
    return json.loads(EXAMPLE.read_text())


def opened(data, path):
    """Write JSON data to `path`, and load it as a Report."""
    path.write_text(json.dumps(data))
    return load_report(path)


def with_extras():
    """The example, with a command, a skipped check and the other parts that it lacks."""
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
    """A report in which every string that is free text, names included, begins with HOSTILE."""

    def poisoned(value, key=None):
        if isinstance(value, dict):
            prefix = HOSTILE if key in ("files", "sublayers") else ""
            return {prefix + name: poisoned(item, name) for name, item in value.items()}
        if isinstance(value, list):
            return [poisoned(item, key) for item in value]
        if isinstance(value, str) and key not in _ENUM_KEYS:
            # Figures name a projection by what follows its layer.
            return HOSTILE + value + (HOSTILE[:11] if key == "module" else "")
        return value

    data = with_extras()
    data["tokens"], data["replays"] = data["tokens"][:2], data["replays"][:1]
    return poisoned(data)


def bare(command, verdict, code):
    """A report with a finding and no measurement, as from `lint` or an engine that crashed."""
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
    """The example, with NaN from the first layer on."""
    data = example()
    data["logits"] |= dict.fromkeys(("kl_mean", "kl_p99", "kl_max", "perplexity_quantized"))
    data["logits"]["kl_interval"] = [None, None]
    for layer in data["layers"]:
        layer |= {"own_error": None, "drift": None, "absmax": None, "non_finite": 5}
    for module in data["modules"]:
        module |= {"error": None, "gain": None}
    for prompt in data["prompts"]:
        prompt["kl_mean"] = None
    for tokens in data["tokens"]:
        tokens["kl"] = tokens["entropy_quantized"] = [None] * len(tokens["text"])
        tokens["choices_quantized"] = [[["!", None]]] * len(tokens["text"])
    for replay in data["replays"]:
        replay["own_error"] = replay["drift"] = [[None] * len(replay["text"])] * len(data["layers"])
    return data


def every_view(report, folder):
    """Render a report in every view, and return the text by view. A figure's text is its JSON."""
    report.save_html(folder / "report.html")
    report.save_markdown(folder / "report.md")
    views = {name: (folder / f"report.{name}").read_text("utf-8") for name in ("html", "md")}
    shown = {"report": report, "token view": report.token_view()}
    shown |= {
        name: getattr(report, name) for name in ("layers", "modules", "tokens", "generations")
    }
    if len(report.layers):
        layer = shown["layer"] = report.layer(report.layers.index[-1])
        shown |= {
            f"layer {name}": getattr(layer, name) for name in ("modules", "tokens", "channels")
        }
    for name, view in shown.items():
        views |= {f"{name} html": view._repr_html_(), f"{name} text": str(view)}
    return views | {f"{name} figure": report.figure(name).to_json() for name in FIGURES}
