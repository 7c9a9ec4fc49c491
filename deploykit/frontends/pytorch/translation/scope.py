"""A graph that is being built: the main one, a branch or a loop's body."""

from collections import ChainMap
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import onnx_ir as ir
import torch

from deploykit.frontends.pytorch.capture.tracing.sizes import Sizes
from deploykit.graph.build import Builder
from deploykit.graph.facts.rebuild import build_size
from deploykit.symbolic.dims import Dim, Formula, Symbol
from deploykit.symbolic.sizes import Shape, symbols

_SMALL = 64  # constants of up to this many numbers are made once
# ONNX Runtime or the compiler has no float64 form of these, or a faulty one.
_FLOAT32_ONLY = {"Acos", "Acosh", "Asin", "Asinh", "Atan", "Atanh", "Cosh", "Erf", "Sinh", "Tan"}
_FLOAT32_ONLY |= {"Celu", "Elu", "HardSigmoid", "HardSwish", "LeakyRelu", "PRelu", "Selu", "Softplus"}
_FLOAT32_ONLY |= {"AveragePool", "Conv", "ConvTranspose", "InstanceNormalization", "LogSoftmax"}


class Untranslatable(Exception):
    """The message says what has no ONNX form."""


@dataclass(frozen=True, eq=False)
class Operand:
    value: ir.Value
    shape: Shape
    dtype: torch.dtype
    fold: Callable[[], torch.Tensor] | None = None  # computes it, if it depends on no input
    is_zero: bool = False

    @property
    def rank(self) -> int:
        return len(self.shape)


def numpy_type(dtype: torch.dtype) -> np.dtype:
    if dtype.is_complex:
        raise Untranslatable("a complex tensor")
    return np.dtype(
        np.float32 if dtype.is_floating_point and dtype != torch.float64 else str(dtype).removeprefix("torch.")
    )


def onnx_type(dtype: torch.dtype) -> ir.DataType:
    return ir.DataType.from_numpy(numpy_type(dtype))


def as_array(tensor: torch.Tensor, floats: torch.dtype = torch.float32) -> np.ndarray:
    return (tensor.to(floats) if tensor.is_floating_point() else tensor).detach().numpy()


