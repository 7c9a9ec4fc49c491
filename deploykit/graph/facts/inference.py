"""One walk over a model, which learns what it can about each value. Only the inputs' declared shapes are trusted."""

import math
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir

from deploykit.graph.edit import attribute, operand, operands, operator, scan_parts
from deploykit.graph.known import Fact, Known, Unknown, as_sizes, fixed, known
from deploykit.graph.metadata import Metadata
from deploykit.graph.operators import ELEMENTWISE, MOVES, record_of
from deploykit.graph.shapes import dims, size_names
from deploykit.symbolic.dims import UNBOUNDED, Dim, Symbol, ceil_div, low
from deploykit.symbolic.sizes import evaluate, symbols

# Data is worked out when it is no larger than this, or than the operands.
LARGEST_NEW_DATA = 1 << 16
# ONNX's inference reads only axes, sizes and scales.
LARGEST_ARGUMENT = 64
# A size with a longer formula counts as unknown, since formulas can double with each layer.
LONGEST_FORMULA = 1000


class Facts(Known):
    def __init__(self, model: ir.Model, least: Mapping[str, int] | None = None) -> None:
        """`least` narrows the question to dynamic dimensions of at least these values."""
        super().__init__(model.opset_imports[""])
        # The sizes that have to be at least 1 for the model to run.
        self.positive: set[Dim] = set()
        # Each dynamic dimension of the model's inputs -> an input and axis that have it.
        self.origins: dict[Dim, tuple[ir.Value, int]] = {}
        least = dict.fromkeys(Metadata.of(model).may_be_empty, 0) | dict(least or {})
        self.named = {name: Symbol(least.get(name, 1), UNBOUNDED, name) for name in size_names(model)}
        for value in model.graph.inputs:
            shape = tuple(n if isinstance(n, int) else self.named.get(n or "") or _unknown_size() for n in dims(value))
            self._facts[value] = Fact(value.dtype, None if value.shape is None else shape)
            for axis, size in enumerate(shape):
                if isinstance(size, Symbol):
                    self.origins.setdefault(size, (value, axis))
        self._walk(model.graph, always_runs=True)

    def fill(self, value: ir.Value | None) -> float | None:
        """The one number that the value is filled with, whatever its shape."""
        data, node = self[value].data, value.producer() if value else None
        if data is not None:
            is_uniform = data.size and data.dtype.kind in "biuf" and np.all(data == data.flat[0])
            return data.flat[0].item() if is_uniform else None
        if node and operator(node) == "ConstantOfShape":
            return attribute(node, "value").numpy().item() if "value" in node.attributes else 0
        return self.fill(node.inputs[0]) if node and operator(node) in MOVES else None

    def runs_at(self, sizes: Mapping[str, int]) -> bool:
        """False if those dynamic dimensions are known to leave a layer with too few frames."""
        values = {symbol: sizes[name] for name, symbol in self.named.items() if name in sizes}
        return all(evaluate(size, values) >= 1 for size in self.positive if symbols(size) <= values.keys())

    def _walk(self, graph: ir.Graph, always_runs: bool = False) -> None:
        # A rule that cannot be applied leaves ONNX's answer. It is the checker that reports a malformed node.
        unless_unknown = suppress(Unknown, ValueError, IndexError, TypeError, ZeroDivisionError)
        for node in graph:
            kind = operator(node)
            if not kind or kind == "Constant":
                continue
            if kind == "If":
                self._learn_branches(node)
            elif kind in ("Loop", "Scan"):
                self._learn_loop(node)
            else:
                self._learn_types(node)
                with unless_unknown:
                    self._learn_shape(node)
                with unless_unknown:
                    self._learn_data(node)
            with unless_unknown:
                for size in filter(symbols, record_of(node).positive(node, self)):
                    self._nonnegative |= {size, size - 1}
                    if always_runs:
                        self.positive.add(size)

    def _learn_types(self, node: ir.Node) -> None:
        inputs = {value.name or "": self[value] for value in node.inputs if value is not None}
        names: dict[Dim, str] = {}
        types, arguments = {}, {}
        for name, fact in inputs.items():
            shape: Any = [names.setdefault(n, f"n{len(names)}") if symbols(n) else n for n in fact.shape or ()]
            if node.op_type == "STFT" and len(shape) == 2:  # PyTorch leaves out a real signal's last axis
                shape.append(1)
            types[name] = onnx.helper.make_tensor_type_proto(fact.dtype or 0, None if fact.shape is None else shape)
            if fact.data is not None and fact.data.size <= LARGEST_ARGUMENT and fact.data.dtype != object:
                arguments[name] = onnx.numpy_helper.from_array(fact.data)
        try:
            schema = onnx.defs.get_schema(node.op_type, self.opset)
            opsets = [onnx.helper.make_opsetid("", self.opset)]
            found = onnx.shape_inference.infer_node_outputs(schema, ir.to_proto(node), types, arguments, None, opsets)
        except (onnx.defs.SchemaError, onnx.checker.ValidationError, onnx.shape_inference.InferenceError, ValueError):
            found = {}
        sizes = {name: size for size, name in names.items()}
        for value in node.outputs:
            tensor = found.get(value.name or "", onnx.TypeProto()).tensor_type
            shape = tuple(
                size.dim_value if size.HasField("dim_value") else sizes.get(size.dim_param) or _unknown_size()
                for size in tensor.shape.dim
            )
            dtype = ir.DataType(tensor.elem_type) if tensor.elem_type else None
            self[value] = Fact(dtype, shape if tensor.HasField("shape") else None)

    def _learn_shape(self, node: ir.Node) -> None:
        """Where all sizes are numbers ONNX is right, but for a window too many in an older opset's `ceil_mode`."""
        first = node.outputs[0]
        if self[first].shape is None or symbols(*self.shape(first)) or attribute(node, "ceil_mode"):
            shape = record_of(node).shape(node, self)
            shape = tuple(size if len(str(size)) <= LONGEST_FORMULA else _unknown_size() for size in shape)
            self[first] = replace(self[first], shape=shape)

    def _learn_data(self, node: ir.Node) -> None:
        first = node.outputs[0]
        if node.op_type == "Shape":
            shape = self.shape(node.inputs[0])[attribute(node, "start") : attribute(node, "end")]
            self._set_data(first, np.array(shape, object))
        elif (rounded := self._rounded_quotient(node)) is not None:
            self._set_data(first, rounded)
        elif (fold := record_of(node).fold) and self.dtype(first) != ir.DataType.STRING:
            numbers = tuple(map(fixed, self.shape(first)))
            given = [None if value is None else known(self[value].data) for value in node.inputs]
            if math.prod(numbers) > max(LARGEST_NEW_DATA, sum(data.size for data in given if data is not None)):
                return
            if any(map(self.holds_sizes, node.inputs)) and (node.op_type in ELEMENTWISE or node.op_type == "Concat"):
                if node.op_type == "Div" and not self.dtype(first).is_integer():
                    return  # sizes stay whole numbers
                given = [as_sizes(known(data)) for data in given]
            results = fold(node, numbers, *given)
            for value, data in zip(node.outputs, results if node.op_type == "Split" else [results], strict=True):
                self._set_data(value, np.asarray(data))

    def _rounded_quotient(self, node: ir.Node) -> np.ndarray | None:
        """Exporters divide sizes as floats, and then round."""
        truncates = node.op_type == "Cast" and self.dtype(node.outputs[0]).is_integer()
        division = operands(node)[0].producer() if truncates or node.op_type in ("Floor", "Ceil") else None
        if division is None or operator(division) != "Div" or not self.holds_sizes(division.inputs[0]):
            return None
        if self.dtype(division.outputs[0]).is_integer():
            return None
        (size,), (divisor,) = map(self.sizes, division.inputs)
        if low(divisor) < 1 or (truncates and low(size) < 0):
            raise Unknown
        rounded = ceil_div(size, divisor) if node.op_type == "Ceil" else size // divisor
        return np.full(tuple(map(fixed, self.shape(node.outputs[0]))), rounded, object)

    def _set_data(self, value: ir.Value, data: np.ndarray) -> None:
        dtype = self.dtype(value)
        if data.dtype != object or not symbols(*data.flat):
            data = data.astype(dtype.numpy(), copy=False)
        elif (dtype.bitwidth < 32 and dtype != ir.DataType.BOOL) or len(repr([*data.flat])) > LONGEST_FORMULA:
            return
        self[value] = Fact(dtype, data.shape, data)

    def _learn_branches(self, node: ir.Node) -> None:
        branches = attribute(node, "then_branch"), attribute(node, "else_branch")
        for branch in branches:
            self._walk(branch)
        for value, one, other in zip(node.outputs, *(branch.outputs for branch in branches), strict=True):
            self[value] = _common(self[one], self[other])

    def _learn_loop(self, node: ir.Node) -> None:
        parts = scan_parts(node)
        length: Dim = _unknown_size()
        if node.op_type == "Loop":
            self[parts.body.inputs[0]] = Fact(ir.DataType.INT64, ())
            self[parts.body.inputs[1]] = Fact(ir.DataType.BOOL, self[operand(node, 1)].shape or ())
        for scanned in parts.inputs:
            shape = list(self[scanned.sequence].shape or ())
            length = shape.pop(scanned.axis) if shape else length
            self[scanned.step] = Fact(self[scanned.sequence].dtype, self[scanned.sequence].shape and tuple(shape))
        for carried in parts.carried:
            self[carried.old] = replace(self[carried.first], data=None)
        self._walk(parts.body)
        if any(self[carried.old].shape != self[carried.new].shape for carried in parts.carried):
            for carried in parts.carried:
                self[carried.old] = Fact(self[carried.first].dtype)
            self._walk(parts.body)
        for carried in parts.carried:
            self[carried.last] = self[carried.old]
        for scanned in parts.outputs:
            step = self[scanned.step]
            shape = list(step.shape or ())
            shape.insert(scanned.axis % (len(shape) + 1), length)
            self[scanned.sequence] = Fact(step.dtype, None if step.shape is None else tuple(shape))


def _unknown_size() -> Symbol:
    return Symbol(0, UNBOUNDED)


def _common(one: Fact, other: Fact) -> Fact:
    if one.shape is None or other.shape is None or len(one.shape) != len(other.shape):
        return Fact(one.dtype)
    return Fact(one.dtype, tuple(a if a == b else _unknown_size() for a, b in zip(one.shape, other.shape, strict=True)))
