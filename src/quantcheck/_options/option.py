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
_Options = TypeVar("_Options")
_Result = TypeVar("_Result")


@dataclass(frozen=True, slots=True)
class Option:
    """The declaration of one option, which annotates a dataclass's field."""

    help: str
    metavar: str | None = None
    # Its type on the command line.
    typed: Any = str
    # Its type in a policy file, if a policy can set it.
    stored: Any = None
    short: str | None = None
    is_argument: bool = False

    def checked(self, value: Any, as_written: str) -> Any:
        """Validate and convert a value. An error quotes `as_written`: the option and its value."""
        try:
            return TypeAdapter(self.stored).validate_python(
                os.fspath(value) if isinstance(value, os.PathLike) else value
            )
        except ValidationError as error:
            problem = error.errors()[0]
            is_blank = problem["type"] == "string_pattern_mismatch"
            reason = "it is empty" if is_blank else problem["msg"].removeprefix("Value error, ")
            raise QuantcheckError(f"{as_written}: {reason}.") from None


def options_of(group: Any) -> dict[str, Option]:
    """A dataclass's fields that are annotated with an Option. The others are for Python alone."""
    notes = {field.name: getattr(field.type, "__metadata__", ()) for field in fields(group)}
    return {name: note[0] for name, note in notes.items() if note}


def explicit_options(options: object, group: Any) -> dict[str, Any]:
    """The options of a group that `options` has, without those that were left out."""
    values = {name: getattr(options, name, None) for name in options_of(group)}
    return {name: value for name, value in values.items() if value is not None}


def checked(values: Mapping[str, Any], group: Any) -> dict[str, Any]:
    """Validate those of these values that are the group's. An error names the flag."""
    return {
        name: option.checked(values[name], f"{flag(name)} {values[name]}")
        for name, option in options_of(group).items()
        if values.get(name) is not None
    }


def options_argv(values: Mapping[str, Any]) -> list[str]:
    """Options as command-line arguments. A list becomes a repeated flag."""
    argv = []
    for name, option in values.items():
        for value in option if isinstance(option, list) else [option]:
            if value is True:
                argv.append(flag(name))
            elif value is not False:
                text = json.dumps(dict(value)) if isinstance(value, Mapping) else str(value)
                argv += [flag(name), text]
    return argv


def flag(name: str) -> str:
    """The flag for a Python keyword: `max_kl` is `--max-kl`."""
    return "--" + name.replace("_", "-")


def takes_options(
    group: Callable[_Keywords, _Options],
) -> Callable[[Callable[[_Options], _Result]], Callable[_Keywords, _Result]]:
    """Turn a function of one options dataclass into a public one that takes its fields.

    A QuantcheckError leaves the public function with no traceback and no URL's login or query.
    """

    def decorate(run: Callable[[_Options], _Result]) -> Callable[_Keywords, _Result]:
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
            parameter.replace(
                annotation=getattr(parameter.annotation, "__origin__", parameter.annotation)
            )
            if parameter.name in options_of(group)
            else parameter
            for parameter in declared
        ]
        vars(public)["__signature__"] = inspect.signature(run).replace(parameters=plain)
        return public

    return decorate
