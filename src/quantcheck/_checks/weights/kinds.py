"""The kinds of fault that a matrix can have."""

import re
from dataclasses import dataclass
from typing import Literal

from quantcheck._checks.weights.records import Matrix, Place

Kind = Literal[
    # The whole matrix: zeros, NaN or other weights. A multiple of the reference's.
    "lost",
    "gain",
    # Many rows or columns are each their own multiple. It lacks its norm's factors.
    "rescaled",
    "uncompensated",
    # Its scales are too small. Its zero points are wrong.
    "clipped",
    "offset",
    # It has more error than its scheme: in a way that excludes calibration, or just far more.
    "not-from-reference",
    "coarse",
    # Some rows, groups or columns. Zeroed columns that may do no harm.
    "place",
    "idle",
]


@dataclass(frozen=True, slots=True)
class Fault:
    matrix: Matrix
    kind: Kind
    place: Place | None = None
    # Otherwise it only warns.
    is_defect: bool = True


def kind_of(name: str) -> str:
    """What a site or a tensor's name shares with the same one in other layers and experts."""
    return re.sub(r"(?<![^.])\d+(?![^.])", "N", name)
