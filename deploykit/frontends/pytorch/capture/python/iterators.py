"""Iterators over what is only known at run time.

Python makes an iterator's items one by one, and only once. A `for` loop gets them so, from a generator whose own loops
and branches stay open while the loop's body runs. Anything else takes them all at once, as a list. Where
that is earlier than Python would, nothing that the generator can reach may change until the last has been used.
"""

import gc
from collections.abc import Callable, Generator, Iterator
from functools import partial
from types import FunctionType, GeneratorType
from typing import Any, NamedTuple, NoReturn

from deploykit.frontends.pytorch.capture.branching.branches import models_own
from deploykit.frontends.pytorch.capture.rewriting.following import call, followed, looped_over
from deploykit.frontends.pytorch.capture.tracing.recording import recording, refusal
from deploykit.frontends.pytorch.capture.values.choices import cases_of, narrowed
from deploykit.frontends.pytorch.tables import Global, OwnRecord, is_record_class, is_users_class
from deploykit.frontends.pytorch.user_code import is_users
from deploykit.frontends.pytorch.variables import Snapshot

Steps = Generator[Any, Any, Any]  # after each item it is sent whether to go on


class Lazy(NamedTuple):
    """Items that are yet to be made."""

    steps: Callable[[], Steps]
    items: Callable[[], list[Any]] | None = None  # a quicker way to all of them
    cells: Any = None  # its variables, which a snapshot would not find in a function of ours, such as that of `map`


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


def made_from(sequence: Any, items_for: Callable[[Any], list[Any]], is_nested: bool) -> Once:
    """A generator expression, which is given as a function from any of the sequence's items to its own."""
    steps = generating(_item_by_item, sequence, items_for, is_nested).source.steps
    return Once(Lazy(steps, partial(items_for, sequence), getattr(items_for, "__closure__", None)))


def _item_by_item(sequence: Any, items_for: Callable[[Any], list[Any]], is_nested: bool) -> Iterator[Any]:
    for item in sequence:
        yield from _of_inner_loops(partial(items_for, [item])) if is_nested else items_for([item])


def _of_inner_loops(make: partial[list[Any]]) -> Any:
    """Their items are made together."""
    return from_early_items(Once, made_from(make.args[0], make.func, is_nested=False))


def opened(value: Any) -> Any:
    """What its own `__iter__` gives, if it has one."""
    own = getattr(type(value), "__iter__", None)
    is_own = isinstance(value, OwnCollection) or (isinstance(own, FunctionType) and is_users(own.__code__.co_filename))
    value = call(own, value) if is_own else value
    if is_users_class(type(value)) and hasattr(value, "__next__"):
        return generating(_until_stopped, value)
    is_indexed = is_record_class(type(value)) and own is None and hasattr(value, "__getitem__")
    return generating(_until_out_of_range, value) if is_indexed else value


def _until_stopped(iterator: Any) -> Iterator[Any]:
    while True:
        try:
            item = iterator.__next__()
        except StopIteration:
            return
        yield item


def _until_out_of_range(sequence: Any) -> Iterator[Any]:
    index = 0
    while True:
        try:
            item = sequence[index]
        except IndexError:
            return
        yield item
        index += 1


def not_none(sequence: Any) -> Any:
    """A state that starts as None may be gone through on a path that the first call cannot take."""
    if sequence is None:
        raise models_own(TypeError("'NoneType' object is not iterable"))
    return sequence


def taken(value: Any, is_early: bool = False) -> Any:
    """The items of a `Once`. It `is_early` if Python would make some of them later, or never."""
    refuse_outdated(value)
    if not isinstance(value, Once):
        return value
    if not isinstance(source := value.read(), Lazy):
        return source
    make = source.items or partial(looped_over, Once(source))
    return early(make) if is_early else make()


def from_early_items(make: Callable[..., Any], *args: Any) -> Any:
    """What a function such as `zip` makes of its arguments, whose items are taken now."""
    current = recording()
    is_ours = any(isinstance(x, Once) and isinstance(x.source, Lazy) for x in args)
    generators = [part for x in args if isinstance(x, Once | GeneratorType) for part in _held_by(x)]
    reached = [("", x) for x in Snapshot(("", part) for part in generators).objects.values()]
    tests = [test for x in args for test in current.made_early.get(id(x), (x, []))[1]]
    made = make(*(taken(x, is_early=True) for x in args))
    if is_ours or (generators and isinstance(made, Once)):  # Python's own `zip` steps its own generators
        reached += [(name, x) for name, x in current.roots if isinstance(x, Global)]
        tests.append(current.watch(partial(Snapshot, reached)))
    if tests and isinstance(made, Iterator):
        current.made_early[id(made)] = made, tests
    return made


def _held_by(items: Any) -> list[Any]:
    if isinstance(items, GeneratorType):
        return gc.get_referents(items)
    return [items.source] if isinstance(items.source, Lazy) else []


def refuse_outdated(items: Any) -> None:
    if any(has_changed() for has_changed in recording().made_early.get(id(items), (items, []))[1]):
        raise refusal(
            "takes a generator's items while something that the generator can reach changes. "
            "Write it as plain `for` loops, or put `list(...)` around it if it does not read what changes."
        )


def early(make: Callable[[], Any]) -> Any:
    return recording().without_effects(
        make, "changes a variable inside a generator that may be left early. Use `for`, with `break`."
    )
