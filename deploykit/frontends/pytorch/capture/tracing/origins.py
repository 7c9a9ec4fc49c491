"""What a capture notes of the tensors and numbers that it makes, which they cannot tell of themselves."""

from dataclasses import dataclass, field
from typing import Any

from torch import Tensor

from deploykit.frontends.pytorch.events import Region
from deploykit.symbolic.dims import Dim


@dataclass
class Origins:
    """Values go by their ids. Each note holds its value too, so that no other gets that id."""

    # The operator that made a tensor.
    concatenations: dict[int, tuple[Tensor, list[Tensor], int]] = field(default_factory=dict)  # parts and axis
    reads: dict[int, int] = field(default_factory=dict)  # how often each of those, or a loop's variable, has been read
    repeats: dict[int, tuple[Tensor, Tensor]] = field(default_factory=dict)  # of what, by `expand` or `repeat`
    places: dict[int, tuple[Tensor, Region, Dim]] = field(default_factory=dict)  # by `argmax`, with their most
    offsets: dict[int, tuple[Tensor, Tensor, Any, list[int]]] = field(default_factory=dict)  # another plus a number
    single_rows: set[Dim] = field(default_factory=set)  # the lengths of slices such as `x[i : i + 1]`

    # What a value stands for.
    received: dict[int, Tensor] = field(default_factory=dict)  # whichever tensor a branch, a loop or a call left
    zeros_unless: dict[int, tuple[Tensor, Any]] = field(default_factory=dict)  # padding, unless the condition holds
    tails: dict[int, tuple[Tensor, Any]] = field(default_factory=dict)  # a tensor that grows without end
    items: dict[int, Tensor] = field(default_factory=dict)  # a row of the stack that holds a list
    read_items: dict[int, Any] = field(default_factory=dict)  # a container that has been made from such rows
    numpy_numbers: dict[int, Any] = field(default_factory=dict)  # a bool, an int64 or a float64 of numpy's
    numpy_arrays: dict[int, Any] = field(default_factory=dict)  # an array and no scalar, even with no dimensions
    powers: dict[Any, Any] = field(default_factory=dict)  # by an integer's expression: a float that holds it whole

    # Values of several Python types, as `mixing` and `widening` explain.
    promoted: dict[int, Any] = field(default_factory=dict)
    computed: set[int] = field(default_factory=set)  # those that may be the result of Python's float arithmetic
    untyped: dict[int, tuple[Tensor, str]] = field(default_factory=dict)  # each takes its type from one, as is said
    decides_on_promoted: bool = False
    passes_on_computed: bool = False

    def note_read(self, tensor: Any) -> None:
        if id(tensor) in self.reads:
            self.reads[id(tensor)] += 1
