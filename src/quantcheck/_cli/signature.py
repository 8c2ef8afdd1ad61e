"""A command's parameters, from the declaration of its options."""

import inspect
from collections.abc import Callable
from typing import Annotated, Any

import typer

from quantcheck._options.declared import Flags
from quantcheck._options.option import flag, options_of

_FLAGS_PANEL = "Engine flags, as `vllm serve` spells them. More may follow `--`"
_Command = Callable[..., None]


def with_options(group: Any) -> Callable[[_Command], _Command]:
    """Give a command a parameter for each option of `group`. Typer passes them in `**keywords`."""

    def decorate(command: _Command) -> _Command:
        explicit = list(inspect.signature(command).parameters.values())[:-1]
        declared = inspect.signature(group).parameters
        typed = [name for name, option in options_of(group).items() if option.typed]
        parameters = [*explicit, *(_parameter(declared[name], group) for name in typed)]
        vars(command)["__signature__"] = inspect.Signature(parameters)
        command.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
        return command

    return decorate


def without_unset(keywords: dict[str, Any]) -> dict[str, Any]:
    """Drop the options that the command line left out, so that the API's defaults apply."""
    return {name: value for name, value in keywords.items() if value is not None}


def _parameter(declared: inspect.Parameter, group: Any) -> inspect.Parameter:
    name, option = declared.name, options_of(group)[declared.name]
    if option.is_argument:
        info = typer.Argument(metavar=option.metavar, help=option.help)
    else:
        # What a policy can turn on, a flag can turn off.
        negation = f"/--no-{flag(name)[2:]}" if option.typed is bool and option.stored else ""
        info = typer.Option(
            *filter(None, (flag(name) + negation, option.short)),
            metavar=option.metavar,
            help=option.help,
            rich_help_panel=_FLAGS_PANEL if name in options_of(Flags) else None,
            show_default=bool(declared.default),
        )
    return declared.replace(
        kind=declared.KEYWORD_ONLY,
        default=declared.default or None,
        annotation=Annotated[option.typed | None, info],
    )
