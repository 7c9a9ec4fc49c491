"""Python's functions that look at an object itself, turn it into text, or give something new each time."""

import datetime
import json
import logging
import os
import pprint
import random
import sys
import time
import uuid
import warnings
from collections.abc import Callable
from enum import Enum
from functools import partial
from types import FunctionType, ModuleType
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from deploykit.frontends.pytorch.capture.branching.branches import models_own
from deploykit.frontends.pytorch.capture.branching.lifting import lifted, with_attribute
from deploykit.frontends.pytorch.capture.python.arrays import Array, is_numpys
from deploykit.frontends.pytorch.capture.python.iterators import Once
from deploykit.frontends.pytorch.capture.rewriting.following import always_followed
from deploykit.frontends.pytorch.capture.tracing.constants import leaves
from deploykit.frontends.pytorch.capture.tracing.recording import described, recording, refusal, users_line
from deploykit.frontends.pytorch.capture.values.choices import Undefined, cases_of
from deploykit.frontends.pytorch.capture.values.readings import Message, Reading, Uniform
from deploykit.frontends.pytorch.capture.values.symbolic_lists import Range
from deploykit.frontends.pytorch.capture.values.trees import is_users_record
from deploykit.frontends.pytorch.events import ReadOnly
from deploykit.frontends.pytorch.internals import is_traced
from deploykit.frontends.pytorch.spectra import Spectrum
from deploykit.frontends.pytorch.tables import CONSTANTS, SEQUENCES, Global, is_record_class
from deploykit.frontends.pytorch.user_code import is_library, is_users
from deploykit.frontends.pytorch.variables import MISSING, SYMBOLIC, Snapshot, StandIn

_PLAIN: dict[type, Any] = {torch.SymInt: 0, torch.SymFloat: 0.0, torch.SymBool: False, Array: np.zeros(0)}
_PLAIN |= {Range: range(0), Once: (x for x in range(0))}
OF_A_MODULE = "what a Python module holds. Keep that in an attribute of the model."
_GLOBAL_GENERATORS = (random.random.__self__, np.random.random.__self__)  # type: ignore[attr-defined]
_NEW_GENERATORS = (random.Random, random.SystemRandom, np.random.default_rng, np.random.RandomState)


def is_run_time(value: Any) -> bool:
    """Whether any of it is only known at run time."""
    if isinstance(value, (tuple, dict, *SEQUENCES)):
        return any(map(is_run_time, value.values() if isinstance(value, dict) else value))
    return isinstance(value, (Array, StandIn, *SYMBOLIC)) or is_traced(value)


def is_made_anew(value: Any) -> bool:
    """Whether it stands for an object that Python would find by its identity, and is not that object."""
    return recording().is_copy(value) or id(value) in recording().origins.read_items


def formatted(function: Callable[..., Any], *values: Any, **keys: Any) -> Any:
    """Text is harmless in a message, so it is refused only if it is used."""

    def text(*values: Any, **keys: Any) -> Any:
        records = [("", x) for x in leaves((values, keys)) if is_record_class(type(x))]
        if is_run_time((values, keys, *Snapshot(records).contents.values())):
            return Message()
        return function(*values, **keys)

    return lifted(text, *values, **keys)


class _Template:
    def __init__(self, text: str) -> None:
        self._text = text

    def __mod__(self, values: Any) -> Any:
        return formatted(self._text.__mod__, values)


def as_template(value: Any) -> Any:
    """What stands before `%`."""
    return _Template(value) if isinstance(value, str) else value


class _Binary(Message):
    """`bin(history)`, whose ones are counted."""

    def __init__(self, number: Any) -> None:
        super().__init__()
        self.count = lambda digit: number.bit_count() if digit == "1" else self._refuse()


