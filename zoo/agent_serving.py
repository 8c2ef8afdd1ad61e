"""Real servers of models that call tools, healthy and broken: a section of reports/servers.md."""

from concurrent.futures import ThreadPoolExecutor

from benchmark.timing import table
from zoo import servers, serving_faults, store
from zoo.command import quantcheck
from zoo.server_runs import REPEATS, cached, compare, outcome, recording

TITLE = "Agent traffic"
_SOAK, _AT_ONCE = 60, 5
_WRONG_PARSER = "pythonic"


def _with_parser(name):
    return "--enable-auto-tool-choice", "--tool-call-parser", name


def _quantized():
    recording(store.GRANITE_4)
    return store.quantized("w8a8", model=store.GRANITE_4)["w8a8"]


def _compare(url):
    return compare(url, model=store.GRANITE_4)


def _smoke(url, *flags):
    return quantcheck("smoke", url, "--preset", "quick", *flags)


def _healthy_and_planted(scratch):
    switch, env = serving_faults.install(scratch)

    def planted(_, url, condition, *flags):
        switch.write_text(condition)
        return _smoke(url, *flags)

    def healthy(_, url, number):
        if number % 2:
            return _smoke(url, "--strict")
        return quantcheck("compare", recording(store.GRANITE_4), url, "--strict")

    with servers.vllm(_quantized(), *_with_parser("granite4"), env=env) as url:
        with ThreadPoolExecutor(_AT_ONCE) as pool:
            runs = pool.map(lambda n: cached(f"agent-{n}", healthy, url, n), range(REPEATS))
            found = {"healthy": list(runs)}
        # The healthy soak comes first, since a planted fault spoils what stays in the prefix cache.
        for name, condition in (("soak", ""), ("heavy-load", "heavy-load")):
            found[name] = cached(f"agent-{name}", planted, url, condition, "--soak", _SOAK)
        for name in ("prefix-cache", "long-prompt"):
            found[name] = cached(f"agent-{name}", planted, url, name)
        return found


def _wrong_parser(_):
    with servers.vllm(_quantized(), *_with_parser(_WRONG_PARSER)) as url:
        return _compare(url)


def _results_lost(_):
    template = (_quantized() / "chat_template.jinja").read_text()
    changed = template.replace("message.role == 'tool'", "message.role == 'function'")
    assert changed != template
    with servers.vllm(_quantized(), *_with_parser("granite4"), "--chat-template", changed) as url:
        return _compare(url)


def _older_granite(_):
    with servers.vllm(store.GRANITE, *_with_parser("granite")) as url:
        return _smoke(url)


def _row(name, report):
    notes = []
    if start := report["context"]["diverges_from"]:
        notes.append(f"from {start} tokens")
    if soak := report["soak"]:
        notes.append(f"{soak['rate']:.1%} bad, at most {soak['rate_bound']:.1%}")
    return name, *outcome(report), "; ".join(notes)


def section(_):
    cases = {
        f"`--tool-call-parser {_WRONG_PARSER}`": cached("agent-parser", _wrong_parser),
        "A template that skips the role `tool`": cached("agent-template", _results_lost),
    }
    found = cached("agent", _healthy_and_planted)
    cases |= {
        "A fault planted on a prefix-cache hit": found["prefix-cache"],
        f"A fault planted past {serving_faults.LONG} tokens": found["long-prompt"],
        f"A fault planted in batches of over {serving_faults.HEAVY}, with `--soak {_SOAK}`": found[
            "heavy-load"
        ],
        f"Healthy, with `--soak {_SOAK}`": found["soak"],
    }
    cases["Healthy Granite 3.1 in bf16, with `granite`"] = cached("agent-older", _older_granite)
    healthy = found["healthy"]
    passes = sum(report["exit_code"] == 0 for report in healthy)
    streams = {
        key: sum(report["streaming"][key] for report in healthy)
        for key in ("prompts", "repeatable")
    }
    return [
        f"`vllm serve` {healthy[0]['server']['version']} of {store.GRANITE_4} in W8A8, with the "
        f"`granite4` tool parser. The healthy server passed {passes} of {len(healthy)} runs under "
        f"`--strict`, half of `compare` and half of `smoke`. They ran {_AT_ONCE} at a time, so "
        f"each met the others' load. Of the {streams['prompts']} prompts that they streamed, "
        f"{streams['repeatable']} had the same unstreamed answer each time. In the table, "
        "the first two rows are of `compare`, and the rest of `smoke`.",
        "",
        *table(
            ("Server", "Verdict", "Codes", "Figures"),
            [_row(name, report) for name, report in cases.items()],
        ),
    ]
