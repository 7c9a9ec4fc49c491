"""The kinds of value that a layout tells apart, and the simplest of them."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from deploykit.frontends.pytorch.capture.tracing.recording import boxed, fits_a_tensor, recording
from deploykit.frontends.pytorch.capture.tracing.sizes import WIDEST
from deploykit.frontends.pytorch.capture.values.choices import Undefined
from deploykit.frontends.pytorch.capture.values.items import Column
from deploykit.frontends.pytorch.capture.values.widening import is_promoted_number
from deploykit.frontends.pytorch.events import Handle
from deploykit.frontends.pytorch.variables import is_same
from deploykit.symbolic.dims import Dim


@dataclass(frozen=True)
class Carrier:
    """What a layout has to know of its loop, or of the calls."""

    name: str  # of the variable
    between: str  # as a message says it: "from call to call"
    is_steady: Callable[[Dim], bool]  # whether a size is the same each time
    is_lasting: Callable[[Any], bool]  # whether an object is older than the first time
    keeps_constants: bool = False  # whether a tensor that is always the same stays a constant

    def note_shared(self, container: Any) -> None:
        cause = f"changes `{self.name}`, which other variables may share. Give each a copy of its own."
        recording().note_copy(container, cause)


@dataclass(frozen=True)
class Leaf:
    suffix: str  # to the variable's name
    shape: tuple[Dim, ...]
    dtype: torch.dtype
    is_number: bool = False
    least: int = -WIDEST
    most: Dim = WIDEST
    filling: Any = field(default=None, compare=False)  # whose count it is

    def received(self, handle: Handle) -> Any:
        current = recording()
        tensor = current.receive(handle, ([current.sizes.number(size) for size in self.shape], self.dtype))
        return current.item(tensor, self.least, self.most) if self.is_number else tensor

    def zeros(self) -> Any:
        if self.is_number:
            return {torch.bool: False, torch.int64: 0, torch.float64: 0.0}[self.dtype]
        return torch.zeros([recording().sizes.number(size) for size in self.shape], dtype=self.dtype)


class Variant:
    """One kind of value that a variable takes."""

    def fits(self, tree: Any) -> bool:
        raise NotImplementedError

    def widened(self, tree: Any, carrier: Carrier) -> "Variant | None":
        """One that fits this too, or None if it is of another kind."""
        return None

    def leaves(self) -> list[Leaf]:
        return []

    def flattened(self, tree: Any) -> list[Any]:
        return []

    def value(self, leaves: Iterator[Any], carrier: Carrier) -> Any:
        raise NotImplementedError


class Fixed(Variant):
    def __init__(self, value: Any) -> None:
        self.fixed = value

    def fits(self, tree: Any) -> bool:
        if isinstance(self.fixed, Undefined):
            return isinstance(tree, Undefined)
        if not isinstance(self.fixed, Tensor):
            return is_same(self.fixed, tree)
        constants = recording().constants
        return isinstance(tree, Tensor) and constants.is_known(tree) and constants.are_equal(self.fixed, tree, is_same)

    def widened(self, tree: Any, carrier: Carrier) -> Variant | None:
        if not fits_a_tensor(self.fixed):
            return None
        return Plain(Column.of(self.fixed), is_signed_number(self.fixed)).widened(tree, carrier)

    def value(self, leaves: Iterator[Any], carrier: Carrier) -> Any:
        return self.fixed


class Plain(Variant):
    """A tensor of one shape, or a number."""

    def __init__(self, column: Column, is_signed: bool, is_promoted: bool = False) -> None:
        self.column, self._is_signed = column, is_signed
        self.is_promoted = is_promoted  # whether it stands for several of Python's types

    def fits(self, tree: Any) -> bool:
        if not fits_a_tensor(tree) or self.column.in_one_variable(column := Column.of(tree)) != self.column:
            return False
        is_of_its_type = column == self.column and not is_promoted_number(tree)
        return (is_of_its_type or self.is_promoted) and (self._is_signed or not is_signed_number(tree))

    def widened(self, tree: Any, carrier: Carrier) -> Variant | None:
        if not fits_a_tensor(tree) or (column := self.column.in_one_variable(Column.of(tree))) is None:
            return None
        is_promoted = self.is_promoted or Column.of(tree) != self.column or is_promoted_number(tree)
        return Plain(column, self._is_signed or is_signed_number(tree), is_promoted)

    def leaves(self) -> list[Leaf]:
        return [Leaf("", *self.column, least=-WIDEST if self._is_signed else 0)]

    def flattened(self, tree: Any) -> list[Any]:
        return [tree if self.column.is_number else boxed(tree, self.column.dtype)]

    def value(self, leaves: Iterator[Any], carrier: Carrier) -> Any:
        value = next(leaves)
        if self.is_promoted:
            recording().origins.promoted[id(value)] = value
        return value


def is_signed_number(value: Any) -> bool:
    if not isinstance(value, int | torch.SymInt):
        return not isinstance(value, torch.SymBool)
    return not recording().sizes.is_nonnegative(recording().sizes.dim(value))
