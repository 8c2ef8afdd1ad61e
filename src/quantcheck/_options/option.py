"""How an option is declared, and how a function comes to take a class of them as keywords."""

import inspect
import json
import os
from collections.abc import Callable, Mapping
from dataclasses import dataclass, fields
from functools import wraps
from typing import Any, ParamSpec, TypeVar

from pydantic import TypeAdapter, ValidationError

from quantcheck._errors import QuantcheckError, blaming_the_machine
from quantcheck._options.masking import masked_url

_Keywords = ParamSpec("_Keywords")
_Given = TypeVar("_Given")
_Result = TypeVar("_Result")


@dataclass(frozen=True, slots=True)
class Option:
    help: str
    metavar: str | None = None
    # Its type on the command line.
    typed: Any = str
    # Its type in a policy file, if a policy can set it.
    stored: Any = None
    short: str | None = None
    is_argument: bool = False

    def checked(self, value: Any, said: str) -> Any:
        """`said` is the option and its value as the user wrote them, for the error."""
        try:
            return TypeAdapter(self.stored).validate_python(
                os.fspath(value) if isinstance(value, os.PathLike) else value
            )
        except ValidationError as error:
            problem = error.errors()[0]
            is_blank = problem["type"] == "string_pattern_mismatch"
            reason = "it is empty" if is_blank else problem["msg"].removeprefix("Value error, ")
            raise QuantcheckError(f"{said}: {reason}.") from None


def options_of(group: Any) -> dict[str, Option]:
    """A dataclass's fields that are annotated with an Option. The others are for Python alone."""
    notes = {it.name: getattr(it.type, "__metadata__", ()) for it in fields(group)}
    return {name: note[0] for name, note in notes.items() if note}


def stated(given: object, group: Any) -> dict[str, Any]:
    """The options of a group that `given` has, and that were not left out."""
    values = {name: getattr(given, name, None) for name in options_of(group)}
    return {name: value for name, value in values.items() if value is not None}


def checked(values: Mapping[str, Any], group: Any) -> dict[str, Any]:
    """Of these values, the group's. A bad one is an error that names its flag."""
    return {
        name: option.checked(values[name], f"{flag(name)} {values[name]}")
        for name, option in options_of(group).items()
        if values.get(name) is not None
    }


def spelled(values: Mapping[str, Any]) -> list[str]:
    """As a command line. A list is a flag that is repeated."""
    words = []
    for name, given in values.items():
        for value in given if isinstance(given, list) else [given]:
            text = json.dumps(dict(value)) if isinstance(value, Mapping) else str(value)
            words += [flag(name)] * value if isinstance(value, bool) else [flag(name), text]
    return words


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def takes(
    group: Callable[_Keywords, _Given],
) -> Callable[[Callable[[_Given], _Result]], Callable[_Keywords, _Result]]:
    def decorate(run: Callable[[_Given], _Result]) -> Callable[_Keywords, _Result]:
        @wraps(run)
        def public(*args: _Keywords.args, **keywords: _Keywords.kwargs) -> _Result:
            # pytest prints each frame's arguments, and engine flags may hold a key.
            __tracebackhide__ = True
            try:
                with blaming_the_machine():
                    return run(group(*args, **keywords))
            except QuantcheckError as error:
                error.args = (masked_url(str(error)),)
                raise error.with_traceback(None) from None

        declared = inspect.signature(group).parameters.values()
        plain = [
            it.replace(annotation=getattr(it.annotation, "__origin__", it.annotation))
            if it.name in options_of(group)
            else it
            for it in declared
        ]
        vars(public)["__signature__"] = inspect.signature(run).replace(parameters=plain)
        return public

    return decorate
