"""Stored tensors whose names alone show that no model computes with them."""

import re

_INERT = re.compile(
    # What an observer saw in calibration. The scales were made from it.
    r"observer[._](\w+_)?(min|max)(_vals?)?$|observer\.(eps|histogram)$"
    # compressed-tensors' note of a shape.
    r"|\.weight_shape$"
)


def is_inert(name: str) -> bool:
    return _INERT.search(name) is not None
