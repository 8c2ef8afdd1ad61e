"""`quantcheck compare REF URL` on real servers. It writes reports/servers.md.

Results are kept in .cache/servers, so a run that is stopped goes on where it was. Sections
that are not asked for stay in the report as they are.
"""

import argparse
import json
import shutil
import subprocess
from pathlib import Path

import numpy as np

from benchmark.sections import write_section
from benchmark.timing import table
from zoo import agent_serving, faults, servers, serving_faults, store
from zoo.command import quantcheck
from zoo.editing import Copy
from zoo.gguf_file import write_gguf
from zoo.run import RUNNER
from zoo.server_runs import REPEATS, RESULTS, cached, compare, outcome

REPORT = store.ROOT / "reports/servers.md"
_OPENING = (
    "# Servers\n\nWritten by `scripts/servers`: `compare --preset quick` against servers on "
    "loopback. vLLM runs in eager mode, with prefix caching on. The estimator and the thresholds "
    "were set on SmolLM2, and not on Granite.\n"
)
_RECIPES = {"w8a8": "W8A8", "w4a16": "int4"}
_NGRAM = {"method": "ngram", "num_speculative_tokens": 3, "prompt_lookup_max": 3}
_CONDITIONS = ("prefix-cache", "load", "decode", "long-prompt")
_NOT_NOISE = ("long-prompt", "answers")


def baseline(scratch):
    (path := scratch / "baseline.json").write_text(json.dumps(estimates()[store.MODEL, "w8a8"][0]))
    return "--baseline", path


def estimates():
    """By model and recipe: the report of the checkpoint, and that of its server."""
    return {
        (model, recipe): cached(
            f"{model.rpartition('/')[2]}-{recipe}", _exact_and_served, model, recipe
        )
        for model in (store.MODEL, store.GRANITE)
        for recipe in _RECIPES
    }


def _exact_and_served(scratch, model, recipe):
    folder = store.quantized(recipe, model=model)[recipe]
    (path := scratch / "exact.json").write_text(json.dumps(exact := compare(folder, model=model)))
    with servers.vllm(folder) as url:
        return exact, compare(url, "--baseline", path, model=model)


def _reference_served(scratch):
    switch, env = serving_faults.install(scratch)
    with servers.vllm(store.MODEL, env=env) as url:
        found = {"healthy": [compare(url, "--strict") for _ in range(REPEATS)]}
        for condition in _CONDITIONS:
            switch.write_text(condition)
            found[condition] = compare(url)
    return found


def _changed(scratch, what):
    folder, flags = store.quantized("w8a8")["w8a8"], []
    if what == "cache scales":
        faults.tiny_cache_scales(copy := Copy(folder), None)
        folder = copy.save(scratch / "copy")
    elif what == "template":
        template = (folder / "chat_template.jinja").read_text().replace("helpful", "careful")
        flags = ["--chat-template", template]
    else:
        flags = ["--speculative-config", json.dumps(_NGRAM)]
    with servers.vllm(folder, *flags) as url:
        return compare(url, *baseline(scratch))


def _int4_for_w8a8(scratch):
    (path := scratch / "int4.json").write_text(json.dumps(estimates()[store.MODEL, "w4a16"][1]))
    return quantcheck("judge", path, *baseline(scratch), runner=RUNNER)


def _llama_cpp(scratch, folder):
    write_gguf(store.reference(), bf16 := scratch / "bf16.gguf")
    found = {}
    for kind in ("Q8_0", "Q4_0"):
        command = [Path(folder or "", "llama-quantize"), bf16, scratch / kind, kind]
        subprocess.run(command, check=True, capture_output=True)
        with servers.llama_cpp(scratch / kind, folder) as url:
            found[kind] = quantcheck(
                "compare", store.MODEL, url, "--preset", "quick", runner=RUNNER
            )
    return found


def tokens_to_tell_apart(w8a8, w4a16, confidence=0.99):
    """The shortest run of scored tokens whose mean KL falls on its own side, wherever it starts."""
    series = [
        np.array([kl for row in report["tokens"] for kl in row["kl"]]) for report in (w8a8, w4a16)
    ]
    border = np.sqrt(series[0].mean() * series[1].mean())
    for count in range(1, len(series[0])):
        low, high = (np.convolve(kl, np.ones(count) / count, "valid") for kl in series)
        if np.mean([*(low < border), *(high > border)]) >= confidence:
            return count
    return f"over {len(series[0])}"


def _figures(report):
    return [f"{report['logits'][key]:.3g}" for key in ("kl_mean", "kl_lower_bound")]


