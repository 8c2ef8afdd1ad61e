"""The weight profiles and count sketches in a recording up to format 5.

Such a recording has no sketches for the `weights` check. What it holds instead is compared here, so
that it gives the verdicts that it always gave.
"""

from quantcheck._checks.spec import CheckSpec

CHECK = CheckSpec(depends_on=("probes", "moe", "vision"))
