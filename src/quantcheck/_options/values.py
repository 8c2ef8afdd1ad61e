"""The types of options' values, read as people write them."""

from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field

from quantcheck._engines.registry import engine_choices
from quantcheck._errors import QuantcheckError


def context_length(text: str) -> int | None:
    """A length as vLLM reads it: 32k is 32,000, 32K is 32,768, and auto or -1 is left to us."""
    if text in ("auto", "-1"):
        return None
    unit = {"k": 10**3, "K": 2**10, "m": 10**6, "M": 2**20}.get(text[-1:])
    try:
        return int(float(text[:-1]) * unit) if unit else int(text)
    except (ValueError, OverflowError):
        raise QuantcheckError(f"--max-model-len {text}: not a length.") from None


def _number(value: Any) -> Any:
    if isinstance(value, bool):
        raise ValueError("it must be a number")
    return value


def _length(value: Any) -> Any:
    return context_length(value) if isinstance(value, str) else _number(value)


def _lower(value: Any) -> Any:
    return value.strip().lower() if isinstance(value, str) else value


def _listed(value: Any) -> Any:
    return [value] if isinstance(value, str) else value


Text = Annotated[str, Field(pattern=r"[^\s\x00]")]
Word = Annotated[Text, BeforeValidator(_lower)]
Words = Annotated[tuple[str, ...], BeforeValidator(_listed)]
Engine = Annotated[Literal[engine_choices()], BeforeValidator(_lower)]  # type: ignore[valid-type]
Dtype = Annotated[
    Literal["auto", "half", "float16", "bfloat16", "float", "float32"], BeforeValidator(_lower)
]
Count = Annotated[int, Field(gt=0), BeforeValidator(_number)]
Length = Annotated[Count | None, BeforeValidator(_length)]
Amount = Annotated[float, Field(ge=0, allow_inf_nan=False), BeforeValidator(_number)]
Share = Annotated[Amount, Field(le=1)]
PositiveShare = Annotated[Share, Field(gt=0)]
