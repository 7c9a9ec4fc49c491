"""Tensors as functions from indices to expressions.

Nothing here computes or copies. Moving data only changes an index, and element-wise work only grows an expression,
so all of it fuses into the kernel that finally reads the tensor.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from deploykit.compiler.ir.evaluate import evaluate
from deploykit.compiler.ir.expr import Apply, Buffer, Const, Expr, cast, guard, load, substitute
from deploykit.errors import DeploykitError
from deploykit.symbolic import dims
from deploykit.symbolic.dims import Atom, Dim, Symbol, high, product
from deploykit.symbolic.sizes import Shape

MOST_FOLDED_ELEMENTS = 1 << 28


def axis_over(extent: Dim) -> Dim:
    return 0 if extent == 1 else Symbol(0, extent - 1)


def flatten(index: Sequence[Dim], shape: Sequence[Dim]) -> Dim:
    flat: Dim = 0
    for position, extent in zip(index, shape, strict=True):
        flat = flat * extent + position
    return flat


def unflatten(flat: Dim, shape: Sequence[Dim]) -> list[Dim]:
    coarse = [flat // product(shape[axis + 1 :]) for axis in range(len(shape))]
    return [
        0 if extent == 1 else coarse[axis] - (coarse[axis - 1] * extent if product(shape[:axis]) != 1 else 0)
        for axis, extent in enumerate(shape)
    ]


def replaced(items: Sequence[Dim], axis: int, *new: Dim) -> Shape:
    return (*items[:axis], *new, *items[axis + 1 :])


@dataclass(frozen=True)
class LazyTensor:
    shape: Shape
    axes: Shape  # the symbols that `value` is written in; 0 for an axis of one element
    value: Expr

    @staticmethod
    def of(shape: Sequence[Dim], element: Callable[[Shape], Expr]) -> LazyTensor:
        axes = tuple(map(axis_over, shape))
        return LazyTensor(tuple(shape), axes, element(axes))

    @staticmethod
    def over(buffer: Buffer, shape: Sequence[Dim]) -> LazyTensor:
        return LazyTensor.of(shape, lambda index: load(buffer, flatten(index, shape)))

    @staticmethod
    def full(shape: Sequence[Dim], value: Expr) -> LazyTensor:
        return LazyTensor.of(shape, lambda _: value)

    @staticmethod
    def constant(array: np.ndarray) -> LazyTensor:
        data = np.ascontiguousarray(array).ravel()
        if data.size and data[0] == data[-1] and (data == data[0]).all():
            return LazyTensor.full(array.shape, Const(data[0], data.dtype.name))
        return LazyTensor.over(Buffer(data.dtype.name, data.size, data), array.shape)

    @staticmethod
    def vector(items: Sequence[Expr], dtype: str) -> LazyTensor:
        constants = [item.value for item in items if isinstance(item, Const)]
        if len(constants) == len(items):
            return LazyTensor.constant(np.array(constants, dtype))
        return concatenate([LazyTensor.full([1], item) for item in items], 0)

    @property
    def dtype(self) -> str:
        return self.value.dtype

    @property
    def rank(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> Dim:
        return product(self.shape)

    @property
    def computes(self) -> bool:
        """Whether reading an element twice repeats arithmetic."""
        return any(isinstance(node, Apply) for node in self.value.nodes())

    @cached_property
    def reads_data(self) -> bool:
        return any(read.buffer.data is None for read in self.value.loads())

    @cached_property
    def is_constant(self) -> bool:
        symbols = {atom for atom in self.value.atoms if isinstance(atom, Symbol)}
        return isinstance(self.size, int) and symbols <= set(self.axes) and not self.reads_data

    def numpy(self) -> np.ndarray:
        """The elements of a constant."""
        shape = [high(extent) for extent in self.shape]
        if high(self.size) > MOST_FOLDED_ELEMENTS:
            raise DeploykitError(f"a constant of shape {shape} is past the limit of {MOST_FOLDED_ELEMENTS:,} elements")
        grids = zip(self.axes, np.indices(shape, sparse=True), strict=True)
        return np.broadcast_to(evaluate(self.value, {a: grid for a, grid in grids if isinstance(a, Atom)}), shape)

    def at(self, index: Sequence[Dim]) -> Expr:
        pairs = zip(self.axes, index, strict=True)
        return substitute(self.value, {axis: i for axis, i in pairs if isinstance(axis, Atom) and axis != i})

    def items(self) -> list[Expr]:
        return [self.at(index) for index in np.ndindex(*map(high, self.shape))]

    def map(self, function: Callable[[Expr], Expr]) -> LazyTensor:
        return LazyTensor(self.shape, self.axes, function(self.value))

    def cast(self, dtype: str) -> LazyTensor:
        return self.map(lambda x: cast(x, dtype))

    def transpose(self, order: Sequence[int]) -> LazyTensor:
        return LazyTensor(tuple(self.shape[a] for a in order), tuple(self.axes[a] for a in order), self.value)

    def move_axis(self, source: int, destination: int) -> LazyTensor:
        order = [axis for axis in range(self.rank) if axis != source % self.rank]
        order.insert(destination % self.rank, source % self.rank)
        return self.transpose(order)

    def reshape(self, shape: Sequence[Dim]) -> LazyTensor:
        if [n for n in shape if n != 1] == [n for n in self.shape if n != 1]:
            symbols = (axis for axis in self.axes if axis != 0)
            return LazyTensor(tuple(shape), tuple(0 if n == 1 else next(symbols) for n in shape), self.value)
        return LazyTensor.of(shape, lambda index: self.at(unflatten(flatten(index, shape), self.shape)))

    def broadcast(self, shape: Sequence[Dim]) -> LazyTensor:
        return LazyTensor.of(shape, self.broadcast_at)

    def broadcast_at(self, index: Sequence[Dim]) -> Expr:
        return self.at(index[len(index) - self.rank :])

    def distinct(self) -> LazyTensor:
        """With one element of each axis that only repeats."""
        pairs = zip(self.axes, self.shape, strict=True)
        return LazyTensor.of([n if axis in self.value.atoms or dims.low(n) < 1 else 1 for axis, n in pairs], self.at)

    def along(self, axis: int, extent: Dim, source: Callable[[Dim], Dim]) -> LazyTensor:
        """Element `i` of the result's `axis` is this tensor's element `source(i)`."""
        shape = replaced(self.shape, axis, extent)
        return LazyTensor.of(shape, lambda index: self.at(replaced(index, axis, source(index[axis]))))

    def slice(self, axis: int, start: Dim, count: Dim, step: int = 1) -> LazyTensor:
        return self.along(axis, count, lambda i: start + i * step)

    def pick(self, axis: int, position: Dim) -> LazyTensor:
        return self.slice(axis, position, 1).reshape(replaced(self.shape, axis))

    def pad(self, before: Sequence[Dim], shape: Sequence[Dim], fill: Expr | None = None) -> LazyTensor:
        """This tensor at offset `before` in one of `shape`, which may also crop it."""
        return LazyTensor.full(shape, fill or Const(0, self.dtype)).updated(before, self)

    def pad_axis(self, axis: int, extent: Dim) -> LazyTensor:
        return self.pad([0] * self.rank, replaced(self.shape, axis % self.rank, extent))

    def updated(self, corner: Sequence[Dim], patch: LazyTensor) -> LazyTensor:
        inner = [axis - start for axis, start in zip(self.axes, corner, strict=True)]
        margins = [m for i, extent in zip(inner, patch.shape, strict=True) for m in (i, extent - 1 - i)]
        return LazyTensor(self.shape, self.axes, guard(margins, patch.at(inner), self.value))


def concatenate(parts: Sequence[LazyTensor], axis: int) -> LazyTensor:
    if len(parts) == 1:
        return parts[0]
    first, second = (concatenate(half, axis) for half in (parts[: len(parts) // 2], parts[len(parts) // 2 :]))
    seam = first.shape[axis]

    def element(index: Shape) -> Expr:
        past = index[axis] - seam
        return guard([past], second.at(replaced(index, axis, past)), first.at(index))

    return LazyTensor.of(replaced(first.shape, axis, seam + second.shape[axis]), element)


def stack(parts: Sequence[LazyTensor], axis: int) -> LazyTensor:
    return concatenate([part.reshape((*part.shape[:axis], 1, *part.shape[axis:])) for part in parts], axis)


def memory_order(x: LazyTensor) -> list[int]:
    """Axes from slowest to fastest, as the largest tensor that `x` reads has them, so that copies stay contiguous."""
    reads = [read.offset for read in x.value.loads()]
    offset = max(reads, key=lambda read: len(dims.atoms_of(read) & set(x.axes)), default=0)
    origin: dict[Atom, Dim] = {axis: 0 for axis in x.axes if isinstance(axis, Atom)}

    def pace(axis: int) -> float:
        symbol = x.axes[axis]
        if not isinstance(symbol, Atom) or symbol not in dims.atoms_of(offset):
            return np.inf
        steps = max(min(symbol.high, 2), 1)  # two, to see past an interleaved pair
        return dims.reach(dims.substitute(offset, origin | {symbol: steps}) - dims.substitute(offset, origin)) / steps

    return sorted(range(x.rank), key=lambda axis: -pace(axis))
