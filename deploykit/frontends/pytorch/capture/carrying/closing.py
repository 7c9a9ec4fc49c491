"""Tell a finished loop what it carries and collects, and receive its results.

Each value is given twice: as the first iteration left it, and as a later one did.
"""

from collections.abc import Callable
from types import CellType
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from deploykit.frontends.pytorch.capture.carrying.capacity import Transition, left_by_a_loop
from deploykit.frontends.pytorch.capture.carrying.variants import Leaf
from deploykit.frontends.pytorch.capture.tracing.definitions import AtMost
from deploykit.frontends.pytorch.capture.tracing.recording import boxed, form, refusal
from deploykit.frontends.pytorch.capture.tracing.sizes import as_bound, ceiling
from deploykit.frontends.pytorch.capture.tracing.windows import padded, view
from deploykit.frontends.pytorch.capture.values.items import Column
from deploykit.frontends.pytorch.capture.values.stamps import carried_peaks
from deploykit.frontends.pytorch.capture.values.symbolic_lists import merged
from deploykit.frontends.pytorch.events import Carried, Collected, Handle, Loop, Window, Yielded
from deploykit.frontends.pytorch.variables import MISSING, Path
from deploykit.symbolic import dims
from deploykit.symbolic.dims import Dim

if TYPE_CHECKING:
    from deploykit.frontends.pytorch.capture.carrying.loops import Rolled


class Carry:
    """How a loop changes the variable at a path."""

    def __init__(self, loop: "Rolled", path: Path) -> None:
        self.loop, self.path, self.recording, self.sizes = loop, path, loop.recording, loop.recording.sizes
        self.name = loop.first.end.name(path)
        self.initial, self.first = loop.first.start[path], loop.first.end[path]
        self.keeps_initial = False  # whether a later iteration could start from the variable's value before the loop

    def entered(self) -> Any:
        raise NotImplementedError

    def revised(self) -> "Carry":
        """Itself if the guess held."""
        return self

    def transitions(self) -> list[Transition]:
        """Once every guess has held."""
        return []

    def left(self, closing: "Closing") -> Any:
        raise NotImplementedError

    def may_guess(self, kind: type) -> bool:
        return (self.loop.line, self.name, kind) not in self.recording.findings.wrong_guesses

    def rule_out(self) -> None:
        self.recording.findings.wrong_guesses.add((self.loop.line, self.name, type(self)))

    def mind_first(self, closing: "Closing") -> None:
        """The first iteration may take another path, unless it cannot read the variable at all."""
        is_unset = self.initial is MISSING and isinstance(self.loop.first.end.objects[self.path[0]], CellType)
        closing.event.first_differs |= not self.keeps_initial and not is_unset


