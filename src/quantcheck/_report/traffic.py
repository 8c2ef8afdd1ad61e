"""How far the context, the streams and a soak were checked, each in one line."""

from quantcheck._report.text import counted
from quantcheck._schema.report import Context, Results, Soak, Streaming


def lines(results: Results) -> dict[str, str]:
    """Return a line for each of these that the report has, by its label."""
    found = {
        "context": results.context and _context(results.context),
        "stream": results.streaming and _streaming(results.streaming),
        "soak": results.soak and _soak(results.soak),
    }
    return {label: line for label, line in found.items() if line}


def _context(context: Context) -> str:
    limit = f" of {context.limit:,}" if context.limit else ""
    parts = [f"checked to {context.checked:,}{limit} tokens"]
    if recalled := [recall.position for recall in context.recalls if recall.quantized]:
        parts.append(f"recalls from {max(recalled):,} back")
    if context.diverges_from is not None:
        parts.append(f"goes wrong from {context.diverges_from:,}")
    return "; ".join(parts)


def _streaming(streaming: Streaming) -> str:
    return (
        f"{streaming.diverging} of {counted(streaming.prompts, 'prompt')} diverge; unstreamed, "
        f"{streaming.repeatable} repeat exactly"
    )


def _soak(soak: Soak) -> str:
    parts = [f"{soak.sent:,} of {counted(soak.asked, 'request')}"]
    if soak.rate is not None and soak.rate_bound is not None:
        bad = soak.garbage + soak.errors
        parts.append(f"{bad:,} bad, a rate of {soak.rate:.2%} (95%: under {soak.rate_bound:.2%})")
    alone = f", and {soak.control_loops:,} of {soak.control:,} alone" if soak.control else ""
    return "; ".join([*parts, f"{soak.loops:,} looped{alone}", f"{soak.cancelled:,} cancelled"])