def stand_in_if_impure(function: Any) -> Callable[..., Any] | None:
    """For a function that draws a random number or reads a clock."""
    owner, name = getattr(function, "__self__", None), getattr(function, "__name__", "")
    is_drawn = any(owner is generator for generator in _GLOBAL_GENERATORS)
    is_unseeded = any(function is each for each in _NEW_GENERATORS)
    is_date = isinstance(owner, type) and issubclass(owner, datetime.date) and name in ("now", "utcnow", "today")
    is_clock = owner is time or is_date
    if not (is_drawn or is_unseeded or is_clock or function is os.urandom or function is uuid.uuid4):
        return None

    def impure(*args: Any, **kwargs: Any) -> Any:
        given = [x for x in (*args, *kwargs.values()) if x is not None]
        if is_clock:
            return Reading(f"what {users_line()} reads from a clock. Take it as an input.")
        if is_unseeded and given:
            return function(*args, **kwargs)
        if name == "shuffle":
            raise refusal("draws an order at random. Take it as an input.")
        kind = Uniform if name in ("random", "rand", "random_sample") and not given else Undefined
        return kind(f"what {users_line()} draws at random. Take it as an input.")

    return impure


def is_for_people(function: Any) -> bool:
    """Whether all that it does is show its arguments."""
    name, owner = getattr(function, "__name__", ""), getattr(function, "__self__", None)
    is_logging = (
        isinstance(owner, logging.Logger | logging.LoggerAdapter) or getattr(function, "__module__", "") == "logging"
    )
    levels = ("debug", "info", "warning", "warn", "error", "exception", "critical", "log")
    is_console = (owner is sys.stdout or owner is sys.stderr) and name in ("write", "flush")
    is_printing = any(function is each for each in (print, pprint.pprint, warnings.warn))
    return is_printing or is_console or (is_logging and name in levels)


def assignable(owner: Any, name: str) -> Any:
    """What is to be given that attribute. A snapshot must be able to see it there."""
    for _, each in cases_of(owner):
        if isinstance(each, Tensor) and not hasattr(Tensor, name):
            raise refusal("gives a tensor an attribute of its own. Keep that beside the tensor, in the module.")
        if isinstance(each, Enum) or is_unwatched(each, name):
            raise refusal(f"assigns an attribute of {described(each)}. Keep it in an attribute of the model.")
        _refuse_two_homes(each, name)
    return owner


def _refuse_two_homes(owner: Any, name: str) -> None:
    """A snapshot takes an attribute that an object lacks for a copy of its class's."""
    is_class = isinstance(owner, type)
    (homes := recording().assigned[name]).add((owner if is_class else type(owner), is_class))
    if any(is_whole and not is_its and issubclass(its, kind) for kind, is_whole in homes for its, is_its in homes):
        raise refusal(f"assigns `{name}` both in a class and in an object of it. Give the two different names.")


def is_unwatched(owner: Any, name: str) -> bool:
    """Whether it is a global that no snapshot sees. A library's settings, such as `cudnn.enabled`, are no state."""
    if not isinstance(owner, ModuleType) or is_library(owner.__name__):
        return False
    places = [x for _, x in recording().roots if isinstance(x, Global)]
    return not any(x.namespace is vars(owner) and x.name == name for x in places)


def as_unchanging(value: Any, what: str) -> Any:
    """It outlives the call where no snapshot sees it. So a change to anything in it is refused."""
    current, held = recording(), Snapshot([("", [value])])
    watched = current.snapshot([]).objects if len(held.contents) > 1 else {}
    for key in held.contents.keys() - watched.keys():
        current.note_copy(held.objects[key], f"changes {what}")
    for tensor in (x for _, x in held.tensors() if is_traced(x)):
        current.mark(ReadOnly(what), [tensor])
    return value


def own_method(value: Any, name: str) -> Any:
    """That of the user's own kind of list or dict, if it has one."""
    method = getattr(type(value), name, None)
    is_own = isinstance(method, FunctionType) and is_users(method.__code__.co_filename)
    return getattr(value, name) if is_own else None