class Closing:
    def __init__(self, loop: "Rolled", event: Loop) -> None:
        self.loop, self.event, self.recording, self.sizes = loop, event, loop.recording, loop.recording.sizes
        self.count, self._repetition = event.count, loop.repetition(event.count)
        self.sizes.definitions |= self._repetition.steps
        self.recording.mark(event)

    def end_when_not(self, first: Any, later: Any) -> None:
        """The number of iterations is then known only afterwards."""
        self.event.going = self._yielded(first, later)
        least, done = 0 if self.event.may_be_empty else 1, self.sizes.number(self.loop.index + 1)
        count = self.carry(Leaf("", (), torch.int64, True, least, self.count), Handle(), 0, 1, done)
        self.sizes.data -= count.node.expr.free_symbols
        self.count = self.sizes.dim(count)
        self._note_result(self.count, self.loop.index)

    def in_iterations(self, make: Callable[[Any], Any], first: Any, later: Any) -> tuple[Any, Any]:
        """Apply a function at the end of each kind of iteration."""
        with self.loop.inside(self.loop.first):
            first = make(first)
        with self.loop.inside(self.loop.later):
            return first, make(later)

    def carry(self, leaf: Leaf, parameter: Handle, initial: Any, first: Any, later: Any) -> Any:
        """`initial` is None where the first iteration starts from something else."""
        with self.recording.inside(self.event.before):
            handle = None if initial is None else self.recording.send(boxed(initial, leaf.dtype))
        ends = self.in_iterations(lambda x: boxed(x, leaf.dtype), first, later)
        self.event.carried.append(Carried(handle, parameter, self._yielded(*ends), result := Handle()))
        return leaf.received(result)

    def follow(self, transition: Transition, parameter: Handle) -> Any:
        """As `carry`, where the bound of a list may depend on the result."""
        leaf = left_by_a_loop(transition, self.event.count, self.loop.inner_symbols)
        result = self.carry(leaf, parameter, transition.initial, transition.first, transition.next)
        if steps := transition.steps():
            self._repetition.steps.update(steps)
            self.sizes.definitions |= steps
            own, last = map(self.sizes.symbol_of, (transition.parameter, result))
            self._note_result(last, own)
            for place, peak in carried_peaks(last, list(peaks := self.sizes.peaks.get(own, {}))).items():
                self._note_result(peak, peaks[place])
        return result

    def _note_result(self, result: Any, step: Any) -> None:
        self._repetition.results[result], self.sizes.definitions[result] = step, self._repetition

    def varying_axes(self, first: Tensor, later: Tensor) -> list[int]:
        if first.dim() != later.dim():
            raise refusal("collects tensors of different ranks. Give them all one rank.", self.loop.line)
        shapes = enumerate(zip(self.sizes.shape(first), self.sizes.shape(later), strict=True))
        return [axis for axis, (m, n) in shapes if m != n or self.loop.inner_symbols(n)]

    def stack(self, first: Any, later: Any) -> Tensor:
        """Of values that have one shape."""
        shape, dtype = form(later)[0], (Column.of(first).joined(Column.of(later)) or Column.of(later)).dtype
        if len(form(first)[0]) != len(shape) or (isinstance(first, Tensor) and first.dtype != dtype):
            raise refusal(
                "collects items of different ranks or types. Give the first that of the others.", self.loop.line
            )
        ends = self.in_iterations(lambda x: boxed(x, dtype), first, later)
        self.event.collected.append(Collected(self._yielded(*ends), result := Handle()))
        if self.event.may_be_empty:  # a size's formula may count on there being an iteration
            shape = [self.sizes.number(self.sizes.most(self.sizes.dim(size), 0)) for size in shape]
        return self.recording.receive(result, ([self.sizes.number(self.count), *shape], dtype))

    def padded_stack(self, first: Tensor, later: Tensor, axis: int) -> Tensor:
        """Of tensors whose length along an axis varies."""
        if (longest := self._longest(first, later, axis)) is None:
            cause = "collects tensors whose length has no bound. Use `min(n, most)`, or torch.repeat_interleave."
            raise refusal(cause, self.loop.line)

        def lengthened(x: Tensor) -> Tensor:
            return self.recording.may_alias(padded(x, axis, self.sizes.number(longest)), x)

        return self.stack(*self.in_iterations(lengthened, first, later))

    def are_repeats(self, first: Tensor, later: Tensor, axis: int) -> bool:
        """Whether each is one row any number of times, as FastSpeech's length regulator makes them."""
        return self._longest(first, later, axis) is None and all(self._row(x, axis) is not None for x in (first, later))

    def _row(self, x: Tensor, axis: int) -> Tensor | None:
        (_, row), constants = self.recording.origins.repeats.get(id(x), (x, None)), self.recording.constants
        if not isinstance(row, Tensor) or {constants.key(x), constants.key(row)} & constants.written.keys():
            return None
        ours, shape = self.sizes.shape(x), (1,) * (x.dim() - row.dim()) + self.sizes.shape(row)
        return row if shape == (*ours[:axis], 1, *ours[axis + 1 :]) else None

    def _longest(self, first: Tensor, later: Tensor, axis: int) -> Dim | None:
        lengths = [self.sizes.dim(x.shape[axis]) for x in (first, later)]
        longest = dims.most(*(ceiling(n, self.loop.inner_symbols) for n in lengths))
        if self._only_last_is_short(*lengths):
            longest = dims.substitute(lengths[1], {self.loop.index: 0})
        return None if as_bound(longest) is None else self.sizes.most(longest, 0)

    def _repeated(self, first: Tensor, later: Tensor, axis: int, backwards: bool) -> Tensor:
        def row(x: Any) -> Tensor:
            return self.recording.origins.repeats[id(x)][1].reshape(*x.shape[:axis], 1, *x.shape[axis + 1 :])

        stacks = self.stack(*self.in_iterations(row, first, later)), self.stack(first.shape[axis], later.shape[axis])
        rows, counts = (stack.flip(0) if backwards else stack for stack in stacks)
        return merged(rows, axis).repeat_interleave(counts, axis)

    def concatenate(self, first: Tensor, later: Tensor, axis: int, backwards: bool = False) -> Tensor:
        axis %= later.dim()
        varying = self.varying_axes(first, later)
        if set(varying) - {axis}:
            raise refusal("collects tensors that differ along two axes. Pad them to one size.", self.loop.line)
        if varying and self.are_repeats(first, later, axis):
            return self._repeated(first, later, axis, backwards)
        stack = self.padded_stack(first, later, axis) if varying else self.stack(first, later)
        whole = merged(stack.flip(0) if backwards else stack, axis)
        if not varying:
            return whole
        lengths = [self.sizes.dim(x.shape[axis]) for x in (first, later)]
        if self._only_last_is_short(*lengths) and not backwards:
            return view(whole, Window(axis, 0, self._total(lengths[1])))
        counts = self.stack(first.shape[axis], later.shape[axis])
        present = torch.arange(stack.shape[axis + 1]) < (counts.flip(0) if backwards else counts).unsqueeze(1)
        packed = whole.index_select(axis, present.flatten().nonzero().flatten())
        self.sizes.definitions[self.sizes.shape(packed)[axis]] = AtMost(self.sizes.shape(whole)[axis])
        return packed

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
            for step in {0, max(count - 2, 0), count - 1} if count else ():
                if dims.substitute(length, values | {self.loop.index: step}) != min(size, whole - size * step):
                    return False
        return True

    def _total(self, length: Dim) -> Dim:
        blocks = self._blocks(length)
        assert blocks is not None
        return blocks[1]

    def _yielded(self, first: Any, later: Any) -> Yielded:
        return Yielded(*self.in_iterations(self.recording.send, first, later))
