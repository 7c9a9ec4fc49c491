"""What rewritten code calls in place of Python's own syntax."""

from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from deploykit.frontends.pytorch.capture import runs, sizes
from deploykit.frontends.pytorch.capture.branches import branch, choose, truth
from deploykit.frontends.pytorch.capture.calls import callee
from deploykit.frontends.pytorch.capture.constants import is_traced, leaves
from deploykit.frontends.pytorch.capture.loops import repeats, trips
from deploykit.frontends.pytorch.capture.recording import recording, refusal
from deploykit.frontends.pytorch.capture.runs import Slots, has_run, is_long, length_of
from deploykit.frontends.pytorch.capture.sizes import SYMBOLIC

__all__ = ["branch", "callee", "choose", "repeats", "trips"]


def returned(value: Any, scope: Any) -> Any:
    """A `return` from inside a loop or a `try`."""
    if any(construct.scope is scope for construct in recording().open):
        raise refusal("returns from inside a run-time loop or branch. Use `break`, and return after the loop.")
    return value


class _Indexed:
    def __init__(self, sequence: Any) -> None:
        self._sequence = sequence

    def __getitem__(self, index: Any) -> Any:
        index = _plain(index)
        return runs.indexed(self._sequence, index) if self._is_at_run_time(index) else self._sequence[index]

    def __setitem__(self, index: Any, item: Any) -> None:
        index = _plain(index)
        if self._is_at_run_time(index) and not isinstance(index, slice):
            runs.assign(self._sequence, index, item)
        else:
            self._sequence[index] = item

    def __delitem__(self, index: Any) -> None:
        del self._sequence[index]

    def _is_at_run_time(self, index: Any) -> bool:
        return has_run(self._sequence) or any(
            isinstance(part, torch.SymInt) or is_traced(part) for part in leaves(index)
        )


def indexable(subject: Any) -> Any:
    is_sequence = isinstance(subject, list | tuple | torch.nn.ModuleList | torch.nn.ParameterList)
    return _Indexed(subject) if is_sequence else subject


def _plain(index: Any) -> Any:
    return index.item() if isinstance(index, Tensor) else index


def repeated(items: list[Any], count: Any) -> Any:
    """`[item] * count`"""
    if len(items) == 1 and sizes.is_whole(count):
        length = recording().sizes.dim(count)
        if (items[0] is None or not isinstance(length, int)) and is_long(length):
            return [Slots(length, items[0]).run()]
    return items * count


def start_gathering() -> None:
    """A comprehension gathers its results in a list that a rolled loop can see."""
    recording().gathering.append([])


def gather_over(sequence: Any, scope: Any) -> Iterator[Any]:
    _gathered_ = recording().gathering[-1]
    return trips(sequence, lambda: (_gathered_, scope))


def gather(item: Any) -> None:
    recording().gathering[-1].append(item)


def gathered(*_: Any) -> list[Any]:
    return recording().gathering.pop()


def both(first: Callable[[], Any], *rest: Callable[[], Any]) -> Any:
    """`and`"""
    value = first()
    if not rest or (holds := truth(value)) is False:
        return value
    return both(*rest) if holds is True else choose(holds, lambda: truth(both(*rest)), lambda: False)


def either(first: Callable[[], Any], *rest: Callable[[], Any]) -> Any:
    """`or`"""
    value = first()
    if not rest or (holds := truth(value)) is True:
        return value
    if holds is False:
        return either(*rest)
    if sizes.is_whole(value):  # as in `length % hop or hop`
        return choose(holds, lambda: value, lambda: either(*rest))
    return choose(holds, lambda: True, lambda: truth(either(*rest)))


def negated(value: Any) -> Any:
    return torch.sym_not(truth(value))


def equal(a: Any, b: Any) -> Any:
    """Python would ask each pair of sizes in two shapes for a bool."""
    if not isinstance(a, tuple | list) or not isinstance(b, tuple | list) or isinstance(a, list) != isinstance(b, list):
        return a == b
    if has_run(a) != has_run(b) and not (a and b):
        return recording().sizes.number(length_of(a or b)) == 0
    if len(a) != len(b) or not any(isinstance(item, SYMBOLIC) for item in (*a, *b)):
        return len(a) == len(b) and a == b
    result = True
    for pair in zip(a, b, strict=True):
        result = sizes.both(result, truth(equal(*pair)))
    return result


def unequal(a: Any, b: Any) -> Any:
    return negated(equal(a, b)) if isinstance(a, tuple | list) and isinstance(b, tuple | list) else a != b
