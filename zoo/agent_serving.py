"""Real servers of models that call tools, healthy and broken: a section of reports/servers.md."""

from benchmark.timing import table
from zoo import servers, serving_faults, store
from zoo.command import quantcheck
from zoo.run import RUNNER
from zoo.server_runs import REPEATS, cached, compare, outcome, recording

TITLE = "Agent traffic"
_SOAK = 100
_WRONG_PARSER = "pythonic"


def _with_parser(name):
    return "--enable-auto-tool-choice", "--tool-call-parser", name


def _quantized():
    recording(store.GRANITE_4)
    return store.quantized("w8a8", model=store.GRANITE_4)["w8a8"]


def _compare(url, *flags):
    return compare(url, *flags, model=store.GRANITE_4)


def _healthy_and_planted(scratch):
    switch, env = serving_faults.install(scratch)

    def run(_, url, condition, *flags):
        switch.write_text(condition)
        return _compare(url, "--strict", *flags)

    with servers.vllm(_quantized(), *_with_parser("granite4"), env=env) as url:
        found = {
            name: cached(f"agent-{name}", run, url, name)
            for name in ("prefix-cache", "long-prompt")
        }
        found["heavy-load"] = cached("agent-heavy-load", run, url, "heavy-load", "--soak", _SOAK)
        found["soak"] = cached("agent-soak", run, url, "", "--soak", _SOAK)
        return found | {"healthy": [cached(f"agent-{n}", run, url, "") for n in range(REPEATS)]}


def _wrong_parser(_):
    with servers.vllm(_quantized(), *_with_parser(_WRONG_PARSER)) as url:
        return _compare(url)


def _results_lost(_):
    template = (_quantized() / "chat_template.jinja").read_text()
    changed = template.replace("message.role == 'tool'", "message.role == 'function'")
    assert changed != template
    with servers.vllm(_quantized(), *_with_parser("granite4"), "--chat-template", changed) as url:
        return _compare(url)


def _older_granite(_, parser):
    with servers.vllm(store.GRANITE, *_with_parser(parser)) as url:
        return quantcheck("smoke", url, "--preset", "quick", runner=RUNNER)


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
    for parser, what in (("granite", "its own parser"), ("hermes", "`hermes`")):
        cases[f"Granite 3.1 in bf16 with {what}, by `smoke`"] = cached(
            f"agent-{parser}", _older_granite, parser
        )
    healthy = found["healthy"]
    passes = sum(report["exit_code"] == 0 for report in healthy)
    streams = {
        key: sum(report["streaming"][key] for report in healthy)
        for key in ("prompts", "repeatable")
    }
    return [
        f"`vllm serve` {healthy[0]['server']['version']} of {store.GRANITE_4} in W8A8, with the "
        f"`granite4` tool parser. The healthy server passed {passes} of {len(healthy)} runs under "
        f"`--strict`. Of the {streams['prompts']} prompts that they streamed, "
        f"{streams['repeatable']} had the same unstreamed answer each time.",
        "",
        *table(
            ("Server", "Verdict", "Codes", "Figures"),
            [_row(name, report) for name, report in cases.items()],
        ),
    ]
