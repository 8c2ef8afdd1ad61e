"""The terminal's sparkline: one line of bars, a bar for each layer."""

import math

from rich.text import Text

_BARS = "▁▂▃▄▅▆▇█"


def bars(values: list[float | None], marked: set[int], width: int, min_top: float) -> Text:
    """Draw a bar for each layer, on a scale from 0 to the largest value or `min_top`.

    Neighbours share a bar if there are more layers than `width`. A value of None was not finite,
    and a `marked` layer has a defect.
    """
    top = max([min_top, *(value for value in values if value is not None)])
    per_bar = max(1, math.ceil(len(values) / width))
    line = Text()
    for start in range(0, len(values), per_bar):
        layers = range(start, min(start + per_bar, len(values)))
        finite = [value for layer in layers if (value := values[layer]) is not None]
        bar = (
            _BARS[round(max(finite) / top * (len(_BARS) - 1))]
            if len(finite) == len(layers)
            else "×"
        )
        line.append(bar, "bold red" if marked & set(layers) or bar == "×" else "cyan")
    return line


def axis(count: int, marked: set[int], width: int) -> Text:
    """Draw the line under the bars: the first and last index, and a caret at each marked layer."""
    per_bar = max(1, math.ceil(count / width))
    cells = [" "] * math.ceil(count / per_bar)
    last = str(count - 1)
    cells[0] = "0"
    if len(cells) > len(last) + 1 and not any(
        layer // per_bar >= len(cells) - len(last) for layer in marked
    ):
        cells[-len(last) :] = last
    for layer in marked:
        cells[min(layer // per_bar, len(cells) - 1)] = "^"
    return Text.assemble(*((cell, "bold red" if cell == "^" else "dim") for cell in cells))
