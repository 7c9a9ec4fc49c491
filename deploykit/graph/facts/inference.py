"""One walk over a model, which learns what it can about each value. Only the inputs' declared shapes are trusted."""

import math
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir
import sympy

from deploykit.graph.build import constant_of
from deploykit.graph.edit import attribute, operand, operator, scan_parts
from deploykit.graph.facts.operators import DATA, MOVES, SHAPES, Unknown
from deploykit.graph.facts.sizes import Shape, Size, symbols, tidy
from deploykit.metadata import Metadata

# Data is worked out when it is no larger than this, or than the operands.
LARGEST_NEW_DATA = 1 << 16
# ONNX's inference reads only axes, sizes and scales.
LARGEST_ARGUMENT = 64


@dataclass(frozen=True)
class Fact:
    dtype: ir.DataType | None = None
    shape: Shape | None = None
    # Numbers, or with dtype object, sizes.
    data: np.ndarray | None = None


class Facts:
    """The accessors raise `Unknown` for what only a run would tell. A size that is unknown is a symbol of its own."""

    def __init__(self, model: ir.Model) -> None:
        self.opset = model.opset_imports[""]
        self._facts: dict[ir.Value | None, Fact] = {}
        self._nonnegative: set[Size] = set()
        # Each run-time size of the model's inputs -> an input and axis that have it.
        self.origins: dict[Size, tuple[ir.Value, int]] = {}
        may_be_empty = Metadata.of(model).may_be_empty
        for value in model.graph.inputs:
            shape = None if value.shape is None else tuple(_declared(size, may_be_empty) for size in value.shape)
            self._facts[value] = Fact(value.dtype, shape)
            for axis, size in enumerate(shape or ()):
                if symbols(size):
                    self.origins.setdefault(size, (value, axis))
        self._walk(model.graph)

    def __getitem__(self, value: ir.Value | None) -> Fact:
        if value not in self._facts and value is not None and (data := constant_of(value)) is not None:
            dtype = ir.DataType.from_numpy(data.dtype)
            self._facts[value] = Fact(dtype, data.shape, None if dtype == ir.DataType.STRING else data)
        return self._facts.get(value, Fact())

    def __setitem__(self, value: ir.Value, fact: Fact) -> None:
        self._facts[value] = fact

    def dtype(self, value: ir.Value | None) -> ir.DataType:
        return _known(self[value].dtype)

    def shape(self, value: ir.Value | None) -> Shape:
        return _known(self[value].shape)

    def constant(self, value: ir.Value | None) -> np.ndarray:
        data = self[value].data
        return _known(None if data is None or data.dtype == object else data)

    def sizes(self, value: ir.Value | None) -> list[Size]:
        data = _known(self[value].data)
        if data.dtype.kind not in "iuO":
            raise Unknown
        return [tidy(size) for size in data.flat]

    def numbers(self, value: ir.Value | None) -> list[Any]:
        return self.constant(value).ravel().tolist()

    def holds_sizes(self, value: ir.Value | None) -> bool:
        """Whether the value's data is known in terms of run-time sizes."""
        return (data := self[value].data) is not None and data.dtype == object

    def fill(self, value: ir.Value | None) -> float | None:
        """The one number that the value is filled with, whatever its shape."""
        data, node = self[value].data, value.producer() if value else None
        if data is not None:
            is_uniform = data.size and data.dtype.kind in "biuf" and np.all(data == data.flat[0])
            return data.flat[0].item() if is_uniform else None
        if node and operator(node) == "ConstantOfShape":
            return attribute(node, "value").numpy().item() if "value" in node.attributes else 0
        return self.fill(node.inputs[0]) if node and operator(node) in MOVES else None

    def assume_positive(self, size: Size) -> None:
        """For a size that the model cannot run without, such as a convolution's length."""
        self._nonnegative |= {size, size - 1}

    def is_nonnegative(self, size: Size) -> bool:
        return size in self._nonnegative or bool(sympy.sympify(size).is_nonnegative)

    def clamped(self, size: Size) -> Size:
        return tidy(size if self.is_nonnegative(size) else sympy.Max(size, 0))

    def _walk(self, graph: ir.Graph) -> None:
        for node in graph:
            kind = operator(node)
            if kind == "If":
                self._learn_branches(node)
            elif kind in ("Loop", "Scan"):
                self._learn_loop(node)
            elif kind and kind != "Constant":
                self._learn_types(node)
                # A rule that cannot be applied leaves ONNX's answer. It is the checker that reports a malformed node.
                with suppress(Unknown, ValueError, IndexError, TypeError):
                    self._learn_details(node)

    def _learn_types(self, node: ir.Node) -> None:
        inputs = {value.name or "": self[value] for value in node.inputs if value is not None}
        names: dict[Size, str] = {}
        types, arguments = {}, {}
        for name, fact in inputs.items():
            shape = fact.shape and [names.setdefault(n, f"n{len(names)}") if symbols(n) else n for n in fact.shape]
            types[name] = onnx.helper.make_tensor_type_proto(fact.dtype or 0, shape)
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

    def _learn_details(self, node: ir.Node) -> None:
        first = node.outputs[0]
        if node.op_type == "Shape":
            shape = self.shape(node.inputs[0])[attribute(node, "start") : attribute(node, "end")]
            self._learn_data(first, np.array(shape, object))
        if node.op_type in SHAPES and (self[first].shape is None or symbols(*self.shape(first))):
            self[first] = replace(self[first], shape=SHAPES[node.op_type](node, self))
        if node.op_type in DATA and not symbols(*(shape := self.shape(first))):
            operands = [None if value is None else _known(self[value].data) for value in node.inputs]
            given = [data for data in operands if data is not None]
            # Sizes stay whole numbers: as floats they are only ever compared.
            rounds = any(data.dtype == object for data in given) and not self.dtype(first).is_integer()
            if (rounds and node.op_type not in ("Cast", "Equal")) or self.dtype(first) == ir.DataType.STRING:
                return
            if math.prod(shape) <= max(LARGEST_NEW_DATA, sum(data.size for data in given)):
                results = DATA[node.op_type](node, shape, *operands)
                for value, data in zip(node.outputs, results if node.op_type == "Split" else [results], strict=True):
                    self._learn_data(value, np.asarray(data))

    def _learn_data(self, value: ir.Value, data: np.ndarray) -> None:
        dtype = self.dtype(value)
        if data.dtype != object or not symbols(*data.flat):
            data = data.astype(dtype.numpy(), copy=False)
        elif dtype.bitwidth < 32:
            return
        self[value] = Fact(dtype, data.shape, data)

    def _learn_branches(self, node: ir.Node) -> None:
        branches = attribute(node, "then_branch"), attribute(node, "else_branch")
        for branch in branches:
            self._walk(branch)
        for value, one, other in zip(node.outputs, *(branch.outputs for branch in branches), strict=True):
            self[value] = _common(self[one], self[other])

    def _learn_loop(self, node: ir.Node) -> None:
        parts, length = scan_parts(node), _unknown_size()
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


def _known(thing: Any) -> Any:
    if thing is None:
        raise Unknown
    return thing


def _unknown_size() -> Size:
    return sympy.Dummy(integer=True, nonnegative=True)


def _declared(size: int | ir.SymbolicDim, may_be_empty: list[str]) -> Size:
    if isinstance(size, int):
        return size
    if size.value is None:
        return _unknown_size()
    return sympy.Symbol(size.value, integer=True, **{"nonnegative" if size.value in may_be_empty else "positive": True})


def _common(one: Fact, other: Fact) -> Fact:
    if one.shape is None or other.shape is None or len(one.shape) != len(other.shape):
        return Fact(one.dtype)
    return Fact(one.dtype, tuple(a if a == b else _unknown_size() for a, b in zip(one.shape, other.shape, strict=True)))
