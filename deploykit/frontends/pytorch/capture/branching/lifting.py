"""Whatever is done to a `Choice` is done to each of its cases, under a branch."""

import copy
import itertools
import math
import operator
from collections.abc import Callable, Iterator
from functools import partial, partialmethod
from typing import Any, NoReturn

import torch
from torch import Tensor, nn

from deploykit.frontends.pytorch.capture.branching.branches import choose, is_of_a_stand_in, models_own
from deploykit.frontends.pytorch.capture.tracing.conditions import truth
from deploykit.frontends.pytorch.capture.tracing.findings import Precaution
from deploykit.frontends.pytorch.capture.tracing.recording import recording, refusal, users_line
from deploykit.frontends.pytorch.capture.values.choices import (
    ARITHMETIC,
    COMPARISONS,
    Case,
    Choice,
    Undefined,
    cases_of,
    narrowed,
    refuse_unordered,
)
from deploykit.frontends.pytorch.internals import buffers_of
from deploykit.frontends.pytorch.tables import CONSTANTS, SEQUENCES, contents_of, fill, is_record_class, table_of
from deploykit.frontends.pytorch.variables import MISSING, like_tuple, may_be_missing

_MOST_TEXTS = 8  # that `+` may give. A history of letters has ever more, and each is a case of its own
_MOST_UNSURE_KEYS = 4
_MOST_CALLS = 128  # for all the cases of one call's arguments


def for_each_case(choice: Any, body: Callable[[Any], Any], forced: bool = False) -> Any:
    """The merged results. A placeholder, such as None, that the body cannot take makes the call fail."""

    def run(value: Any) -> Any:
        return _on_case(value, body, value)

    def first_of(cases: list[Case]) -> Any:
        (holds, value), *rest = cases
        return choose(holds, lambda: run(value), lambda: first_of(rest), forced) if rest else run(value)

    if not isinstance(choice, Choice):
        return body(choice)
    shapes = {str(x.shape) for x in choice._values() if isinstance(x, Tensor)}
    recording().suggest(Precaution.SIZES_APART, len(shapes) > 1)
    return first_of(choice._cases())


