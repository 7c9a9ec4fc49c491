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
    """A stretch of the program: a side of a branch, or one iteration of a loop."""

    # Set if it runs as a part of another, as a side does when the other side only raises an error.
    inlined_in: "Region | None" = None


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
class Unavailable:
    """Gives a tensor whose shape is known, and whose values no graph can hold. Reading them is refused."""

    reason: str


@dataclass(frozen=True)
class Unreadable:
    """No result may depend on the operand, whose values in PyTorch change unseen."""

    reason: str


@dataclass(frozen=True)
class MayAlias:
    """In PyTorch, the first operand may share its memory with the others."""


@dataclass(frozen=True)
class Folded:
    """Python has been given the operand's values, as those of a constant."""


@dataclass(frozen=True)
class ReadOnly:
    """In PyTorch, a write to the operand would be seen where the graph cannot show it."""

    reason: str


@dataclass(frozen=True)
class Number:
    """Gives a Python number as a tensor, from PyTorch's formula of it. A float keeps all its 64 bits."""

    formula: Any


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
    """A value at the end of the first iteration, and at the end of any later one."""

    first: Handle
    later: Handle


@dataclass(frozen=True)
class Carried:
    initial: Handle | None  # none if the first iteration starts from something else, such as None
    parameter: Handle  # what a later iteration starts from
    yielded: Yielded
    result: Handle


@dataclass(frozen=True)
class Collected:
    yielded: Yielded
    result: Handle  # every iteration's value, stacked


@dataclass
class Loop:
    """`later` runs the first time too, unless `first_differs` or it reads a parameter with no initial value."""

    index: Symbol
    count: Dim  # the most iterations, if `going` may end it sooner
    first: Region
    later: Region
    first_differs: bool
    before: Region
    may_be_empty: bool = False
    going: Yielded | None = None
    carried: list[Carried] = field(default_factory=list)
    collected: list[Collected] = field(default_factory=list)


Remark = Unavailable | Unreadable | MayAlias | Folded | ReadOnly  # each may lead to a refusal, and to nothing else
Event = Place | Constant | Send | Receive | Number | Bind | Window | Operator | Recurrence | Branch | Loop | Remark
