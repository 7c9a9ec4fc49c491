"""Python sequences whose length is only known at run time.

Such a sequence is a real list or tuple, in which one `Run` stands for many items. So `append`, `+`, `list()` and
passing it around need no help. What looks inside it, such as `len`, an index or `torch.stack`, comes here.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NoReturn

import torch
from torch import Tensor
from torch.utils._pytree import tree_map

from deploykit.frontends.pytorch.capture.recording import NUMBERS, as_tensor, form, recording, refusal
from deploykit.frontends.pytorch.capture.windows import position, view, window
from deploykit.frontends.pytorch.events import Window
from deploykit.frontends.pytorch.spectra import Spectrum
from deploykit.symbolic import dims
from deploykit.symbolic.dims import Dim

LONGEST_UNROLLED = 8  # a loop of fixed length stays a loop if it has more trips


@dataclass(frozen=True, eq=False)
class Run:
    length: Dim
    at: Callable[[Dim], Any]
    # Shortcuts past a loop: all items stacked, and all of them concatenated along an axis, if that can be done.
    stacked: Callable[[], Any] | None = None
    joined: Callable[[int], Tensor | None] = lambda axis: None
    put: Callable[[Dim, Any], None] | None = None

    @classmethod
    def __torch_function__(cls, *_: Any, **__: Any) -> NoReturn:
        """Having this lets a list with a run in it pass for a list of tensors."""
        raise refusal("needs each item of a list whose length is only known at run time. Use torch.stack on it first.")

    def part(self, chosen: Window) -> "Run":
        assert chosen.length is not None
        whole = self.stacked
        stacked = whole and (lambda: tree_map(lambda x: view(x, chosen), whole()))
        return Run(chosen.length, lambda index: self.at(chosen.start + chosen.step * index), stacked)


class Slots:
    """`[None] * n`, which a loop then fills. A tensor holds the items, once the first has shown their shape."""

    def __init__(self, length: Dim, filler: Any) -> None:
        self._recording, self._region = recording(), recording().region
        self._length, self._filler, self._stack = length, filler, None

    def run(self) -> Run:
        return Run(self._length, self._at, self._stacked, put=self._put)

    def _at(self, index: Dim) -> Any:
        return (
            self._filler if self._stack is None else tree_map(lambda x: view(x, Window(0, index)).clone(), self._stack)
        )

    def _stacked(self) -> Any:
        return tree_map(self._repeated, self._filler) if self._stack is None else tree_map(torch.clone, self._stack)

    def _repeated(self, item: Any) -> Tensor:
        return as_tensor(item).expand(self._recording.sizes.number(self._length), *form(item)[0])

    def _put(self, index: Dim, item: Any) -> None:
        if self._stack is None:
            with self._recording.inside(self._region):
                fillers = tree_map(lambda x: torch.zeros(form(x)[0], dtype=form(x)[1]), item)
                fillers = fillers if self._filler is None else tree_map(torch.add, fillers, self._filler)
                self._stack = tree_map(lambda x: self._repeated(x).clone(), fillers)
        tree_map(lambda stack, x: view(stack, Window(0, index)).copy_(as_tensor(x)), self._stack, item)


def rows(stack: Tensor, as_numbers: bool = False) -> Run:
    """A tensor's slices along its first axis."""

    def at(index: Dim) -> Any:
        row = view(stack, Window(0, index))
        return row.tolist() if as_numbers else row

    return Run(recording().sizes.dim(stack.shape[0]), at, lambda: stack)


def is_long(length: Dim) -> bool:
    """Whether that many items should be a run."""
    if not isinstance(length, int):
        return True
    is_rolled = length > LONGEST_UNROLLED and recording().choices.rolls_fixed_lengths
    recording().choices.has_rolled_fixed_length |= is_rolled
    return is_rolled


def spread(run: Run) -> tuple[Any, ...]:
    """The run in a tuple, or its items if they are few."""
    return (run,) if is_long(run.length) else tuple(items(run))


def items(run: Run) -> list[Any]:
    assert isinstance(run.length, int)
    return [run.at(index) for index in range(run.length)]


def has_run(sequence: Any) -> bool:
    return isinstance(sequence, list | tuple) and any(isinstance(item, Run) for item in sequence)


def length_of(sequence: Sequence[Any]) -> Dim:
    return sum(item.length if isinstance(item, Run) else 1 for item in sequence)


def as_run(sequence: Any) -> Run | None:
    """None if its items cannot be reached by a run-time index."""
    sizes = recording().sizes
    if isinstance(sequence, Tensor):
        return rows(sequence)
    if isinstance(sequence, Spectrum):
        return Run(sizes.dim(sequence.shape[0]), lambda index: sequence[sizes.number(index)])
    if isinstance(sequence, range):
        return counted(sequence.start, len(sequence), sequence.step)
    if not isinstance(sequence, list | tuple):
        return None
    if len(sequence) == 1 and has_run(sequence):
        return sequence[0]
    kept = list(sequence)
    return Run(length_of(kept), lambda index: item_at(kept, index), lambda: stacked(kept))


