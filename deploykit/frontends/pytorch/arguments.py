"""Call a constructor or a factory with the recipe's `args`, whose tables stand for config objects."""

import inspect
import typing
from collections.abc import Callable, Mapping
from contextlib import suppress
from types import UnionType
from typing import Any


class Config(dict[str, Any]):
    """A table that can be read as `config["hidden"]`, `config.hidden` or `vars(config)`."""

    def __init__(self, entries: Mapping[str, Any] | None = None) -> None:
        super().__init__(entries or {})
        self.__dict__ = self


def called(function: Callable[..., Any], args: Mapping[str, Any] | list[Any], /, **saved: Any) -> Any:
    """A table for a parameter that is annotated with a class, such as a dataclass, becomes one of that class."""
    classes = parameter_classes(function)
    by_position = dict(enumerate(classes.values()))
    positional, named = ([], {**saved, **args}) if isinstance(args, Mapping) else (args, saved)
    return function(
        *(_converted(value, by_position.get(index)) for index, value in enumerate(positional)),
        **{name: _converted(value, classes.get(name)) for name, value in named.items()},
    )


def _converted(value: Any, wanted: type | None = None) -> Any:
    if isinstance(value, list):
        return [_converted(item) for item in value]
    if not isinstance(value, dict):
        return value
    if wanted:
        return called(wanted, value)
    table = {name: _converted(item) for name, item in value.items()}
    # A vocabulary's words would hide a dict's methods.
    return Config(table) if all(isinstance(x, str) and x not in ("get", "items", "keys") for x in table) else table


def parameter_classes(function: Callable[..., Any]) -> dict[str, type | None]:
    # Annotations may name what is imported only for type checkers, and a built-in class has no signature.
    for evaluate in (True, False):
        with suppress(NameError, AttributeError, TypeError, ValueError, SyntaxError):
            parameters = inspect.signature(function, eval_str=evaluate).parameters
            return {name: _config_class(parameter.annotation) for name, parameter in parameters.items()}
    return {}


def _config_class(annotation: Any) -> type | None:
    is_union = typing.get_origin(annotation) in (typing.Union, UnionType)
    for option in typing.get_args(annotation) if is_union else [annotation]:
        is_own = isinstance(option, type) and option.__module__ not in ("builtins", "typing", "inspect")
        if is_own and not issubclass(option, Mapping):
            return option
    return None
