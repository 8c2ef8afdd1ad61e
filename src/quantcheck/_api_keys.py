"""A server's API key, kept out of what is shown."""

import json
import re

# A shorter key may be an ordinary word, or part of a model's name.
_SHORTEST_UNIQUE_KEY = 8


def without_key(text: str, key: str) -> str:
    """Mask the key in a server's text, for output only. A short key is matched as a whole word."""
    if not key:
        return text
    in_json = json.dumps(key)[1:-1]
    pattern = "|".join(map(re.escape, (in_json.replace("/", r"\/"), in_json, key)))
    if len(key) < _SHORTEST_UNIQUE_KEY:
        pattern = rf"(?<![\w/-])(?:{pattern})(?![\w/-])"
    return re.sub(pattern, "***", text)
