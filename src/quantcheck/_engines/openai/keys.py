"""Which API key goes to which host, and how it is kept out of what is shown."""

import ipaddress
import os

from quantcheck._errors import QuantcheckError


def is_loopback(host: str) -> bool:
    """Whether a host is this machine. `vllm serve` prints its own address as 0.0.0.0."""
    try:
        address = ipaddress.ip_address(host)
    except ValueError:
        return host.lower() == "localhost"
    address = getattr(address, "ipv4_mapped", None) or address
    return address.is_loopback or address.is_unspecified


def key_for(host: str) -> str:
    """The API key for this host, or nothing.

    VLLM_API_KEY is the key of this machine's own server, and OPENAI_API_KEY is another service's.
    """
    key = os.environ.get("QUANTCHECK_API_KEY", "").strip()
    if not key and is_loopback(host):
        key = os.environ.get("VLLM_API_KEY", "").strip()
    if not (key.isascii() and key.isprintable()):
        raise QuantcheckError("The API key in the environment is not plain ASCII.")
    return key


def key_advice(host: str) -> str:
    """What to say of a server that answers 401."""
    if key_for(host):
        return "refused the key. Set QUANTCHECK_API_KEY to the right one."
    advice = "wants a key. Set QUANTCHECK_API_KEY."
    if os.environ.get("VLLM_API_KEY", "").strip():
        advice += " VLLM_API_KEY was not sent, since it goes only to loopback."
    return advice