def _on_case(value: Any, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    try:
        return function(*args, **kwargs)
    except Exception as error:
        if _is_placeholder(value) and (value is None or not is_of_a_stand_in(error)):
            models_own(error)
        raise


def _on_tensor(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Nothing here may know that a test has ruled its size out, or that two caches grow in step. A misfit fails."""
    try:
        return function(*args, **kwargs)
    except (RuntimeError, AssertionError) as error:
        is_misfit = isinstance(error, RuntimeError) or "shape" in str(error)  # attention asserts that its inputs fit
        raise models_own(error) if is_misfit and not is_of_a_stand_in(error) else error from None


def lifted(function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """The call, with no Choice among its arguments."""
    return _lifted(function, (args, kwargs), (), itertools.count())


def lifted_through_lists(function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """Nor in the tuples and lists there, which the function must not change."""
    return _lifted(function, (args, kwargs), (tuple, list), itertools.count())


def _lifted(function: Callable[..., Any], arguments: Any, through: tuple[type, ...], calls: Iterator[int]) -> Any:
    args, kwargs = arguments
    if (choice := _first_choice((*args, *kwargs.values()), through)) is None:
        if next(calls) == _MOST_CALLS:
            raise refusal("takes many values whose kinds are only known at run time. Give each one kind throughout.")
        return function(*args, **kwargs)

    def call(value: Any) -> Any:
        given = [_replaced(x, choice, defined(value), through) for x in args]
        keys = {key: _replaced(x, choice, value, through) for key, x in kwargs.items()}
        # The call may fail under the branch of another choice.
        run = partial(_on_case, None, function) if value is None else function
        is_paired = _first_choice((*given, *keys.values()), through) is not None
        if isinstance(value, Tensor) and (is_paired or all(isinstance(size, int) for size in value.shape)):
            run = partial(_on_tensor, function)
        return _lifted(run, (given, keys), through, calls)

    return for_each_case(choice, call)


def lifted_throughout(function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """Nor anywhere in their containers and records, or among a module's buffers. Each is set to its cases in turn."""
    calls = itertools.count()

    def call(*args: Any, **kwargs: Any) -> Any:
        slots = (_slot_of_a_choice(x, set()) for x in (*args, *kwargs.values()))
        if (slot := next(filter(None, slots), None)) is None:
            return _lifted(function, (args, kwargs), (), calls)
        container, key, choice = slot

        def settled(value: Any) -> Any:
            contents = contents_of(container) or {}
            contents[key] = _replaced(contents[key], choice, value, (tuple,))
            fill(container, {key: item for key, item in contents.items() if item is not MISSING})
            return call(*args, **kwargs)

        with recording().scope(lambda: (args, kwargs)):  # no variable may hold the container
            return for_each_case(choice, settled)

    if not recording().has_choices:
        return function(*args, **kwargs)
    return _lifted(call, (args, kwargs), (tuple,), itertools.count())


def _slot_of_a_choice(value: Any, seen: set[int]) -> tuple[Any, Any, Choice] | None:
    if isinstance(value, nn.Module):
        holders = [(module, buffers_of(module)) for module in value.modules()]
    elif isinstance(value, tuple):
        holders = [(value, dict(enumerate(value)))]
    else:
        is_container = isinstance(value, (dict, *SEQUENCES)) or is_record_class(type(value))
        holders = [(value, contents_of(value) or {})] if is_container else []
    for holder, contents in (x for x in holders if id(x[0]) not in seen):
        seen.add(id(holder))
        for key, item in contents.items():
            if (choice := _first_choice([item], (tuple,))) is not None:
                return holder, key, choice
            if not isinstance(item, nn.Module) and (found := _slot_of_a_choice(item, seen)):
                return found
    return None


def defined(value: Any) -> Any:
    if value is MISSING:
        raise NameError("a variable that was never assigned is used")
    return value


def with_keys(container: Any, keys: list[Any] | None, body: Callable[[], Any]) -> Any:
    """Run the body with each of those keys, or all, surely set or surely unset."""
    if keys is None:
        refuse_unordered(container)
    if not recording().has_choices:
        return body()
    table: Any = container if isinstance(container, dict) else table_of(container) or {}
    kind = dict if isinstance(table, dict) else type(table)  # a subclass's own methods would lead back here
    unsure = [key for key in (kind.keys(table) if keys is None else keys) if may_be_missing(kind.get(table, key))]
    if not unsure:
        return body()
    if len(unsure) > _MOST_UNSURE_KEYS:
        raise refusal("goes through a dict whose keys are only known at run time. Give it all its keys at the start.")

    def settled(value: Any) -> Any:
        contents = {key: value if key == unsure[0] else item for key, item in table.items()}
        fill(container, {key: item for key, item in contents.items() if item is not MISSING})
        try:
            return with_keys(container, unsure[1:], body)
        except (KeyError, AttributeError) as error:
            raise models_own(error) from None

    return for_each_case(table[unsure[0]], settled)


def with_attribute(owner: Any, name: str, body: Callable[[], Any]) -> Any:
    """The same for an attribute, which may be its class's, or a key under `__getattr__ = dict.get`."""
    if isinstance(owner, dict) and hasattr(type(owner), "__getattr__"):
        body = partial(with_keys, owner, [name], body)
    own = getattr(owner, "__dict__", owner) if isinstance(owner, (dict, *SEQUENCES)) else owner
    return with_keys(own, [name], lambda: with_keys(type(owner), [name], body))


def has_unsure_keys(table: dict[Any, Any]) -> bool:
    return recording().has_choices and any(map(may_be_missing, table.values()))


def as_one_tensor(value: Any) -> Any:
    """For where a Choice among tensors can be put off no longer."""
    return for_each_case(value, defined, forced=True)


def with_zeros_for_none(state: Any) -> Any:
    """The state of one of PyTorch's recurrent layers, to which None means zeros."""
    cases = narrowed(state)._cases() if isinstance(narrowed(state), Choice) else []
    others = [value for _, value in cases if value is not None]
    parts = others[0] if len(others) == 1 and isinstance(others[0], tuple | list) else others
    if len(others) != 1 or not all(isinstance(part, Tensor) for part in parts):
        return state

    def zeros() -> Any:
        made = [torch.zeros(part.shape, dtype=part.dtype) for part in parts]
        return made[0] if parts is others else tuple(made)

    return for_each_case(state, lambda value: zeros() if value is None else value if parts is others else tuple(value))


def _is_placeholder(value: Any) -> bool:
    if isinstance(value, Tensor):
        return recording().constants.is_known(value)
    return (
        value is MISSING or isinstance(value, CONSTANTS) or (isinstance(value, (tuple, dict, *SEQUENCES)) and not value)
    )


def _first_choice(tree: Any, through: tuple[type, ...]) -> Choice | None:
    for item in tree:
        item = _bounds(item) if through else item
        found = _first_choice(item, through) if isinstance(item, through) else item
        if isinstance(found, Choice):
            return found
    return None


def _bounds(value: Any) -> Any:
    return (value.start, value.stop, value.step) if isinstance(value, slice) else value


def _replaced(tree: Any, choice: Choice, value: Any, through: tuple[type, ...]) -> Any:
    if through and isinstance(tree, slice):
        return slice(*_replaced(_bounds(tree), choice, value, through))
    if not isinstance(tree, through) or _first_choice(tree, through) is None:
        return value if tree is choice else tree
    items = [_replaced(item, choice, value, through) for item in tree]  # type: ignore[attr-defined]
    return like_tuple(tree, items) if isinstance(tree, tuple) else items


def _operator(self: Any, function: Callable[..., Any], *others: Any) -> Any:
    if function in (operator.add, operator.iadd):
        counts = [sum(isinstance(value, str) for _, value in cases_of(each)) for each in (self, *others)]
        if math.prod(counts) > _MOST_TEXTS:
            return Undefined(f"text that {users_line()} joins in many ways. Keep its parts in a `deque(maxlen=n)`.")
    return lifted(function, self, *others)


def _reflected(self: Choice, function: Callable[..., Any], other: Any) -> Any:
    return _operator(other, function, self)


def _attribute(self: Choice, name: str) -> Any:
    if name.startswith("__"):  # what a library asks of any object
        raise AttributeError(name)
    return lifted(getattr, self, name)


def _plain(self: Any, function: Callable[..., Any]) -> Any:
    """Where Python itself needs one value, and no branch can be made around it."""
    if isinstance(value := truth(self) if function is bool else narrowed(self), Choice | torch.SymBool):
        _refuse(self)
    return function(value)


def _refuse(self: Choice, *_: Any) -> NoReturn:
    raise refusal(
        f"needs one plain value, where it has {self!r}, as a run-time branch decides. Test it with `if` first."
    )


def _torch_function(cls: type, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
    return lifted_through_lists(function, *args, **kwargs or {})


_MEMBERS: dict[str, Any] = {
    **{name: partialmethod(_operator, getattr(operator, f"__{name}__")) for name in (*ARITHMETIC, *COMPARISONS)},
    **{f"i{name}": partialmethod(_operator, getattr(operator, f"__i{name}__")) for name in ARITHMETIC},
    **{f"r{name}": partialmethod(_reflected, getattr(operator, f"__{name}__")) for name in ARITHMETIC},
    **{name: partialmethod(_operator, getattr(operator, name)) for name in ("neg", "abs", "invert")},
    **{plain.__name__: partialmethod(_plain, plain) for plain in (bool, hash, len, int, float, str, operator.index)},
    "iter": lambda self: _plain(lifted(tuple, self), iter),
    "setattr": partialmethod(_operator, setattr),
    "getattr": _attribute,
    "deepcopy": lambda self, memo: Choice([(holds, copy.deepcopy(x, memo)) for holds, x in self._cases()]),
    "torch_function": classmethod(_torch_function),
    **dict.fromkeys(["call", "contains", "format", "getitem", "setitem", "enter"], _refuse),
}
for _name, _member in _MEMBERS.items():
    setattr(Choice, f"__{_name}__", _member)
