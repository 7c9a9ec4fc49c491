"""What a variable holds when branches, iterations or calls leave it in different ways, and no tensor can say which."""

import copy
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from types import FunctionType
from typing import Any, NoReturn

import numpy as np
import torch

from deploykit.frontends.pytorch.capture.tracing.conditions import truth
from deploykit.frontends.pytorch.capture.tracing.findings import Precaution, RestartCapture
from deploykit.frontends.pytorch.capture.tracing.recording import described, recording, refusal, users_line
from deploykit.frontends.pytorch.capture.tracing.sizes import WIDEST, both, either
from deploykit.frontends.pytorch.internals import is_traced
from deploykit.frontends.pytorch.tables import CONSTANTS, SEQUENCES, fill, made_with
from deploykit.frontends.pytorch.variables import MISSING, SYMBOLIC, Snapshot, StandIn, is_same, is_stretch, like_tuple

Case = tuple[Any, Any]  # a bool or a SymBool, and the value where that holds
UNUSED = object()  # in a variable that nothing reads before it is assigned
MOST_CASES = 32
_DEEPEST = 16  # containers within containers
ARITHMETIC = (
    "add",
    "sub",
    "mul",
    "truediv",
    "floordiv",
    "mod",
    "pow",
    "matmul",
    "and",
    "or",
    "xor",
    "lshift",
    "rshift",
)
PROTOCOLS = ("bool", "call", "contains", "float", "getitem", "hash", "index", "int", "iter", "len", "setitem")
COMPARISONS = ("eq", "ne", "lt", "le", "gt", "ge")


class Choice(StandIn):
    """One of a few Python values. Just one of their conditions holds. `lifting` gives it Python's operators."""

    _all: list[Case]

    def __init__(self, cases: list[Case]) -> None:
        vars(self)["_all"] = cases
        recording().has_choices = True

    def _cases(self) -> list[Case]:
        """Those that can be, where the code now runs."""
        found = [(truth(holds), value) for holds, value in self._all]
        possible = [case for case in found if case[0] is True] or [case for case in found if case[0] is not False]
        return possible if len(possible) > 1 else [(True, (possible or found)[0][1])]

    def _values(self) -> list[Any]:
        return [value for _, value in self._all]

    def _parts(self) -> Iterable[Any]:
        is_plain = all(isinstance(value, (torch.Tensor, *CONSTANTS)) for value in self._values())
        return () if is_plain else [value for _, value in self._cases()]

    def __repr__(self) -> str:
        return " or ".join(dict.fromkeys(described(value) for _, value in self._all))


class Undefined(StandIn):
    """A value that no graph can hold. That matters only if it is used, and arithmetic passes it on."""

    def __init__(self, reason: str, first_use: str = "") -> None:
        self._reason, self._first_use = reason, first_use

    def _refuse(self, *_: Any, **__: Any) -> NoReturn:
        raise refusal(f"uses {self._reason}", self._first_use)

    def _passed_on(self, *_: Any) -> "Undefined":
        return Undefined(self._reason, self._first_use or users_line())

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):  # what a library asks of any object
            raise AttributeError(name)
        self._refuse()

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> NoReturn:
        refuse_undefined([args, kwargs])
        raise TypeError(function)

    _cases = _refuse
    __array_ufunc__ = None  # so that numpy leaves an operator to this


for _name in (*PROTOCOLS, *COMPARISONS, "format", "str"):
    setattr(Undefined, f"__{_name}__", Undefined._refuse)
for _name in (*ARITHMETIC, *(f"r{name}" for name in ARITHMETIC), "neg", "abs"):
    setattr(Undefined, f"__{_name}__", lambda self, *_: self._passed_on())


def refuse_undefined(tree: Any) -> None:
    if isinstance(tree, Undefined):
        tree._refuse()
    if isinstance(tree, tuple | list | dict):
        for item in tree.values() if isinstance(tree, dict) else tree:
            refuse_undefined(item)


def cases_of(value: Any) -> list[Case]:
    return value._cases() if isinstance(value, Choice) else [(True, value)]


def one_of(cases: Iterable[Case]) -> Any:
    """The value itself if there is only one."""
    distinct: list[Case] = []
    for holds, value in ((both(outer, inner), x) for outer, each in cases for inner, x in cases_of(each)):
        place = next((n for n, (_, other) in enumerate(distinct) if are_same(value, other)), None)
        if place is not None:
            distinct[place] = either(distinct[place][0], holds), value
        elif holds is not False:
            distinct.append((holds, value))
    if len(distinct) > MOST_CASES:
        return Undefined(f"a variable with over {MOST_CASES} possible values. Keep a number or a tensor in it.")
    return distinct[0][1] if len(distinct) == 1 else Choice(distinct)


def narrowed(value: Any) -> Any:
    """With only the cases that can be, where the code now runs."""
    return one_of(value._cases()) if isinstance(value, Choice) else value


@dataclass(frozen=True, eq=False)
class Composite:
    """A container as it was at one moment, which is to be copied. Any other mutable object goes by its identity."""

    like: Any
    items: dict[Any, Any]
    is_shared: bool = False  # whether the original had other names

    @property
    def is_sequence(self) -> bool:
        """Whether its length may vary."""
        return isinstance(self.like, SEQUENCES) or type(self.like) is tuple or any(map(is_stretch, self.items.values()))

    def is_like(self, other: Any) -> bool:
        return type(self.like) is type(other) and (not isinstance(other, deque) or self.like.maxlen == other.maxlen)

    def __repr__(self) -> str:
        return described(self.like)


