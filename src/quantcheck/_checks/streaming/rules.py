"""A server whose streams lose or change what its unstreamed answers have."""

from quantcheck._checks.assessment import Assessment
from quantcheck._checks.evidence import Evidence
from quantcheck._checks.streaming.metrics import difference, is_repeatable, shared_start
from quantcheck._checks.streaming.records import StreamRecord
from quantcheck._schema.measurements import RAN, not_applicable, skipped
from quantcheck._schema.problems import Problem
from quantcheck._schema.report import Streaming

_FIX = (
    "Serve without --tool-call-parser and --reasoning-parser, and then without any proxy, to see "
    "which changes the stream. Also try without --speculative-config and --stream-interval."
)
_NEVER_THE_SAME = (
    "The server never starts a greedy answer the same way twice, so text that a stream loses would "
    "not show."
)


def assess_server(evidence: Evidence) -> Assessment:
    served = evidence.served
    assert served is not None
    found = served.of(StreamRecord)
    if found.refusal:
        return Assessment(checks={"stream": not_applicable(found.refusal)})
    if not found.trials:
        reason = served.silence or "no streamed answer could be compared"
        return Assessment(checks={"stream": skipped(reason)})
    diverging = [
        (trial.prompt, seen.description)
        for trial in found.trials
        if (seen := difference(trial)) and seen.is_certain
    ]
    row = Streaming(
        prompts=len(found.trials),
        repeatable=sum(map(is_repeatable, found.trials)),
        diverging=len(diverging),
    )
    problems = []
    if diverging:
        prompt, description = diverging[0]
        message = (
            f"On {row.diverging} of {row.prompts} prompts, the streamed answer differs by more "
            f"than the server does from itself. For {prompt[:40]!r}, {description}."
        )
        problems.append(Problem("stream-diverges", message, _FIX, evidence=row.model_dump()))
    elif not (row.repeatable or any(shared_start(trial.unstreamed) for trial in found.trials)):
        problems.append(Problem("not-checked", _NEVER_THE_SAME, "", severity="info"))
    return Assessment(problems, {"stream": RAN}, {"streaming": row})
