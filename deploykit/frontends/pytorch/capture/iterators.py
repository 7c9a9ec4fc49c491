"""Iterators over what is only known at run time.

Python makes an iterator's items one by one, and only once. A `for` loop gets them so, from a generator whose own loops
and branches stay open while the loop's body runs. Anything else takes them all at once, as a list.
"""

from collections.abc import Callable, Generator, Iterator
from functools import partial
from types import FunctionType
from typing import Any, NamedTuple, NoReturn

from deploykit.frontends.pytorch.capture.branches import models_own
from deploykit.frontends.pytorch.capture.following import always_followed, call, followed
from deploykit.frontends.pytorch.capture.recording import recording, refusal
from deploykit.frontends.pytorch.capture.values import cases_of, narrowed
from deploykit.frontends.pytorch.tables import OwnRecord
from deploykit.frontends.pytorch.user_code import is_users

Steps = Generator[Any, Any, Any]  # after each item it is sent whether to go on


class Lazy(NamedTuple):
    """Items that are yet to be made."""

    steps: Callable[[], Steps]
    items: Callable[[], list[Any]] | None = None  # a quicker way to all of them


class OwnCollection(OwnRecord):
    """One whose `__iter__` gives a `Once`."""


class Once(OwnRecord):
    def __init__(self, source: Any) -> None:
        self.source = source  # a sequence or a `Lazy`, and None after it has been read

    def read(self) -> Any:
        source, self.source = narrowed(self.source), None
        if any(each is None for _, each in cases_of(source)):
            raise refusal("reads an iterator that may have been read before. Put `list(...)` around it.")
        return source

    def __iter__(self) -> Iterator[Any]:
        return iter(taken(self))

    def __next__(self) -> NoReturn:
        raise refusal("hands an iterator over run-time values to code that cannot be followed. Hand it `list(...)`.")


def generating(function: Any, /, *args: Any, **kwargs: Any) -> Once:
    """A call of a generator function."""
    return Once(Lazy(partial(followed(function, is_stepped=True), *args, **kwargs)))


def made_from(sequence: Any, items_for: Callable[[Any], list[Any]]) -> Once:
    """A generator expression, which is given as a function from any of the sequence's items to its own."""
    return Once(generating(_item_by_item, sequence, items_for).source._replace(items=partial(items_for, sequence)))


def _item_by_item(sequence: Any, items_for: Callable[[Any], list[Any]]) -> Iterator[Any]:
    for item in sequence:
        yield from items_for([item])


def opened(value: Any) -> Any:
    """What its own `__iter__` gives, if it has one."""
    own = getattr(type(value), "__iter__", None)
    is_own = isinstance(value, OwnCollection) or (isinstance(own, FunctionType) and is_users(own.__code__.co_filename))
    return call(own, value) if is_own else value


def not_none(sequence: Any) -> Any:
    """A state that starts as None may be gone through on a path that the first call cannot take."""
    if sequence is None:
        raise models_own(TypeError("'NoneType' object is not iterable"))
    return sequence


def taken(value: Any, is_early: bool = False) -> Any:
    """The items of a `Once`. It `is_early` if Python would make some of them later, or never."""
    if not isinstance(value, Once):
        return value
    if not isinstance(source := value.read(), Lazy):
        return source
    make = source.items or partial(_listed, Once(source))
    return early(make) if is_early else make()


@always_followed
def _listed(items: Once) -> list[Any]:
    return [item for item in items]  # noqa: C416


def early(make: Callable[[], Any]) -> Any:
    return recording().without_effects(
        make, "changes a variable inside a generator that may be left early. Use `for`, with `break`."
    )
