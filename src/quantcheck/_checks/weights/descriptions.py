"""A matrix's fault in words: which rows, groups, columns or tokens, and what became of them."""

from itertools import islice

from quantcheck._checks.weights.kinds import Fault
from quantcheck._checks.weights.records import Matrix, Place, Span
from quantcheck._schema import sites

_MOST_RUNS_SHOWN, _MOST_TOKENS_SHOWN = 4, 8


def description(fault: Fault, texts: dict[int, str]) -> str:
    """Describe a fault. `texts` has the text of the tokens that `named_tokens` gives."""
    matrix, text = fault.matrix, _what(fault, texts)
    expert, _, role = matrix.site.partition(".experts.")[2].partition(".")
    if role and f".experts.{expert}." not in matrix.module:
        # The files stack the experts, so the module's name does not say which.
        text = f"In expert {expert}'s {role}, {text[0].lower()}{text[1:]}"
    if tied := tied_to(fault):
        text += f" Smoothing ties it to {' and '.join(tied)}, so the fault may be there."
    return text


def named_tokens(matrix: Matrix, place: Place | None) -> list[int]:
    """The first few tokens whose rows a place covers, if it is in the embedding or lm_head."""
    if not (place and place.rows and matrix.site in (sites.EMBEDDING, sites.LM_HEAD)):
        return []
    tokens = (token for run in place.rows.runs for token in range(*run))
    return list(islice(tokens, _MOST_TOKENS_SHOWN))


def tied_to(fault: Fault) -> list[str]:
    """The norm or the projection that could have caused a fault, through the factors it shares."""
    matrix, place = fault.matrix, fault.place
    is_scale = fault.kind in ("gain", "rescaled") or (place and place.change == "gain")
    if not is_scale or (place and place.rows and place.columns):
        return []
    side = place and ("rows" if place.rows else "columns")
    norm = matrix.norm if side != "rows" and not matrix.is_rotated else None
    # A rotation within heads keeps each one's gain.
    is_tied = side == matrix.shared_side if side else not matrix.is_rotated
    partner = matrix.partner if is_tied else None
    return [name.rpartition(".")[2] for name in (partner, norm) if name]


def _what(fault: Fault, texts: dict[int, str]) -> str:
    matrix, place = fault.matrix, fault.place
    coarser = (
        f"It is coarser than its scheme: its error of {matrix.error:.1%} is "
        f"{matrix.coarseness:.1f} times what rounding costs"
    )
    match fault.kind:
        case "lost":
            whole = Place(change=matrix.lost or "differs", gain=matrix.gain, error=matrix.error)
            return f"Its weights {_predicate(whole)}."
        case "gain":
            return f"Its weights are {matrix.gain:.3g} times the reference's."
        case "uncompensated":
            return f"It was not rescaled when {matrix.norm} was."
        case "clipped":
            return f"Its scales are too small: {matrix.clipped:.0%} of its weights are cut off."
        case "offset":
            return "Each group's weights are all off to one side, as under wrong zero points."
        case "coarse" if matrix.numbers[1] >= 16:
            return f"It is unquantized, and differs from the reference's by {matrix.error:.1%}."
        case "coarse":
            return f"{coarser}."
        case "not-from-reference":
            return (
                f"{coarser}, and no column is spared. Calibration doesn't do that, so it was not "
                "made from this reference's weights."
            )
        case "rescaled":
            which = _where(place, matrix, texts) if place else f"Its {matrix.rescaled}"
            return f"{which} are rescaled, and no norm or projection beside it makes up for that."
    assert place is not None
    text = f"{_where(place, matrix, texts)} {_predicate(place)}."
    if fault.kind == "idle":
        why = "Their inputs may be idle" if matrix.has_zeroed_much else "They are near the step"
        text += f" {why}, so that may do no harm."
    return text


def _predicate(place: Place) -> str:
    size = f"{place.error:.0%}" if place.error < 10 else f"{place.error:.3g} times their size"
    return {
        "non-finite": "are not all finite",
        "zeroed": "are zero, and the reference's are not",
        "gain": f"are {place.gain:.3g} times the reference's",
        "differs": f"differ from the reference's by {size}",
    }[place.change]


def _where(place: Place, matrix: Matrix, texts: dict[int, str]) -> str:
    parts = []
    if place.rows and (tokens := named_tokens(matrix, place)):
        rest = place.rows.count - len(tokens)
        named = ", ".join(f"{one} ({texts[one]!r})" if one in texts else f"{one}" for one in tokens)
        named += f" and {rest:,} more" if rest else ""
        parts.append(f"token{'s' if place.rows.count > 1 else ''} {named}")
    elif place.rows:
        parts.append(_indices("row", place.rows))
    if columns := place.columns:
        text, width = _indices("column", columns), matrix.group
        if width and columns.is_in_groups_of(width):
            runs = [(start // width, stop // width) for start, stop in columns.runs]
            text = f"{_indices('group', Span(count=columns.count // width, runs=runs))} ({text})"
        parts.append(text)
    return f"The weights of {', '.join(parts)}" if parts else "Its weights"


def _indices(noun: str, span: Span) -> str:
    runs = span.runs[:_MOST_RUNS_SHOWN]
    listed = ", ".join(
        f"{start}" if stop == start + 1 else f"{start} to {stop - 1}" for start, stop in runs
    )
    rest = span.count - sum(stop - start for start, stop in runs)
    more = f" and {rest:,} more" if rest else ""
    return f"{noun}{'s' if span.count > 1 else ''} {listed}{more}"