def _by_type(test: Callable[..., Any], value: Any, *rest: Any) -> Any:
    if isinstance(value, Array) and not value.ndim:  # which stands for a scalar too
        if test(scalar := value.dtype.type(0), *rest) != test(np.array(scalar), *rest):
            raise refusal("asks whether one of numpy's values is a scalar or an array. Test its `ndim`.")
        return test(scalar, *rest)
    if isinstance(value, SYMBOLIC) and is_numpys(value):
        return test(np.array(_PLAIN[type(value)])[()], *rest)
    if id(value) in recording().origins.promoted:
        examples = [0, 0.0, *([value] if isinstance(value, Tensor) else [])]
        if len({test(example, *rest) for example in examples}) > 1:
            raise refusal("asks for the type of a value that a branch or a loop decides. Give it one type throughout.")
    return test(value.real if isinstance(value, Spectrum) else _PLAIN.get(type(value), value), *rest)


def _type(value: Any, *rest: Any) -> type:
    return type(value, *rest) if rest else _by_type(lambda x: Tensor if is_traced(x) else type(x), value)


def _id(value: Any) -> Any:
    if id(value) in recording().origins.received or recording().is_copy(value) or isinstance(value, SYMBOLIC):
        return Undefined(f"the `id` that {users_line()} takes, which a branch or a call decides. Keep a flag.")
    return id(value)


@always_followed
def _property_or(owner: Any, getter: Callable[[Any], Any], default: Any) -> Any:
    try:
        return getter(owner)
    except AttributeError:
        return default


def _has_property(owner: Any, getter: Callable[[Any], Any]) -> Any:
    return _property_or(owner, lambda owner: [getter(owner), True][1], False)


def fail_if_unset(owner: Any, name: str) -> None:
    """Where it surely is, which may be on a path that no call takes."""
    is_plain = isinstance(owner, nn.Module) or is_users_record(owner)
    if not is_plain or hasattr(type(owner), name):
        return
    is_computed = own_method(owner, "__getattr__") or own_method(owner, "__getattribute__")
    if not is_computed and not hasattr(owner, name):
        raise models_own(AttributeError(f"'{type(owner).__name__}' object has no attribute '{name}'"))


def _of_attribute(builtin: Callable[..., Any], owner: Any, name: str, *rest: Any) -> Any:
    if builtin is hasattr and (isinstance(owner, (Array, *SYMBOLIC)) or id(owner) in recording().origins.promoted):
        return _by_type(hasattr, owner, name)
    if builtin is getattr and rest and isinstance(getattr(type(owner), name, None), property):
        return _property_or(owner, getattr(type(owner), name).fget, *rest)
    if builtin is hasattr and isinstance(getattr(type(owner), name, None), property):
        return _has_property(owner, getattr(type(owner), name).fget)
    if (
        builtin is delattr
        and not isinstance(owner, type)
        and isinstance(getattr(type(owner), name, MISSING), CONSTANTS)
    ):
        raise refusal(f"deletes `{name}`, which its class has too. Assign the class's value.")
    if builtin is not hasattr and not rest:
        fail_if_unset(owner, name)
    if builtin is getattr and is_unwatched(owner, name):
        return as_unchanging(getattr(owner, name, *rest), OF_A_MODULE)
    return with_attribute(owner, name, lambda: builtin(owner, name, *rest))


FUNCTIONS: dict[Any, Callable[..., Any]] = {
    isinstance: partial(_by_type, isinstance),
    torch.is_tensor: partial(_by_type, torch.is_tensor),
    np.isscalar: partial(_by_type, np.isscalar),
    bin: lambda number: _Binary(number) if isinstance(number, SYMBOLIC) else bin(number),
    type: _type,
    id: _id,
    **{builtin: partial(_of_attribute, builtin) for builtin in (getattr, hasattr, delattr)},
    **{builtin: partial(formatted, builtin) for builtin in (str, repr, format, json.dumps, pprint.pformat)},
}
