"""The token view's content: scored text, each token with a shade and both models' choices."""

import bisect
import heapq
import itertools
from dataclasses import dataclass

from quantcheck._report import summary
from quantcheck._report.tables import Table, badness
from quantcheck._report.text import counted, number, percent, printable, quoted, shortened
from quantcheck._schema.report import Choices, Results, Series, Tokens

# Where each shade begins, in nats. They are fixed, so that two reports can be laid side by side.
_KL_SHADES = (0.03, 0.1, 0.3, 1.0, 3.0)
_ENTROPY_SHADES = (0.5, 1.0, 2.0, 4.0, 6.0)
_LONGEST_EXCERPT = 400
_WORST_TOKENS, _CONTEXT_TOKENS, _CONTEXT_LENGTH = 8, 8, 48


@dataclass(frozen=True, slots=True)
class Mark:
    text: str
    # An index into the shades, or "x" for a figure that is not finite.
    shade: str
    differs: bool
    tip: str


@dataclass(frozen=True, slots=True)
class Passage:
    heading: str
    prompt: str
    marks: list[Mark]


@dataclass(frozen=True, slots=True)
class Passages:
    # What the shades show.
    measure: str
    edges: tuple[float, ...]
    shown: list[Passage]
    note: str
    worst: Table


def worst_passages(results: Results, count: int) -> Passages:
    """The prompts with the highest mean, and of a long one its worst stretch."""
    ranked = sorted(results.tokens, key=lambda it: -_mean(_values(it)))
    shown = [_passage(results, it, _worst_stretch(_values(it))) for it in ranked[:count]]
    note = f"{len(shown)} of {counted(len(ranked), 'prompt')}, the highest mean first."
    return _passages(results.tokens, shown, note)


def whole_passage(results: Results, tokens: Tokens) -> Passages:
    return _passages([tokens], [_passage(results, tokens, range(len(tokens.text)))], "")


def choices_text(column: list[Choices], step: int) -> str:
    choices = column[step] if column else []
    return ", ".join(f"{quoted(text)} {percent(chance)}" for text, chance in choices)


def _passages(scored: list[Tokens], shown: list[Passage], note: str) -> Passages:
    if any(it.kl for it in scored):
        return Passages("KL", _KL_SHADES, shown, note, _worst_tokens(scored))
    return Passages("entropy", _ENTROPY_SHADES, shown, note, Table("", (), ()))


def _passage(results: Results, tokens: Tokens, steps: range) -> Passage:
    values = _values(tokens)
    measure, edges = ("KL", _KL_SHADES) if tokens.kl else ("entropy", _ENTROPY_SHADES)

    def mark(step: int) -> Mark:
        value = values[step]
        tip = [f"{quoted(tokens.text[step])} at {tokens.first_position + step}"]
        tip[0] += f": {measure} {number(value)}"
        for side in ("reference", "quantized"):
            if said := choices_text(getattr(tokens, f"choices_{side}"), step):
                tip.append(f"{side}: {said}")
        shade = "x" if value is None else str(bisect.bisect_right(edges, value))
        differs = bool(tokens.agrees) and not tokens.agrees[step]
        return Mark(tokens.text[step], shade, differs, "\n".join(tip))

    mean = None if None in values else _mean(values)
    extent = counted(len(values), "token")
    if len(steps) < len(values):
        extent = f"the worst {len(steps)} of {extent}"
    prompt = summary.prompt_text(results, tokens.prompt)
    return Passage(
        f"Prompt {tokens.prompt}: mean {measure} {number(mean)}, {extent}",
        # A text is scored from its second token on, and would be shown twice.
        shortened(prompt, 300) if tokens.first_position > 1 else "",
        [mark(step) for step in steps],
    )


def _worst_tokens(scored: list[Tokens]) -> Table:
    places = ((badness(kl), it, step) for it in scored for step, kl in enumerate(it.kl))
    rows = [
        (
            str(it.prompt),
            _lead_up(it, step),
            number(it.kl[step]),
            choices_text(it.choices_reference, step),
            choices_text(it.choices_quantized, step),
        )
        for _, it, step in heapq.nlargest(_WORST_TOKENS, places, key=lambda place: place[0])
    ]
    headers = ("Prompt", "After", "KL", "The reference expects", "The quantized model expects")
    return Table("The worst tokens", headers, rows)


def _lead_up(tokens: Tokens, step: int) -> str:
    before = "".join(tokens.text[max(0, step - _CONTEXT_TOKENS) : step])
    is_cut = step > _CONTEXT_TOKENS or len(before) > _CONTEXT_LENGTH
    return "…" * is_cut + printable(before[-_CONTEXT_LENGTH:]) if step else "(the start)"


def _values(tokens: Tokens) -> Series:
    return tokens.kl or tokens.entropy_quantized or [None] * len(tokens.text)


def _mean(values: Series) -> float:
    return sum(map(badness, values)) / max(len(values), 1)


def _worst_stretch(values: Series) -> range:
    length = min(len(values), _LONGEST_EXCERPT)
    sums = list(itertools.accumulate((min(badness(it), 1e6) for it in values), initial=0.0))
    start = max(range(len(values) - length + 1), key=lambda it: sums[it + length] - sums[it])
    return range(start, start + length)
