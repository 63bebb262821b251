"""The flags of `dataset add`, `dataset update` and `model predict`, from the table that the console has too."""

import inspect
from collections.abc import Callable, Mapping
from typing import Annotated, Any

import typer

from fedmq.node.state.options import Option


def with_flags(options: Mapping[str, Option]) -> Callable[[Callable[..., None]], Callable[..., None]]:
    """Give a command these flags, in place of its `**flags`."""

    def decorate(command: Callable[..., None]) -> Callable[..., None]:
        signature = inspect.signature(command)
        parameters = [one for one in signature.parameters.values() if one.kind != one.VAR_KEYWORD]
        for name, option in options.items():
            flag = typer.Option(option.flag, metavar=option.takes, help=option.help)
            annotation: Any = Annotated[option.kind | None, flag]
            parameters.append(
                inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=None, annotation=annotation)
            )
        command.__signature__ = signature.replace(parameters=parameters)  # type: ignore[attr-defined]
        return command

    return decorate