def _noise(*reports):
    rows = (condition for report in reports for condition in report["server"]["conditions"])
    highest = max(row["kl"] or 0 for row in rows if row["name"] not in _NOT_NOISE)
    return f"{highest:.2g}"


def _estimate_section(_):
    pairs, itself = estimates(), cached("itself", _reference_served)
    rows = [
        (
            f"{model.rpartition('/')[2]}, {_RECIPES[recipe]}",
            f"{exact['logits']['kl_mean']:.3g}",
            *_figures(served),
            f"{served['logits']['kl_mean'] / exact['logits']['kl_mean']:.2f}",
            _noise(served),
            *outcome(served),
        )
        for (model, recipe), (exact, served) in pairs.items()
    ]
    counts = [
        tokens_to_tell_apart(*(pairs[model, recipe][1] for recipe in _RECIPES))
        for model in (store.MODEL, store.GRANITE)
    ]
    passes = sum(report["exit_code"] == 0 for report in itself["healthy"])
    version = itself["healthy"][0]["server"]["version"]
    return [
        f"`vllm serve` {version}. Each server ran under the baseline of its own checkpoint's "
        "`compare`. Noise is the highest typical KL among the serving checks, apart from the long "
        "prompt's.",
        "",
        *table(
            ("Model", "Exact KL", "Estimate", "Lower bound", "Ratio", "Noise", "Verdict", "Codes"),
            rows,
        ),
        "",
        f"SmolLM2 served as itself passed {passes} of {len(itself['healthy'])} runs under "
        f"`--strict`, with noise of up to {_noise(*itself['healthy'])}.",
        "",
        f"A run of {counts[0]} consecutive tokens tells int4 from W8A8 on SmolLM2, and of "
        f"{counts[1]} on Granite: for 99% of such runs, mean KL falls on the right side of the "
        "geometric mean of the two models' own.",
    ]


def _changed_section(_):
    itself = cached("itself", _reference_served)
    changes = {
        "int4, under W8A8's baseline": cached("int4", _int4_for_w8a8),
        "W8A8 with cache scales of 0.001": cached("scales", _changed, "cache scales"),
        "W8A8 with one word changed by `--chat-template`": cached("template", _changed, "template"),
        "W8A8 with n-gram speculation (healthy)": cached("ngram", _changed, "speculation"),
        **{
            f"bf16, with a fault planted under `{condition}`": itself[condition]
            for condition in _CONDITIONS
        },
    }
    return [
        "A planted fault multiplies one projection's output by -8, in the worker, in the steps "
        "that meet its condition.",
        "",
        *table(
            ("SmolLM2", "Verdict", "Codes"),
            [(name, *outcome(report)) for name, report in changes.items()],
        ),
    ]


def _llama_section(args):
    llama = cached("llama", _llama_cpp, args.llama_cpp)
    return [
        f"`llama-server` {llama['Q8_0']['server']['version']} on GGUF files of SmolLM2. It gives "
        "logprobs only for what it writes, so the reference scored that text. SmolLM2's template "
        "takes no tools, so none were sent.",
        "",
        *table(
            ("File", "Tokens", "Estimate", "Lower bound", "Noise", "Verdict", "Codes"),
            [
                (
                    kind,
                    report["logits"]["tokens"],
                    *_figures(report),
                    _noise(report),
                    *outcome(report),
                )
                for kind, report in llama.items()
            ],
        ),
    ]


SECTIONS = {
    "estimate": ("The estimate", _estimate_section),
    "changed": ("Changed servers", _changed_section),
    "agent": (agent_serving.TITLE, agent_serving.section),
    "llama": ("llama.cpp", _llama_section),
}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sections", nargs="*", help=f"of {', '.join(SECTIONS)}; default: all")
    parser.add_argument("--llama-cpp", type=Path, help="the folder that holds llama-server")
    parser.add_argument("--fresh", action="store_true", help="forget the results kept so far")
    args = parser.parse_args()
    chosen = args.sections or list(SECTIONS)
    if unknown := set(chosen) - set(SECTIONS):
        parser.error(f"there is no section {min(unknown)}")
    if "llama" in chosen and not shutil.which("llama-server", path=args.llama_cpp):
        parser.error("`llama` needs llama-server on the PATH, or in --llama-cpp")
    if args.fresh:
        shutil.rmtree(RESULTS, ignore_errors=True)
    RESULTS.mkdir(parents=True, exist_ok=True)
    titles = [title for title, _ in SECTIONS.values()]
    for title, section in map(SECTIONS.get, chosen):
        write_section(REPORT, _OPENING, titles, title, section(args))


if __name__ == "__main__":
    main()
