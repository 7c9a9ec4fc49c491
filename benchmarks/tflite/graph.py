"""Add to the main subgraph of a `.tflite` model. A tensor is its index."""

from collections.abc import Sequence
from graphlib import TopologicalSorter
from pathlib import Path

import numpy as np
from ai_edge_litert import schema_py_generated as schema
from ai_edge_litert.tools.flatbuffer_utils import get_builtin_code_from_operator_code, read_model, write_model

Op = schema.BuiltinOperator


class Graph:
    def __init__(self, path: Path | None = None) -> None:
        empty = schema.SubGraphT(tensors=[], inputs=[], outputs=[], operators=[])
        self.model = read_model(path) if path else schema.ModelT(3, [], [empty], buffers=[schema.BufferT()])
        main = self.model.subgraphs[0]
        self.tensors, self.operators = main.tensors, main.operators or []
        self.inputs, self.outputs = list(main.inputs), list(main.outputs)
        self.codes = [get_builtin_code_from_operator_code(code) for code in self.model.operatorCodes]

    def tensor(self, shape: Sequence[int], dtype: np.dtype | str = "float32") -> int:
        kind = getattr(schema.TensorType, np.dtype(dtype).name.upper())
        self.tensors.append(schema.TensorT(shape=list(shape), type=kind, name=f"added_{len(self.tensors)}"))
        return len(self.tensors) - 1

    def constant(self, values: np.ndarray) -> int:
        index = self.tensor(values.shape, values.dtype)
        self.tensors[index].buffer = len(self.model.buffers)
        self.model.buffers.append(schema.BufferT(data=np.frombuffer(values.tobytes(), np.uint8)))
        return index

    def shape(self, tensor: int) -> list[int]:
        return list(self.tensors[tensor].shape)

    def floats(self, tensor: int) -> np.ndarray | None:
        """Its values, if it is a float constant."""
        data = self.model.buffers[self.tensors[tensor].buffer].data
        if data is None or not len(data) or self.tensors[tensor].type != schema.TensorType.FLOAT32:
            return None
        return np.frombuffer(data, np.float32).reshape(self.shape(tensor))

    def operator(self, code: int, inputs: Sequence[int], outputs: Sequence[int], options: object) -> schema.OperatorT:
        if code not in self.codes:
            self.codes.append(code)
            self.model.operatorCodes.append(schema.OperatorCodeT(deprecatedBuiltinCode=code, builtinCode=code))
        kind = getattr(schema.BuiltinOptions, type(options).__name__.removesuffix("T")) if options else 0
        return schema.OperatorT(self.codes.index(code), list(inputs), list(outputs), kind, options)

    def apply(self, code: int, inputs: Sequence[int], shape: Sequence[int], options: object = None) -> int:
        self.operators.append(self.operator(code, inputs, [result := self.tensor(shape)], options))
        return result

    def each(self, code: int, *inputs: int) -> int:
        options = {Op.ADD: schema.AddOptionsT(), Op.SUB: schema.SubOptionsT(), Op.MUL: schema.MulOptionsT()}.get(code)
        return self.apply(code, inputs, self.shape(inputs[0]), options)

    def dense(self, x: int, weights: int, bias: int) -> int:
        shape, options = [*self.shape(x)[:-1], self.shape(weights)[0]], schema.FullyConnectedOptionsT(keepNumDims=True)
        return self.apply(Op.FULLY_CONNECTED, [x, weights, bias], shape, options)

    def pieces(self, x: int, axis: int, count: int) -> list[int]:
        """XNNPACK takes a split of up to four ways, and any number of slices."""
        if count == 1:
            return [x]
        shape = self.shape(x)
        shape[axis] //= count
        if count <= 4:
            inputs, outputs = [self.constant(np.array(axis, np.int32)), x], [self.tensor(shape) for _ in range(count)]
            self.operators.append(self.operator(Op.SPLIT, inputs, outputs, schema.SplitOptionsT(count)))
            return outputs
        size, step = self.constant(np.int32(shape)), np.eye(len(shape), dtype=np.int32)[axis] * shape[axis]
        return [self.apply(Op.SLICE, [x, self.constant(np.int32(step * i)), size], shape) for i in range(count)]

    def joined(self, parts: Sequence[int]) -> int:
        """Along the first axis."""
        if len(parts) == 1:
            return parts[0]
        shape = [sum(self.shape(part)[0] for part in parts), *self.shape(parts[0])[1:]]
        return self.apply(Op.CONCATENATION, parts, shape, schema.ConcatenationOptionsT(axis=0))

    def reshape(self, x: int, into: int) -> None:
        self.operators.append(self.operator(Op.RESHAPE, [x, self.constant(np.int32(self.shape(into)))], [into], None))

    def sort(self) -> None:
        """After operators were added ahead of others that read them."""
        makers = {tensor: number for number, each in enumerate(self.operators) for tensor in each.outputs}
        needs = {number: [makers[x] for x in each.inputs if x in makers] for number, each in enumerate(self.operators)}
        self.operators = [self.operators[number] for number in TopologicalSorter(needs).static_order()]

    def write(self, path: Path) -> None:
        """Without the weights that nothing reads any more."""
        main, self.model.signatureDefs = self.model.subgraphs[0], None
        main.operators, main.inputs, main.outputs = self.operators, self.inputs, self.outputs
        used = {entry.buffer for entry in self.model.metadata or ()}
        for subgraph in self.model.subgraphs:
            read = {*subgraph.outputs, *(tensor for each in subgraph.operators for tensor in each.inputs)}
            used |= {subgraph.tensors[tensor].buffer for tensor in read if tensor >= 0}
        for index in set(range(len(self.model.buffers))) - used:
            self.model.buffers[index].data = None
        write_model(self.model, path)
