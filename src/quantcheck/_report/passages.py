"""The token view's content: scored text, each token with a shade and both models' top choices."""

import bisect
import heapq
import itertools
from dataclasses import dataclass

from quantcheck._report import summary
from quantcheck._report.tables import Table, none_as_inf
from quantcheck._report.text import counted, number, percent, printable, quoted, shortened
from quantcheck._schema.report import Choices, Results, Series, Tokens

# Where each shade begins, in nats. They are fixed, so that two reports can be laid side by side.
_KL_SHADES = (0.03, 0.1, 0.3, 1.0, 3.0)
_ENTROPY_SHADES = (0.5, 1.0, 2.0, 4.0, 6.0)
_MAX_EXCERPT_TOKENS = 400
_WORST_TOKENS, _CONTEXT_TOKENS, _CONTEXT_CHARACTERS = 8, 8, 48


@dataclass(frozen=True, slots=True)
class ShadedToken:
    text: str
    # What `shade_of` returns.
    shade: str
    # Whether the two models' top choices differ.
    differs: bool
    tooltip: str


@dataclass(frozen=True, slots=True)
class Passage:
    """One prompt's scored tokens, or an excerpt of them."""

    heading: str
    prompt: str
    tokens: list[ShadedToken]


@dataclass(frozen=True, slots=True)
class ShadedText:
    """All that a token view shows."""

    # What the shades show, "KL" or "entropy", and the value at which each begins.
    metric: str
    edges: tuple[float, ...]
    passages: list[Passage]
    note: str
    worst_tokens: Table


def worst_passages(results: Results, count: int) -> ShadedText:
    """Shade the `count` prompts with the highest mean, and of a long one its worst excerpt."""
    ranked = sorted(results.tokens, key=lambda tokens: -_mean(_values(tokens)))
    passages = [
        _passage(results, tokens, _worst_excerpt(_values(tokens))) for tokens in ranked[:count]
    ]
    note = f"{len(passages)} of {counted(len(ranked), 'prompt')}, the highest mean first."
    return _shaded_text(results.tokens, passages, note)


def whole_passage(results: Results, tokens: Tokens) -> ShadedText:
    """Shade every scored token of one prompt."""
    return _shaded_text([tokens], [_passage(results, tokens, range(len(tokens.text)))], "")


def shade_of(value: float | None, edges: tuple[float, ...]) -> str:
    """Return the suffix of a value's CSS class: the edges that it reaches, or "x" if not finite."""
    return "x" if value is None else str(bisect.bisect_right(edges, value))


def _shaded_text(scored: list[Tokens], passages: list[Passage], note: str) -> ShadedText:
    if any(tokens.kl for tokens in scored):
        return ShadedText("KL", _KL_SHADES, passages, note, _worst_tokens(scored))
    return ShadedText("entropy", _ENTROPY_SHADES, passages, note, Table("", (), ()))


def _passage(results: Results, tokens: Tokens, steps: range) -> Passage:
    values = _values(tokens)
    metric, edges = ("KL", _KL_SHADES) if tokens.kl else ("entropy", _ENTROPY_SHADES)

    def shaded(step: int) -> ShadedToken:
        text, value = tokens.text[step], values[step]
        tooltip = [f"{quoted(text)} at {tokens.first_position + step}: {metric} {number(value)}"]
        for side in summary.SIDES:
            if choices := _top_choices(getattr(tokens, f"choices_{side}"), step):
                tooltip.append(f"{side}: {choices}")
        differs = bool(tokens.agrees) and not tokens.agrees[step]
        return ShadedToken(text, shade_of(value, edges), differs, "\n".join(tooltip))

    mean = None if None in values else _mean(values)
    extent = counted(len(values), "token")
    if len(steps) < len(values):
        extent = f"the worst {len(steps)} of {extent}"
    prompt = summary.prompt_text(results, tokens.prompt)
    return Passage(
        f"Prompt {tokens.prompt}: mean {metric} {number(mean)}, {extent}",
        # A text is scored from its second token on, and would be shown twice.
        shortened(prompt, 300) if tokens.first_position > 1 else "",
        [shaded(step) for step in steps],
    )


def _worst_tokens(scored: list[Tokens]) -> Table:
    ranked = (
        (none_as_inf(kl), tokens, step) for tokens in scored for step, kl in enumerate(tokens.kl)
    )
    rows = [
        (
            str(tokens.prompt),
            _context(tokens, step),
            number(tokens.kl[step]),
            _top_choices(tokens.choices_reference, step),
            _top_choices(tokens.choices_quantized, step),
        )
        for _, tokens, step in heapq.nlargest(_WORST_TOKENS, ranked, key=lambda entry: entry[0])
    ]
    headers = ("Prompt", "After", "KL", "The reference expects", "The quantized model expects")
    return Table("The worst tokens", headers, rows)


def _top_choices(column: list[Choices], step: int) -> str:
    choices = column[step] if column else []
    return ", ".join(f"{quoted(text)} {percent(probability)}" for text, probability in choices)


def _context(tokens: Tokens, step: int) -> str:
    """Return the text just before a token."""
    if step == 0:
        return "(the start)"
    before = "".join(tokens.text[max(0, step - _CONTEXT_TOKENS) : step])
    is_truncated = step > _CONTEXT_TOKENS or len(before) > _CONTEXT_CHARACTERS
    return ("…" if is_truncated else "") + printable(before[-_CONTEXT_CHARACTERS:])


def _values(tokens: Tokens) -> Series:
    """Return what the tokens are shaded by: KL, or entropy if there was no reference."""
    return tokens.kl or tokens.entropy_quantized or [None] * len(tokens.text)


def _mean(values: Series) -> float:
    return sum(map(none_as_inf, values)) / max(len(values), 1)


def _worst_excerpt(values: Series) -> range:
    """Return the steps of the window that has the highest sum."""
    length = min(len(values), _MAX_EXCERPT_TOKENS)
    capped = (min(none_as_inf(value), 1e6) for value in values)
    sums = list(itertools.accumulate(capped, initial=0.0))
    start = max(range(len(values) - length + 1), key=lambda step: sums[step + length] - sums[step])
    return range(start, start + length)
