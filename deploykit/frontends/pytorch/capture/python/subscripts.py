"""`subject[index]`, of Python's own containers."""

import operator
from collections import deque
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from deploykit.frontends.pytorch.capture.branching.branches import models_own, raise_unless
from deploykit.frontends.pytorch.capture.branching.lifting import lifted, lifted_through_lists, with_keys
from deploykit.frontends.pytorch.capture.python import keys, lists
from deploykit.frontends.pytorch.capture.python.arrays import Array, from_numpy, refuse_write, unwrapped
from deploykit.frontends.pytorch.capture.python.changing import item_to_change
from deploykit.frontends.pytorch.capture.python.objects import is_made_anew, is_run_time, own_method
from deploykit.frontends.pytorch.capture.rewriting.following import call
from deploykit.frontends.pytorch.capture.tracing.constants import leaves
from deploykit.frontends.pytorch.capture.tracing.recording import recording, refusal
from deploykit.frontends.pytorch.capture.values.choices import Choice, cases_of
from deploykit.frontends.pytorch.capture.values.symbolic_lists import is_symbolic
from deploykit.frontends.pytorch.capture.values.trees import is_users_record
from deploykit.frontends.pytorch.internals import is_traced
from deploykit.frontends.pytorch.tables import CONSTANTS, SEQUENCES
from deploykit.frontends.pytorch.variables import SYMBOLIC, is_same

INDEXED = (tuple, *SEQUENCES, nn.ModuleList, nn.ParameterList)
_KEYED = (dict, nn.ModuleDict, nn.ParameterDict)


class _Subscripted:
    def __init__(self, subject: Any, item_at: Callable[[Any, Any], Any] = lists.indexed) -> None:
        self._subject, self._item_at = subject, item_at

    def __getitem__(self, index: Any) -> Any:
        return lifted(_subscript, self._subject, index, operator.getitem, self._item_at)

    def __setitem__(self, index: Any, item: Any) -> None:
        lifted(_subscript, self._subject, index, operator.setitem, lists.assign, [extended(item)])
        recording().check_copies()

    def __delitem__(self, index: Any) -> None:
        lifted(_subscript, self._subject, index, operator.delitem, lists.delete)


def _subscript(subject: Any, index: Any, native: Any, symbolic: Any, items: Any = ()) -> Any:
    if isinstance(index, slice) and any(isinstance(bound, Choice) for bound in leaves(index)):
        return lifted_through_lists(lambda index: _subscript(subject, index, native, symbolic, items), index)
    if own := own_method(subject, f"__{native.__name__}__"):
        return call(own, index, *items)
    if isinstance(subject, _KEYED):
        if items and "__builtins__" in subject:
            raise refusal("assigns a variable through `globals()`. Declare it with `global`.")
        if is_users_record(index) and is_made_anew(index) and type(index).__hash__ is object.__hash__:
            raise refusal("looks up an object by its identity, which a branch or a call decides. Use a name for it.")
        key = keys.plain(index, subject, may_add=bool(items) or keys.makes_values(subject))
        return lifted(_at_key, subject, key, native, items)
    if isinstance(subject, np.ndarray) and is_run_time((leaves(index), items)):
        if items:
            refuse_write()
        return Array(from_numpy(subject))[index]
    if isinstance(subject, str) and is_run_time(index):
        subject = tuple(subject)
    if isinstance(subject, INDEXED):
        index = unwrapped(index).item() if isinstance(index, Tensor | Array) else index
        if is_symbolic(subject) or any(isinstance(part, SYMBOLIC) or is_traced(part) for part in leaves(index)):
            return symbolic(subject, index * 1 if isinstance(index, torch.SymBool) else index, *items)
        if isinstance(index, int) and isinstance(subject, (tuple, *SEQUENCES)):
            raise_unless(-len(subject) <= index < len(subject), IndexError("index out of range"))
    return native(subject, index, *items)


def _at_key(table: Any, key: Any, native: Any, items: Any) -> Any:
    """Where a key is set again, its place depends on whether it was there."""
    is_last = bool(items) and isinstance(table, dict) and is_same(key, next(reversed(table), key))
    if type(table) is dict and not items and isinstance(key, CONSTANTS) and key not in table:
        raise models_own(KeyError(key))
    return with_keys(table, [] if is_last else [key], lambda: native(table, key, *items))


def indexable(subject: Any) -> Any:
    return _Subscripted(subject) if isinstance(subject, (Choice, str, np.ndarray, *INDEXED, *_KEYED)) else subject


def with_changing_items(subject: Any) -> Any:
    return _Subscripted(subject, item_to_change) if isinstance(subject, (Choice, *SEQUENCES)) else indexable(subject)


def extended(value: Any) -> Any:
    """What `+`, `+=` or `*` gave. They take a deque's run for one item, and so overfill it."""
    if any(isinstance(each, deque) and is_symbolic(each) for _, each in cases_of(value)):
        lifted(lists.METHODS["extend"], value, [])
    return value
