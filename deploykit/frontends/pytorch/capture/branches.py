"""An `if` on a run-time size or a tensor's value. Both sides run, and what they leave different is merged."""

from collections.abc import Callable
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map

from deploykit.frontends.pytorch.capture.lost import Lost
from deploykit.frontends.pytorch.capture.recording import NUMBERS, as_tensor, form, recording, users_line
from deploykit.frontends.pytorch.capture.runs import Run, has_run, length_of, stacked
from deploykit.frontends.pytorch.capture.sizes import SYMBOLIC, both, either, is_whole
from deploykit.frontends.pytorch.capture.windows import view
from deploykit.frontends.pytorch.events import Branch, Handle, Merged, Region, Window
from deploykit.frontends.pytorch.variables import Path, Snapshot, Variables, is_same, is_under
from deploykit.symbolic import dims

UNUSED = object()  # TorchScript's value for a variable that this side leaves unread


def truth(value: Any) -> Any:
    """A bool if it is known now, or else a SymBool."""
    sizes = recording().sizes
    if isinstance(value, Tensor):
        value = (value if value.dtype == torch.bool else value != 0).item()
    elif has_run(value):
        value = sizes.number(length_of(value)) > 0
    if isinstance(value, torch.SymInt | torch.SymFloat):
        value = value != 0
    if not isinstance(value, torch.SymBool):
        return bool(value)
    condition = sizes.dim(value)
    for construct in recording().open:
        condition = construct.narrowed(condition)
    return bool(condition) if isinstance(condition, int) else value


class Decided:
    def __init__(self, taken: bool) -> None:
        self._taken = taken

    def then(self) -> bool:
        return self._taken

    def otherwise(self) -> bool:
        return not self._taken

    def merge(self) -> None:
        pass


