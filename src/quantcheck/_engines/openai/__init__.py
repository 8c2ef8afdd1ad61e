"""The client for a running OpenAI-compatible server."""


def is_url(source: str) -> bool:
    return source.lower().startswith(("http://", "https://"))
