"""How each number that is only known at run time was made. `bounding` reasons about the lengths of lists with this."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, TypeAlias

from deploykit.symbolic.dims import UNBOUNDED, Dim, Symbol


@dataclass(frozen=True, eq=False)
class Computed:
    """By Python's arithmetic on floats."""

    function: Callable[..., Any]
    operands: tuple["Definition", ...]


@dataclass(frozen=True, eq=False)
class Either:
    """What a branch leaves."""

    condition: Dim
    sides: tuple["Definition", ...]  # where that is 1, and where it is 0
    limits: tuple[int, ...] = ()  # the most that an integer is on each


@dataclass(frozen=True, eq=False)
class AtMost:
    limit: "Definition"


@dataclass(frozen=True, eq=False)
class Peak:
    """Of a list of numbers: the most that one of them is, after adding a gap for each item that follows it.

    Whatever the gap, each item lies that many gaps below the peak. So if the items are readings of a clock that ticks
    by the gap, the peak keeps up with the clock, and a list whose first item is recent must be short.
    """

    parts: tuple[tuple[Dim, "Definition"], ...]  # the length and the peak of each stretch


@dataclass(frozen=True, eq=False)
class Stamp:
    """The most that an item of a list of numbers can be, which is also the peak of the list up to that item."""

    peak: "Definition"
    following: Dim  # how many items


@dataclass(frozen=True, eq=False)
class Induction:
    """A number that is carried: what a later iteration or call finds at first, and what it leaves for the next."""

    first: "Definition"
    next: "Definition"
    initial: "Definition" = None  # what a loop with no iterations leaves
    is_length: bool = False


@dataclass(frozen=True, eq=False)
class Repetition:
    """A loop, or the calls of a stream."""

    steps: dict[Symbol, Induction]
    index: Symbol | None = None  # as a step, it counts the iterations that are done
    count: Dim = UNBOUNDED  # the most iterations
    going: Dim = 1  # the step that turns 0 if it is to end sooner
    is_for: bool = False  # whether it also ends when its items do
    results: dict[Symbol, Symbol] = field(default_factory=dict)  # the step whose last value each is

    def is_outer(self, part: Any) -> bool:
        """Whether it is a symbol that was made before the loop, as its name tells."""
        return isinstance(part, Symbol) and self.index is not None and part.text < self.index.text


# A repetition defines its results. None is what the data decides.
Definition: TypeAlias = Dim | float | Computed | Either | AtMost | Peak | Stamp | Induction | Repetition | None
Peaks: TypeAlias = Mapping[int, Definition]  # by the place of each number in an item


def is_item(made: Definition) -> bool:
    return isinstance(made, AtMost) and isinstance(made.limit, Stamp)


def unchanged(number: Any) -> Any:
    return number
