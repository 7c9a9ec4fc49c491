"""Tell a finished loop what it carries and collects, and receive its results.

Each value is given twice: as the first trip left it, and as a later trip did.
"""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor
from torch.nn import functional

from deploykit.frontends.pytorch.capture.recording import NUMBERS, Form, as_tensor, form, refusal
from deploykit.frontends.pytorch.capture.runs import merged
from deploykit.frontends.pytorch.capture.windows import view
from deploykit.frontends.pytorch.events import Carried, Collected, Handle, Loop, Window, Yielded
from deploykit.symbolic import dims
from deploykit.symbolic.dims import Dim

if TYPE_CHECKING:
    from deploykit.frontends.pytorch.capture.loops import Rolled


class Closing:
    def __init__(self, loop: "Rolled", event: Loop) -> None:
        self.loop, self.event, self.recording, self.sizes = loop, event, loop.recording, loop.recording.sizes
        self.count = event.count
        self.recording.mark(event)

    def end_when_not(self, first: Any, later: Any) -> None:
        """The number of trips is then known only afterwards."""
        self.event.going = self._yielded(first, later)
        with self.recording.inside(self.event.later):
            done = as_tensor(self.sizes.number(self.loop.index + 1))
        count = self.carry(0, Handle(), 1, done)
        least = 0 if self.event.may_be_empty else 1
        self.count = self.sizes.dim(self.recording.receive_size(self.recording.send(count), least, self.count))

    def in_trips(self, make: Callable[[Any], Any], first: Any, later: Any) -> tuple[Any, Any]:
        """Apply a function at the end of each kind of trip."""
        with self.recording.inside(self.event.first):
            first = make(first)
        with self.recording.inside(self.event.later):
            return first, make(later)

    def carry(self, initial: Any, parameter: Handle, first: Any, later: Any) -> Tensor:
        """`initial` counts only if it has the form of the others. `first` may be None, for zeros."""
        wanted = form(later)
        with self.recording.inside(self.event.before):
            handle = self.recording.send(initial) if self.has_form(initial, wanted) else None
        with self.recording.inside(self.event.first):
            first = torch.zeros(wanted[0], dtype=wanted[1]) if first is None else as_tensor(first).to(wanted[1])
        self.event.carried.append(Carried(handle, parameter, self._yielded(first, later), result := Handle()))
        return self.recording.receive(result, wanted)

    def last(self, first: Any, later: Any) -> Any:
        """A condition as the last trip left it."""
        return True if first is True and later is True else self.carry(True, Handle(), first, later).item()

    def has_form(self, value: Any, wanted: Form) -> bool:
        if not isinstance(value, (Tensor, *NUMBERS)):
            return False
        (shape, dtype), dim = form(value), self.sizes.dim
        at_first = [dims.substitute(dim(size), {self.loop.index: 0}) for size in shape]
        return dtype == wanted[1] and at_first == list(map(dim, wanted[0]))

    def varying_axes(self, first: Tensor, later: Tensor) -> list[int]:
        if first.dim() != later.dim():
            raise refusal("collects tensors of different ranks. Give each trip's the same rank.", self.loop.line)
        shapes = enumerate(zip(self.sizes.shape(first), self.sizes.shape(later), strict=True))
        return [axis for axis, (m, n) in shapes if m != n or self.loop.inner_symbols(n)]

    def stack(self, first: Any, later: Any) -> Tensor:
        """Of values that have one shape."""
        shape, dtype = form(later)
        self.event.collected.append(Collected(self._yielded(first, later), result := Handle()))
        return self.recording.receive(result, ([self.sizes.number(self.count), *shape], dtype))

    def padded_stack(self, first: Tensor, later: Tensor, axis: int) -> Tensor:
        """Of tensors whose length along an axis varies."""
        lengths = [self.sizes.dim(x.shape[axis]) for x in (first, later)]
        longest = dims.most(*(dims.ceiling(n, self.loop.inner_symbols(n)) for n in lengths))
        if self._only_last_is_short(*lengths):
            longest = dims.substitute(lengths[1], {self.loop.index: 0})
        return self.stack(*self.in_trips(lambda x: padded(x, axis, self.sizes.number(longest)), first, later))

    def concatenate(self, first: Tensor, later: Tensor, axis: int, backwards: bool = False) -> Tensor:
        axis %= later.dim()
        varying = self.varying_axes(first, later)
        if set(varying) - {axis}:
            raise refusal("collects tensors that differ along two axes. Pad them to one size.", self.loop.line)
        stack = self.padded_stack(first, later, axis) if varying else self.stack(first, later)
        whole = merged(stack.flip(0) if backwards else stack, axis)
        if not varying:
            return whole
        lengths = [self.sizes.dim(x.shape[axis]) for x in (first, later)]
        if self._only_last_is_short(*lengths) and not backwards:
            return view(whole, Window(axis, 0, self._total(lengths[1])))
        counts = self.stack(first.shape[axis], later.shape[axis])
        present = torch.arange(stack.shape[axis + 1]) < (counts.flip(0) if backwards else counts).unsqueeze(1)
        return whole.index_select(axis, present.flatten().nonzero().flatten())

    def _only_last_is_short(self, first: Dim, later: Dim) -> bool:
        return self._blocks(later) is not None and first in (later, dims.substitute(later, {self.loop.index: 0}))

    def _blocks(self, length: Dim) -> tuple[Dim, Dim] | None:
        """`size` and `total`, if the length is `min(size, total - size * index)` as for the blocks of a sequence."""
        index = self.loop.index
        if self.loop.inner_symbols(length) != {index}:
            return None
        # Slices spell that in several ways, so the candidates are tried on numbers.
        symbols = [atom for atom in dims.atoms_of(length) | dims.atoms_of(self.count) if isinstance(atom, dims.Symbol)]
        size = dims.substitute(length, {symbol: 0 if symbol == index else 1 << 30 for symbol in symbols})
        minima = [atom for atom in dims.atoms_of(length) if isinstance(atom, dims.Least)]
        for total in [
            sign * dims.substitute(part, {index: 0}) for atom in minima for part in atom.parts for sign in (1, -1)
        ]:
            if isinstance(size, int) and size > 0 and self._agrees(length, size, total, symbols):
                return size, total
        return None

    def _agrees(self, length: Dim, size: int, total: Dim, symbols: list[Any]) -> bool:
        for value in (size + 1, 3 * size, 5 * size - 1, 1009 * size + size // 2):
            values = {symbol: value + 7 * place for place, symbol in enumerate(symbols) if symbol != self.loop.index}
            count, whole = dims.substitute(self.count, values), dims.substitute(total, values)
            assert isinstance(count, int) and isinstance(whole, int)
            if count != dims.ceil_div(whole, size):
                return False
            for trip in {0, max(count - 2, 0), count - 1} if count else ():
                if dims.substitute(length, values | {self.loop.index: trip}) != min(size, whole - size * trip):
                    return False
        return True

    def _total(self, length: Dim) -> Dim:
        blocks = self._blocks(length)
        assert blocks is not None
        return blocks[1]

    def _yielded(self, first: Any, later: Any) -> Yielded:
        return Yielded(*self.in_trips(self.recording.send, first, later))


def padded(x: Tensor, axis: int, length: Any) -> Tensor:
    """With zeros at the end."""
    return functional.pad(x, [0, 0] * (x.dim() - 1 - axis) + [0, length - x.shape[axis]])
