"""What a capture tells the translation, beside the ATen operators that torch.export records.

torch.export gives one flat list of operators. Among them stand markers, each of which names one of these events. A
`Place` says which region the next operators belong to. A `Branch` or a `Loop` says how regions run, and a region that
none of them names was only a trial. Values cross between regions by `Handle`.
"""

from dataclasses import dataclass, field
from typing import Any

import torch

from deploykit.frontends.pytorch.layers import Recurrence
from deploykit.symbolic.dims import Dim, Symbol


class Region:
    """A stretch of the program: a branch, or one trip of a loop."""


class Handle:
    """Names a tensor."""


@dataclass(frozen=True)
class Place:
    region: Region
    module: str
    line: str  # of the user's code, as a message shows it


@dataclass(frozen=True, eq=False)
class Constant:
    tensor: torch.Tensor
    name: str


@dataclass(frozen=True)
class Send:
    """Gives the operand's present value to the handle."""

    handle: Handle


@dataclass(frozen=True)
class Receive:
    handle: Handle


@dataclass(frozen=True)
class Bind:
    """A Python number that was read from the operand."""

    number: torch.SymInt | torch.SymFloat | torch.SymBool


@dataclass(frozen=True)
class Window:
    """A view of `length` positions along an axis, all within bounds. With no length, one position without its axis."""

    axis: int
    start: Dim
    length: Dim | None = None
    step: int = 1
    written: tuple[Dim | None, Dim | None] | None = field(default=None, compare=False)  # a slice's own bounds


@dataclass(frozen=True)
class Operator:
    """An ONNX node, for a function whose result PyTorch cannot size at run time."""

    op_type: str
    attributes: dict[str, Any] = field(default_factory=dict)


@dataclass(frozen=True)
class Merged:
    then: Handle
    otherwise: Handle
    result: Handle


@dataclass
class Branch:
    condition: Handle
    then: Region = field(default_factory=Region)
    otherwise: Region = field(default_factory=Region)
    merged: list[Merged] = field(default_factory=list)


@dataclass(frozen=True)
class Yielded:
    """A value at the end of the first trip, and at the end of any later one."""

    first: Handle
    later: Handle


@dataclass(frozen=True)
class Carried:
    initial: Handle | None  # none if the first trip starts from something else, such as None
    parameter: Handle  # what a later trip starts from
    yielded: Yielded
    result: Handle


@dataclass(frozen=True)
class Collected:
    yielded: Yielded
    result: Handle  # every trip's value, stacked


@dataclass
class Loop:
    """`later` serves for the first trip too, unless `first_differs` or it reads a parameter with no initial value."""

    index: Symbol
    count: Dim  # the most trips, if `going` may end it sooner
    first: Region
    later: Region
    first_differs: bool
    before: Region = field(default_factory=Region)
    may_be_empty: bool = False
    going: Yielded | None = None
    carried: list[Carried] = field(default_factory=list)
    collected: list[Collected] = field(default_factory=list)


Event = Place | Constant | Send | Receive | Bind | Window | Operator | Recurrence | Branch | Loop
