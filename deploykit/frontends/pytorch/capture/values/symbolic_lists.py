"""Python sequences whose length is only known at run time.

Such a sequence is a real list or tuple, in which one `SymbolicList`, a run, stands for many items. So `append`, `+` and
passing it around need no help. What looks inside it, such as `len`, an index or `torch.stack`, goes to `lists`.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, NoReturn

import torch
from torch import Tensor

from deploykit.frontends.pytorch.capture.rewriting.following import looped_over
from deploykit.frontends.pytorch.capture.tracing.definitions import Peaks, Stamp
from deploykit.frontends.pytorch.capture.tracing.findings import Precaution
from deploykit.frontends.pytorch.capture.tracing.recording import boxed, recording, refusal
from deploykit.frontends.pytorch.capture.tracing.windows import view
from deploykit.frontends.pytorch.capture.values.trees import tree_map
from deploykit.frontends.pytorch.events import Window
from deploykit.frontends.pytorch.tables import SEQUENCES
from deploykit.frontends.pytorch.variables import StandIn
from deploykit.symbolic import dims
from deploykit.symbolic.dims import Dim

LONGEST_UNROLLED = 8  # a loop of fixed length stays a loop if it has more iterations


@dataclass(frozen=True, eq=False)
class SymbolicList(StandIn):
    length: Dim
    at: Callable[[Dim], Any]
    # Shortcuts past a loop: all items stacked, and all of them concatenated along an axis, if that can be done.
    stacked: Callable[[], Any] | None = None
    joined: Callable[[int], Tensor | None] = lambda axis: None
    put: Callable[[Dim, Any], None] | None = None
    source: "SymbolicList | None" = None  # of which it is a part
    # If it is the front of a list that grows without end: whether that many of the list's last items are kept.
    keeps_last: Callable[[int], bool] | None = None
    peaks: Peaks = field(default_factory=dict)

    @classmethod
    def __torch_function__(cls, *_: Any, **__: Any) -> NoReturn:
        """Having this lets a list with a run in it pass for a list of tensors."""
        raise refusal("needs each item of a list whose length is only known at run time. Use torch.stack on it first.")

    def __eq__(self, *_: object) -> NoReturn:
        self.__torch_function__()

    def _cases(self) -> NoReturn:
        self.__torch_function__()

    __deepcopy__ = __hash__ = __eq__

    def whole(self) -> Any:
        """All items, stacked."""
        if self.stacked:
            return self.stacked()
        (collected,) = looped_over([self])
        if not collected.stacked:
            raise refusal("stacks items that differ in shape. Pad them to one size inside the loop.")
        return collected.stacked()

    def part(self, chosen: Window) -> "SymbolicList":
        assert chosen.length is not None
        whole = self.stacked
        stacked = whole and (lambda: tree_map(lambda x: view(x, chosen), whole()))
        following = self.length - 1 - chosen.start - chosen.step * (chosen.length - 1)
        return SymbolicList(
            chosen.length,
            lambda n: self.at(chosen.start + chosen.step * n),
            stacked,
            source=self.source or self,
            peaks={place: Stamp(peak, following) for place, peak in self.peaks.items() if chosen.step > 0},
        )


class Range(tuple[Any, ...]):
    """A `range` whose bounds are only known at run time."""


def unreadable(length: Dim, reason: str) -> SymbolicList:
    """It can be counted, and added to."""

    def refuse(*_: Any) -> NoReturn:
        raise refusal(f"uses {reason}")

    return SymbolicList(length, refuse, refuse)


def rows(stack: Tensor, as_numbers: bool = False) -> SymbolicList:
    """A tensor's slices along its first axis."""

    def at(index: Dim) -> Any:
        row = view(stack, Window(0, index))
        return row.tolist() if as_numbers else row

    return SymbolicList(recording().sizes.dim(stack.shape[0]), at, lambda: stack)


def is_long(length: Dim) -> bool:
    """Whether that many items should be a run."""
    if not isinstance(length, int):
        return True
    is_rolled = length > LONGEST_UNROLLED and not recording().takes(Precaution.FIXED_LENGTHS_UNROLLED)
    recording().suggest(Precaution.FIXED_LENGTHS_UNROLLED, is_rolled)
    return is_rolled


def spread(run: SymbolicList) -> tuple[Any, ...]:
    """The run in a tuple, or its items if they are few."""
    return (run,) if is_long(run.length) else tuple(items(run))


def items(run: SymbolicList) -> list[Any]:
    assert isinstance(run.length, int)
    return [run.at(index) for index in range(run.length)]


def is_symbolic(sequence: Any) -> bool:
    return isinstance(sequence, (tuple, *SEQUENCES)) and any(isinstance(item, SymbolicList) for item in sequence)


def forgotten(sequence: Sequence[Any]) -> SymbolicList | None:
    """Its first run, if no tensor holds the items of that."""
    first = sequence[0] if sequence else None
    return first if isinstance(first, SymbolicList) and first.keeps_last else None


def length_of(sequence: Sequence[Any]) -> Dim:
    return sum(item.length if isinstance(item, SymbolicList) else 1 for item in sequence)


def counted(start: Dim, length: Dim, step: Dim) -> SymbolicList:
    number = recording().sizes.number
    return SymbolicList(
        length,
        lambda index: number(start + step * index),
        lambda: torch.arange(number(length)) * number(step) + number(start),
    )


def backwards(sequence: Sequence[Any]) -> list[Any]:
    return [
        x.part(Window(0, x.length - 1, x.length, -1)) if isinstance(x, SymbolicList) else x for x in reversed(sequence)
    ]


def stacked(sequence: Sequence[Any]) -> Any:
    """Along a new first axis. Items that are tuples give a tuple."""
    parts = [
        x.whole() if isinstance(x, SymbolicList) else tree_map(lambda y: boxed(y).unsqueeze(0), x) for x in sequence
    ]
    return tree_map(lambda *columns: torch.cat(columns), *parts) if len(parts) > 1 else parts[0]


def concatenated(run: SymbolicList, axis: int) -> Tensor:
    joined = run.joined(axis)
    return merged(run.whole(), axis) if joined is None else joined


def merged(stack: Tensor, axis: int) -> Tensor:
    """The rows of a stack, concatenated along one of their axes."""
    axis %= stack.dim() - 1
    if isinstance(size := stack.shape[axis + 1], int) and size == 1:
        return stack.squeeze(axis + 1).movedim(0, axis)
    return stack.movedim(0, axis).flatten(axis, axis + 1)


def blocks(x: Tensor, size: Dim, axis: int) -> SymbolicList:
    """As `split` cuts it: the last may be short."""
    sizes, axis = recording().sizes, axis % x.dim()
    total = sizes.dim(x.shape[axis])

    def at(index: Dim) -> Tensor:
        return view(x, Window(axis, index * size, 1 if size == 1 else sizes.least(size, total - index * size)))

    whole = (lambda: x.movedim(axis, 0).unsqueeze(axis + 1)) if size == 1 else None
    count = total if size == 1 else sizes.most(dims.ceil_div(total, size), 1)  # nothing is cut into one empty block
    return SymbolicList(count, at, whole, lambda along: x if along % x.dim() == axis else None)
