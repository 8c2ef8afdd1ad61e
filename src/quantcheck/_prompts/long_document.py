"""A document of any length, in which later entries quote earlier ones.

A model can predict the quoted parts only by attending far back, which is what breaks when rotary
settings or a cache fail at long range.
"""

import random

# The kind of the built-in prompt that is this document.
LONG = "long"
_GOODS = (
    "rope",
    "lamp oil",
    "flour",
    "copper wire",
    "seed potatoes",
    "window glass",
    "salt",
    "wool",
    "nails",
    "tea",
)
_PLACES = (
    "north quay",
    "old mill",
    "ferry steps",
    "upper yard",
    "customs shed",
    "rail siding",
    "boat house",
)
_WEATHER = (
    "Rain all morning",
    "A clear, cold day",
    "Fog until noon",
    "Strong wind",
    "Warm and still",
)


def long_document(tokens: int) -> str:
    """A text of at least this many tokens in any usual tokenizer, the same every time."""
    source = random.Random(0)

    # random() is the one method whose sequence Python promises to keep.
    def below(limit: int) -> int:
        return int(source.random() * limit)

    lines = ["The harbour store's day book. Each entry records one delivery."]
    deliveries: list[str] = []
    words = 0
    while words < tokens:
        goods, place = _GOODS[below(len(_GOODS))], _PLACES[below(len(_PLACES))]
        deliveries.append(f"{2 + below(90)} crates of {goods} at the {place}")
        line = f"Entry {len(deliveries)}. {_WEATHER[below(len(_WEATHER))]}. Took {deliveries[-1]}."
        if len(deliveries) % 3 == 0:
            earlier = below(len(deliveries) - 1)
            line += f" Checked entry {earlier + 1} again, which took {deliveries[earlier]}."
        lines.append(line)
        words += len(line.split())
    return "\n".join(lines)
