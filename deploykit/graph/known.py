"""What is known of values, as the operators' rules read it. `Facts` learns it."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx_ir as ir

from deploykit.graph.build import constant_of
from deploykit.symbolic.dims import Dim, low, most
from deploykit.symbolic.sizes import Shape


class Unknown(Exception):
    """A rule needs something that is only known at run time."""


@dataclass(frozen=True)
class Fact:
    dtype: ir.DataType | None = None
    shape: Shape | None = None
    # Numbers, or with dtype object, sizes.
    data: np.ndarray | None = None


class Known:
    """The accessors raise `Unknown` for what only a run would tell. A size that is unknown is a symbol of its own."""

    def __init__(self, opset: int) -> None:
        self.opset = opset
        self._facts: dict[ir.Value | None, Fact] = {}
        self._nonnegative: set[Dim] = set()

    def __getitem__(self, value: ir.Value | None) -> Fact:
        if value not in self._facts and value is not None and (data := constant_of(value)) is not None:
            dtype = ir.DataType.from_numpy(data.dtype)
            self._facts[value] = Fact(dtype, data.shape, None if dtype == ir.DataType.STRING else data)
        return self._facts.get(value, Fact())

    def __setitem__(self, value: ir.Value, fact: Fact) -> None:
        self._facts[value] = fact

    def dtype(self, value: ir.Value | None) -> ir.DataType:
        return known(self[value].dtype)

    def shape(self, value: ir.Value | None) -> Shape:
        return known(self[value].shape)

    def rank(self, value: ir.Value | None) -> int:
        """0 for an input that is left out."""
        return 0 if value is None else len(self.shape(value))

    def constant(self, value: ir.Value | None) -> np.ndarray:
        data = self[value].data
        return known(None if data is None or data.dtype == object else data)

    def sizes(self, value: ir.Value | None) -> list[Dim]:
        return list(as_sizes(known(self[value].data)).flat)

    def numbers(self, value: ir.Value | None) -> list[Any]:
        return self.constant(value).ravel().tolist()

    def holds_sizes(self, value: ir.Value | None) -> bool:
        """Whether the value's data is known in terms of dynamic dimensions."""
        return (data := self[value].data) is not None and data.dtype == object

    def is_nonnegative(self, size: Dim) -> bool:
        return size in self._nonnegative or low(size) >= 0

    def clamped(self, size: Dim) -> Dim:
        return size if self.is_nonnegative(size) else most(size, 0)


def known(thing: Any) -> Any:
    if thing is None:
        raise Unknown
    return thing


def fixed(size: Dim) -> int:
    """A size that has to be a number."""
    if not isinstance(size, int):
        raise Unknown
    return size


def as_sizes(data: np.ndarray) -> np.ndarray:
    """Whole numbers of any type, as an array of sizes."""
    if data.dtype == object:
        return data
    if data.dtype.kind not in "biuf" or not (np.isfinite(data) & (data == np.round(data * 1))).all():
        raise Unknown
    return np.array([int(number) for number in data.flat], object).reshape(data.shape)
