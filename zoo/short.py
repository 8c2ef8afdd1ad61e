"""Prompts and options for a run that takes little longer than the engine's start."""

import json

_BRIEF = {"role": "system", "content": "Be brief."}
ROWS = [
    {"messages": [_BRIEF, {"role": "user", "content": "Why is the sky blue?"}]},
    {"messages": [_BRIEF, {"role": "user", "content": "How do I boil an egg?"}]},
    {
        "text": "The ferry left at dawn with eleven passengers and a crate of hens. By the time it "
        "reached the island the fog had lifted, and the harbour master was waiting on the quay "
        "with a list of questions that nobody on board could answer."
    },
]
KEYWORDS = {"prompts": ROWS, "preset": "quick", "max_new_tokens": 8, "progress": False}


def flags(folder, new_tokens=8):
    """Write the prompts into `folder`, and return the flags that match KEYWORDS."""
    path = folder / "short.jsonl"
    path.write_text("".join(json.dumps(row) + "\n" for row in ROWS))
    return ["--preset", "quick", "--prompts", path, "--max-new-tokens", new_tokens]
