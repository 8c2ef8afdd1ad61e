"""Decoding with compilation and CUDA graphs, against eager mode."""

from quantcheck._checks.spec import CheckSpec

CHECK = CheckSpec("compiled", depends_on=("decode",))