class Traced:
    """Call `then`, `otherwise` and `merge` in turn, and run a side after each of the first two."""

    def __init__(self, condition: torch.SymBool, scope: Any) -> None:
        self.scope, self.line, self._condition = scope, users_line(), condition
        self._recording, self._variables = recording(), Variables(recording().modules, scope)
        self._event = Branch(self._recording.send(condition))
        self._outer, self._assumed = self._recording.region, self._recording.sizes.assumed
        self._outer_symbols = self._recording.sizes.free
        self._before = self._then = self._variables.snapshot()

    def narrowed(self, condition: dims.Dim) -> dims.Dim:
        return condition

    def then(self) -> bool:
        self._recording.open.append(self)
        self._enter(self._event.then, self._condition.node.expr)
        return True

    def otherwise(self) -> bool:
        self._then = self._variables.snapshot()
        self._before.restore()
        self._enter(self._event.otherwise, ~self._condition.node.expr)
        return True

    def merge(self) -> None:
        then, otherwise = self._then, self._variables.snapshot()
        self._recording.region, self._recording.sizes.assumed = self._outer, self._assumed
        self._recording.open.remove(self)
        self._recording.mark(self._event)
        settled: set[Path] = set()
        for path in [*then.containers, *then.leaves, *otherwise.containers, *otherwise.leaves]:
            if path in settled or is_under(path, settled) or _are_alike(path, then, otherwise):
                continue
            settled.add(path)
            self._variables.put(path, self._merged_at(path, then, otherwise))

    def _enter(self, region: Region, condition: Any) -> None:
        sizes = self._recording.sizes
        sizes.assumed = self._assumed
        self._recording.region, sizes.assumed = region, self._assumed + (sizes.margins(condition) or [])

    def _merged_at(self, path: Path, then: Snapshot, otherwise: Snapshot) -> Any:
        name = self._variables.name(path).replace("_result_", "the result")
        a, b = then.items(path), otherwise.items(path)
        if a is not None and b is not None and all(map(is_same, a, b)):
            # In place, since the caller may hold the list.
            otherwise[path][:] = self._lengthened(a, b)
            return otherwise[path]
        if path in then and path in otherwise and (merged := self._merged(then[path], otherwise[path])) is not None:
            return merged
        sides = " and ".join(_described(side, path) for side in (then, otherwise))
        return Lost(
            f"`{name}`, which the two sides of {self.line} leave as {sides}. "
            "Give it a tensor of one rank and type on both sides, such as zeros in place of None."
        )

    def _merged(self, a: Any, b: Any) -> Any:
        if a is UNUSED or b is UNUSED:
            return self._with_unused(a, b)
        if all(isinstance(x, bool | torch.SymBool) and self._is_outer(x) for x in (a, b)):
            return either(both(self._condition, a), both(torch.sym_not(self._condition), b))
        if all(is_whole(x) and self._is_outer(x) for x in (a, b)):
            return self._size(a, b)
        if not isinstance(a, (Tensor, *NUMBERS)) or not isinstance(b, (Tensor, *NUMBERS)):
            return None
        (one, a_type), (other, b_type) = form(a), form(b)
        if len(one) != len(other):
            return None
        sizes, dtype = self._recording.sizes, torch.promote_types(a_type, b_type)
        shape = [m if sizes.dim(m) == sizes.dim(n) else self._size(m, n) for m, n in zip(one, other, strict=True)]
        handle = self._either(lambda: as_tensor(a).to(dtype), lambda: as_tensor(b).to(dtype))
        result = self._recording.receive(handle, (shape, dtype))
        return result if isinstance(a, Tensor) or isinstance(b, Tensor) else result.item()

    def _with_unused(self, a: Any, b: Any) -> Any:
        def merged(value: Any) -> Any:
            if not isinstance(value, Tensor):
                return value

            def zeros() -> Tensor:
                return value.new_zeros(value.shape)

            sides = (zeros, lambda: value) if a is UNUSED else (lambda: value, zeros)
            return self._recording.receive(self._either(*sides), form(value))

        return tree_map(merged, b if a is UNUSED else a)

    def _size(self, m: Any, n: Any) -> Any:
        sizes = self._recording.sizes
        a, b = sizes.dim(m), sizes.dim(n)
        if self._is_outer(m) and self._is_outer(n):
            with suppress(KeyError):  # a comparison of floats is no integer of PyTorch's
                return sizes.number(sizes.either(self._condition, a, b))
        if min(dims.low(a), dims.low(b)) <= -dims.UNBOUNDED:
            return self._recording.receive(self._either(lambda: m, lambda: n), ((), torch.int64)).item()
        return self._recording.receive_size(
            self._either(lambda: m, lambda: n), max(min(dims.low(a), dims.low(b)), 0), dims.most(a, b)
        )

    def _is_outer(self, number: Any) -> bool:
        """Whether it is known outside the branch."""
        return not isinstance(number, SYMBOLIC) or number.node.expr.free_symbols <= self._outer_symbols

    def _lengthened(self, a: list[Any], b: list[Any]) -> list[Any]:
        """One side has appended to a list. Those items are a run, which is empty if the other side was taken."""
        common = min(len(a), len(b))
        extra, region = (a[common:], self._event.then) if len(a) > common else (b[common:], self._event.otherwise)
        with self._recording.inside(region):
            stack = stacked(extra)
        stack = self._with_unused(stack, UNUSED) if len(a) > common else self._with_unused(UNUSED, stack)
        sizes = self._recording.sizes
        length = sizes.dim(self._size(*(sizes.number(length_of(side[common:])) for side in (a, b))))
        as_numbers = isinstance(extra[0], NUMBERS)

        def at(index: dims.Dim) -> Any:
            row = tree_map(lambda x: view(x, Window(0, index)), stack)
            return row.item() if as_numbers else row

        return [*a[:common], Run(length_of(extra), at, lambda: stack).part(Window(0, 0, length))]

    def _either(self, then: Callable[[], Any], otherwise: Callable[[], Any]) -> Handle:
        handles = []
        for region, make in ((self._event.then, then), (self._event.otherwise, otherwise)):
            with self._recording.inside(region):
                handles.append(self._recording.send(make()))
        self._event.merged.append(Merged(handles[0], handles[1], result := Handle()))
        return result


def branch(test: Any, scope: Any, then_raises: bool = False, otherwise_raises: bool = False) -> Decided | Traced:
    """A side that only raises an error is a check of the inputs, and is left out of the model."""
    condition = truth(test)
    if isinstance(condition, bool):
        return Decided(condition)
    return Decided(otherwise_raises) if then_raises or otherwise_raises else Traced(condition, scope)


def choose(test: Any, then: Callable[[], Any], otherwise: Callable[[], Any]) -> Any:
    """`then() if test else otherwise()`"""
    value = None
    sides = branch(test, lambda: value)
    if sides.then():
        value = then()
    if sides.otherwise():
        value = otherwise()
    sides.merge()
    return value


def _are_alike(path: Path, then: Snapshot, otherwise: Snapshot) -> bool:
    """A leaf that is the same, or containers that can be merged item by item."""
    if path in then.leaves and path in otherwise.leaves:
        return is_same(then[path], otherwise[path])
    if path not in then.containers or path not in otherwise.containers:
        return False
    (a, one), (b, other) = then.containers[path], otherwise.containers[path]
    return one.keys() == other.keys() or (a is b and not isinstance(a, list))


def _described(side: Snapshot, path: Path) -> str:
    if path not in side:
        return "undefined"
    value = side[path]
    return (
        f"a tensor of rank {value.dim()}"
        if isinstance(value, Tensor)
        else "None"
        if value is None
        else f"a {type(value).__name__}"
    )