def tree_of(value: Any, snapshot: Snapshot, is_new: Callable[[Any], bool] = lambda _: False, depth: int = 0) -> Any:
    """The value with a `Composite` for each tuple, and for each container that has one name only or `is_new`."""
    recording().suggest(Precaution.ARRAYS_AS_TENSORS, isinstance(value, np.number | np.ndarray))
    if isinstance(value, int) and not -WIDEST <= value < WIDEST:
        return Undefined("an integer that needs over 64 bits. Use `math.inf` in place of `sys.maxsize`.")
    if isinstance(value, Choice):
        return one_of((holds, tree_of(each, snapshot, is_new, depth)) for holds, each in value._cases())
    if isinstance(value, slice):
        return Composite(value, {name: tree_of(getattr(value, name), snapshot) for name in ("start", "stop", "step")})
    if isinstance(value, FunctionType) and any(isinstance(x, SYMBOLIC) for x in value.__defaults__ or ()):
        return Undefined("a function that a branch, a loop or a call has given a run-time default. Keep the number.")
    is_shared = snapshot.is_container(value) and not snapshot.is_owned(value)
    if not (isinstance(value, tuple) or snapshot.is_owned(value) or (is_shared and is_new(value))):
        return value
    if depth > _DEEPEST:
        return Undefined(f"containers that are nested over {_DEEPEST} deep. Keep their tensors in a flat list.")
    contents, is_shared = snapshot.contents_of(value) or {}, is_shared or recording().is_copy(value)
    return Composite(value, {key: tree_of(x, snapshot, is_new, depth + 1) for key, x in contents.items()}, is_shared)


def built(tree: Any) -> Any:
    """With new containers."""
    if isinstance(tree, Choice):
        return Choice([(holds, built(value)) for holds, value in tree._all])
    if not isinstance(tree, Composite):
        return tree
    items = {key: built(item) for key, item in tree.items.items() if item is not MISSING}
    if isinstance(tree.like, slice):
        return slice(items["start"], items["stop"], items["step"])
    if isinstance(tree.like, tuple):
        return like_tuple(tree.like, items.values())
    if isinstance(tree.like, (dict, *SEQUENCES)):
        fill(container := copy.copy(tree.like), items)
    else:
        container = made_with(type(tree.like), items)
    if tree.is_shared:
        recording().note_copy(container, "changes what a list or another variable may hold too. Give each a copy.")
    return container


def originals_in(tree: Any) -> Iterator[Any]:
    """The containers that `built` makes anew."""
    for each in tree._values() if isinstance(tree, Choice) else [tree]:
        if isinstance(each, Composite):
            yield from [] if isinstance(each.like, tuple | slice) else [each.like]
            yield from (original for item in each.items.values() for original in originals_in(item))


def are_same(a: Any, b: Any) -> bool:
    """Of trees."""
    if not isinstance(a, Composite) or not isinstance(b, Composite):
        return is_same(a, b)
    is_alike = a.is_like(b.like) and a.items.keys() == b.items.keys()
    if is_alike and isinstance(a.like, dict):
        note_order(a.like, a.items, b.items)
    return is_alike and all(are_same(item, b.items[key]) for key, item in a.items.items())


def note_order(like: Any, one: dict[Any, Any], other: dict[Any, Any]) -> None:
    """One dict will stand for both. Keys that they have in different orders must not be gone through."""
    pairs = zip([key for key in one if key in other], [key for key in other if key in one], strict=True)
    known = recording().findings.unordered_keys
    if not (moved := {(type(like), key) for key, theirs in pairs if key != theirs}) <= known:
        known |= moved
        raise RestartCapture


def is_unordered(table: Any) -> bool:
    known = recording().findings.unordered_keys
    return isinstance(table, dict) and sum((type(table), key) in known for key in table) > 1


def refuse_unordered(table: Any) -> None:
    if is_unordered(table):
        raise refusal("goes through a dict whose order is only known at run time. Give it all its keys at the start.")


def _has_a_tensor_on_it(value: Any, snapshot: Snapshot) -> bool:
    """As `torch.from_numpy` makes one."""
    if not isinstance(value, np.ndarray):
        return False
    tensors = [x for _, x in snapshot.tensors() if not is_traced(x) and x.layout == torch.strided]
    start, end = np.lib.array_utils.byte_bounds(value)
    return any(start <= at < end for at in recording().constants.outside(lambda: [x.data_ptr() for x in tensors]))


def give_up_altered(before: Snapshot, after: Snapshot, line: str) -> bool:
    """Whether an object without slots has changed, such as a numpy array.

    Each variable that holds it is then undefined.
    """
    for module in before.rewired(after):
        raise refusal(f"changes the hooks or the `forward` of {described(module)}. Keep a flag, and test it.", line)
    for pair in before.dicts_in(after):
        note_order(*pair)
    altered = before.altered(after)
    for value in altered:
        recording().suggest(Precaution.ARRAYS_AS_TENSORS, isinstance(value, np.ndarray))
        name, slots = before.name((id(value),)), after.holders[id(value)]
        reason = (
            f"`{name}`, {described(value)} that changes in {line or 'the call'}. "
            "Keep what changes in a tensor, a number or a list of them."
        )
        if None in slots or not before.can_restore(value) or _has_a_tensor_on_it(value, before):
            raise refusal(f"uses {reason}")
        before.restore([id(value)])
        for slot in slots:
            after.put(slot or (), Undefined(reason))
    return bool(altered)