class Scope(Builder):
    """It makes no node twice, and it keeps what is the same in every iteration outside the loop."""

    def __init__(self, graph: ir.Graph, formulas: Sizes, evaluate: Callable[["Scope", Any, Any], ir.Value]) -> None:
        """`evaluate` builds one of PyTorch's formulas, as a scalar of a numpy type."""
        super().__init__(graph)
        self.formulas, self.repeats, self._evaluate = formulas, False, evaluate
        self.outer: Scope | None = None
        # One number each: a vector for a symbol that is a tensor's size, and otherwise a scalar.
        self.vectors: ChainMap[Dim, ir.Value] = ChainMap()
        self.scalars: ChainMap[Any, Any] = ChainMap()
        self.shapes: dict[ir.Value, Shape] = {}
        self.results: Sequence[Any] = ()  # the values that the rule in hand has to make
        self._main, self._made = self, ChainMap[Any, Any]()

    def subgraph(self, name: str, repeats: bool = False) -> Self:
        inner = super().subgraph(name)
        inner.outer, inner.repeats, inner.prefix = self, repeats, self.prefix
        inner.vectors, inner.scalars, inner._made = (x.new_child() for x in (self.vectors, self.scalars, self._made))
        return inner

    def checkpoint(self) -> Callable[[], None]:
        """Gives a function that forgets the nodes that have been made since, so that none is used again."""
        tables: list[Any] = [table for x in (self.vectors, self.scalars, self._made) for table in x.maps]
        kept = [table.copy() for table in tables]

        def forget() -> None:
            for table, old in zip(tables, kept, strict=True):
                table.clear()
                table.update(old)

        return forget

    @property
    def shape(self) -> Shape:
        return self.results[0].shape

    @property
    def dtype(self) -> torch.dtype:
        return self.results[0].dtype

    def op(
        self, op_type: str, *inputs: Any, outputs: int | None = None, name: str | None = None, **attributes: Any
    ) -> Any:
        """For a float64 result, a plain float is one too, and an operator with no such form works in float32."""
        is_wide = bool(self.results) and self.dtype == torch.float64
        values = [x if x is None else self.cast(x) if is_wide and type(x) is float else self.value(x) for x in inputs]
        if is_wide and op_type in _FLOAT32_ONLY:
            narrow = [x and self.Cast(x, to=ir.DataType.FLOAT) for x in values]
            return self.Cast(self._node(op_type, narrow, outputs, name, attributes), to=ir.DataType.DOUBLE)
        return self._node(op_type, values, outputs, name, attributes)

    def _node(self, op_type: str, values: list[Any], outputs: int | None, name: str | None, attributes: Any) -> Any:
        name = name or self.prefix + op_type
        if op_type == "Identity" or any(isinstance(x, ir.Graph) for x in attributes.values()):
            return super().op(op_type, *values, outputs=outputs, name=name, **attributes)
        key = op_type, *values, outputs, repr(attributes)
        if key not in self._made:
            home: Scope = self
            while home.outer and home.repeats and not any(x is not None and x.graph is home.graph for x in values):
                home = home.outer
            home._made[key] = Builder.op(home, op_type, *values, outputs=outputs, name=name, **attributes)
        return self._made[key]

    def constant(self, data: Any, name: str = "constant") -> ir.Value:
        main, array = self._main, np.asarray(data)
        key = type(data) is np.ndarray, array.dtype, array.shape, array.tobytes() if array.size <= _SMALL else object()
        if key not in main._made:
            outer, main.prefix = main.prefix, "" if "." in name else self.prefix
            main._made[key], main.prefix = Builder.constant(main, data, name), outer
        return main._made[key]

    def value(self, x: Any) -> ir.Value:
        if isinstance(x, Operand | ir.Value):
            return x.value if isinstance(x, Operand) else x
        if isinstance(x, list | tuple) and any(isinstance(item, Formula) for item in x):
            return self.sizes(x)
        return self.size(x) if isinstance(x, Formula) else self.constant(x)

    def cast(self, x: Any, dtype: torch.dtype | None = None) -> ir.Value:
        """A tensor or a number, in the type of the result or in another."""
        wanted = numpy_type(dtype or self.dtype)
        if isinstance(x, bool | int | float):
            with np.errstate(over="ignore"):
                return self.constant(np.array(x).astype(wanted))
        has = numpy_type(x.dtype if isinstance(x, Operand) else torch.int64)
        if has.kind == "f" and wanted.kind != "b" and wanted.itemsize < 4:  # PyTorch wraps around, as in -1.0 to 255
            x = self.Cast(x, to=ir.DataType.INT32)
        return self.value(x) if has == wanted else self.Cast(x, to=ir.DataType.from_numpy(wanted))

    def size(self, size: Dim) -> ir.Value:
        if isinstance(size, int):
            return self.constant(size)
        return self.scalars.get(size) or self.Squeeze(self.sizes([size]), [0])

    def sizes(self, sizes: Sequence[Dim]) -> ir.Value:
        if not symbols(*sizes):
            return self.constant(np.array(sizes, np.int64))
        built: dict[Dim, ir.Value] = {symbol: self._vector(symbol) for symbol in sorted(symbols(*sizes), key=str)}
        parts = [build_size(self, size, built) for size in sizes]
        return self.Concat(*parts, axis=0) if parts[1:] else parts[0]

    def filled(self, shape: Shape, number: Any, dtype: torch.dtype | None = None) -> ir.Value:
        return self.Expand(self.cast(number, dtype), self.sizes(shape)) if shape else self.cast(number, dtype)

    def expanded(self, x: Any, shape: Shape, dtype: torch.dtype | None = None) -> ir.Value:
        is_whole = isinstance(x, Operand) and x.shape == shape
        return self.cast(x, dtype) if is_whole else self.filled(shape, x, dtype)

    def reshaped(self, x: Any, shape: Sequence[Dim]) -> ir.Value:
        """With a constant target where one size at most is not a number."""
        if isinstance(x, Operand) and x.shape == tuple(shape):
            return x.value
        if sum(not isinstance(size, int) for size in shape) == 1 and 0 not in shape:
            shape = [size if isinstance(size, int) else -1 for size in shape]
        may_be_empty = not all(size == -1 or self.formulas.is_nonnegative(size - 1) for size in shape)
        return self.Reshape(x, self.sizes(shape), allowzero=1 if may_be_empty else None)

    def folded(self, x: Operand, change: Callable[[np.ndarray], np.ndarray] = lambda array: array) -> ir.Value:
        """A constant's data, changed, under the name of the weight that it comes from."""
        assert x.fold
        if (key := (x.value, change)) not in self._main._made:
            source: Any = x.value
            while (node := source.producer()) is not None:
                source = node.inputs[0]
            self._main._made[key] = value = self.constant(change(as_array(x.fold(), x.dtype)), str(source.name))
            value.meta["weight"] = source.name
        return self._main._made[key]

    def _vector(self, symbol: Symbol) -> ir.Value:
        if symbol in self.vectors:
            return self.vectors[symbol]
        if symbol in self.scalars:
            return self.Unsqueeze(self.scalars[symbol], [0])
        return self.Unsqueeze(self._evaluate(self, self.formulas.expressions[symbol], np.int64), [0])