def counted(start: Dim, length: Dim, step: Dim) -> Run:
    number = recording().sizes.number
    return Run(
        length,
        lambda index: number(start + step * index),
        lambda: torch.arange(number(length)) * number(step) + number(start),
    )


def item_at(sequence: Sequence[Any], index: Dim) -> Any:
    sizes, total = recording().sizes, length_of(sequence)
    start: Dim = 0
    # The last items are looked for from the end, since a run before them may be empty.
    if isinstance(back := total - index, int) and 0 < back <= len(sequence) and not has_run(sequence[-back:]):
        return sequence[-back]
    for item in sequence:
        end = start + length_of([item])
        if sizes.is_nonnegative(index - start) and (end == total or sizes.is_nonnegative(end - index - 1)):
            return item.at(index - start) if isinstance(item, Run) else item
        start = end
    if not all(isinstance(item, (Run, Tensor, tuple, *NUMBERS)) for item in sequence):
        raise refusal("picks one of several Python objects by a run-time index. Choose among tensors, or use `if`.")
    row = tree_map(lambda x: view(x, Window(0, index)), stacked(sequence))
    return row.item() if any(isinstance(item, NUMBERS) for item in sequence) else row


def indexed(sequence: Any, index: Any) -> Any:
    length = length_of(sequence)
    if not isinstance(index, slice):
        return item_at(sequence, position(index, length))
    chosen, run = window(0, index, length), as_run(sequence)
    assert run is not None
    if chosen == Window(0, 0, length):
        return sequence[:]
    if index.step in (None, 1):  # such as `states[1:]`, which leaves a first state out
        starts = [length_of(sequence[:count]) for count in range(len(sequence) + 1)]
        if chosen.start in starts and (end := chosen.start + (chosen.length or 0)) in starts:
            return sequence[starts.index(chosen.start) : starts.index(end)]
    return (list if isinstance(sequence, list) else tuple)(spread(run.part(chosen)))


def assign(sequence: list[Any], index: Any, item: Any) -> None:
    at = position(index, length_of(sequence))
    start: Dim = 0
    for place, each in enumerate(sequence):
        if isinstance(each, Run) and each.put and len(sequence) == 1:
            return each.put(at, item)
        if not isinstance(each, Run) and at == start:
            sequence[place] = item
            return None
        start += length_of([each])
    raise refusal("replaces an item of a list at a run-time index. Append to the list, or write into a tensor.")


def backwards(sequence: Sequence[Any]) -> list[Any]:
    return [x.part(Window(0, x.length - 1, x.length, -1)) if isinstance(x, Run) else x for x in reversed(sequence)]


def stacked(sequence: Sequence[Any]) -> Any:
    """Along a new first axis. Items that are tuples give a tuple."""
    parts = [_whole(x) if isinstance(x, Run) else tree_map(lambda y: as_tensor(y).unsqueeze(0), x) for x in sequence]
    return tree_map(lambda *columns: torch.cat(columns), *parts) if len(parts) > 1 else parts[0]


def concatenated(run: Run, axis: int) -> Tensor:
    joined = run.joined(axis)
    return merged(_whole(run), axis) if joined is None else joined


def merged(stack: Tensor, axis: int) -> Tensor:
    """The rows of a stack, concatenated along one of their axes."""
    axis %= stack.dim() - 1
    if isinstance(size := stack.shape[axis + 1], int) and size == 1:
        return stack.squeeze(axis + 1).movedim(0, axis)
    return stack.movedim(0, axis).flatten(axis, axis + 1)


def blocks(x: Tensor, size: Dim, axis: int) -> Run:
    """As `split` cuts it: the last may be short."""
    sizes, axis = recording().sizes, axis % x.dim()
    total = sizes.dim(x.shape[axis])

    def at(index: Dim) -> Tensor:
        return view(x, Window(axis, index * size, 1 if size == 1 else sizes.least(size, total - index * size)))

    whole = (lambda: x.movedim(axis, 0).unsqueeze(axis + 1)) if size == 1 else None
    return Run(dims.ceil_div(total, size), at, whole, lambda along: x if along % x.dim() == axis else None)


def _whole(run: Run) -> Any:
    if run.stacked:
        return run.stacked()
    from deploykit.frontends.pytorch.capture.loops import mapped  # which makes runs in its turn

    (collected,) = mapped(run, lambda item: item)
    if not collected.stacked:
        raise refusal("stacks items that differ in shape from trip to trip. Pad them to one size inside the loop.")
    return collected.stacked()
