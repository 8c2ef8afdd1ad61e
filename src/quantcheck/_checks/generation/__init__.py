"""Free generation, and the signs of degenerate output in it."""

from quantcheck._checks.spec import CheckSpec
from quantcheck._schema.codes import Code

CHECK = CheckSpec(
    "generation",
    commands=("compare", "record", "smoke"),
    runs_on_servers=True,
    codes={
        "prompt-drift": Code("defect", "config", repair="prompt-files"),
        "repetition": Code("symptom", shows_in="answers"),
        "word-salad": Code("symptom", shows_in="answers"),
        "empty-output": Code("symptom", shows_in="answers"),
        "never-stops": Code("symptom", shows_in="answers", repair="stop-tokens"),
        "unclosed-thinking": Code("symptom", shows_in="answers"),
        "broken-tool-calls": Code("symptom", shows_in="answers"),
        "tool-results-lost": Code("defect", "config"),
        "broken-json": Code("symptom", shows_in="answers"),
        "entropy-collapse": Code("symptom", shows_in="scores"),
    },
)
