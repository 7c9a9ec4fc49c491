"""Build ONNX nodes tersely, with names that are unique in the whole model.

b = Builder(model.graph).before(node)
y = b.Softmax(b.Mul(x, 0.5), axis=-1)       # literals become initializers: float32, int64 or bool
values, indices = b.TopK(y, [3], outputs=2)
replace(node.outputs[0], values)

body = b.subgraph("body")
total, frame = body.input("total", np.float32, [4]), body.input("frame", np.float32, [4])
last = b.Scan(zeros, frames, body=body.finish(body.Add(total, frame)), num_scan_inputs=1)
"""

import copy
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from typing import Any, Self

import numpy as np
import onnx_ir as ir

# A Slice's ends that lie beyond any axis.
BEFORE_START, PAST_END = int(np.iinfo(np.int64).min), int(np.iinfo(np.int64).max)


class Names:
    """Hands out names that nobody holds yet."""

    def __init__(self, taken: Iterable[str | None] = ()) -> None:
        self._taken = set(taken)
        self._counts: Counter[str] = Counter()

    def fresh(self, wanted: str) -> str:
        name = wanted
        while name in self._taken:
            self._counts[wanted] += 1
            name = f"{wanted}_{self._counts[wanted]}"
        self._taken.add(name)
        return name


class Builder:
    """Appends to a graph. Make one for the main graph, which reads every name once, and derive the others from it."""

    def __init__(self, graph: ir.Graph, prefix: str = "") -> None:
        self.graph = graph
        self.prefix = prefix
        self.names = Names([*(value.name for value in all_values(graph)), *(node.name for node in graph.all_nodes())])
        self._anchor: ir.Node | None = None

    def before(self, node: ir.Node) -> Self:
        """A builder that inserts ahead of `node`, in whichever graph holds it, and names things after it."""
        assert node.graph is not None
        return self._derive(node.graph, f"{node.name}/", node)

    def named(self, name: str) -> Self:
        """A builder for the same place, which names things after `name`."""
        return self._derive(self.graph, f"{name}/", self._anchor)

    def subgraph(self, name: str) -> Self:
        """A builder for a new body or branch, which may read this graph's values. End it with `finish`."""
        graph = ir.Graph([], [], nodes=[], name=self.names.fresh(self.prefix + name))
        return self._derive(graph, f"{graph.name}/", None)

    def input(self, name: str, dtype: Any, shape: Iterable[Any] | None = None) -> ir.Value:
        """`dtype` is numpy's or ONNX's."""
        if not isinstance(dtype, ir.DataType):
            dtype = ir.DataType.from_numpy(np.dtype(dtype))
        value = ir.val(self.names.fresh(self.prefix + name), dtype, None if shape is None else ir.Shape(shape))
        self.graph.inputs.append(value)
        return value

    def state(self, name: str, first: np.ndarray) -> ir.Value:
        """An input that a call hands on to the next. An initializer holds its first value, unless that is zeros."""
        value = self.input(name, first.dtype, first.shape)
        if first.any():
            set_data(value, first)
        return value

    def next_state(self, state: ir.Value, new: ir.Value) -> ir.Value:
        """`new`, named and declared as the output that feeds `state`."""
        output = self.Identity(new)
        output.name, output.type, output.shape = self.names.fresh(f"{state.name}/next"), state.type, state.shape
        return output

    def constant(self, data: Any, name: str = "constant") -> ir.Value:
        array = np.asarray(data)
        if array.dtype == np.float64 and not isinstance(data, np.ndarray | np.generic):
            array = array.astype(np.float32 if array.size else np.int64)
        name = self.names.fresh(self.prefix + name)
        tensor = ir.tensor(np.asarray(array, order="C"), name=name)
        value = ir.val(name, tensor.dtype, array.shape, const_value=tensor)
        self.graph.register_initializer(value)
        return value

    def op(
        self,
        op_type: str,
        *inputs: Any,
        outputs: int | None = None,
        name: str | None = None,
        domain: str = "",
        **attributes: Any,
    ) -> Any:
        """One value or, if the number of `outputs` is stated, a tuple. An input or attribute of None is omitted."""
        values = [x if x is None or isinstance(x, ir.Value) else self.constant(x) for x in inputs]
        while values and values[-1] is None:  # an empty last input crashes some of ONNX Runtime's fusions
            values.pop()
        name = self.names.fresh(name or self.prefix + op_type)
        results = [
            ir.Value(name=self.names.fresh(f"{name}:{index}")) for index in range(1 if outputs is None else outputs)
        ]
        given = {key: value for key, value in attributes.items() if value is not None}
        node = ir.node(op_type, values, given, domain=domain, outputs=results, name=name)
        if self._anchor is None:
            self.graph.append(node)
        else:
            self.graph.insert_before(self._anchor, node)
        return results[0] if outputs is None else tuple(results)

    def finish(self, *outputs: ir.Value) -> ir.Graph:
        """Set the graph's outputs. ONNX wants each to be made by one of the graph's own nodes, and listed once."""
        for value in outputs:
            if value.producer() is None or value.graph is not self.graph or value.is_graph_output():
                source, value = value, self.Identity(value)
                value.type, value.shape = source.type, source.shape
            self.graph.outputs.append(value)
        return self.graph

    def __getattr__(self, op_type: str) -> Callable[..., Any]:
        if not op_type[0].isupper():
            raise AttributeError(op_type)
        return partial(self.op, op_type)

    def _derive(self, graph: ir.Graph, prefix: str, anchor: ir.Node | None) -> Self:
        derived = copy.copy(self)
        derived.graph, derived.prefix, derived._anchor = graph, prefix, anchor
        return derived


def new_model(name: str, opset: int = 17) -> ir.Model:
    return ir.Model(ir.Graph([], [], nodes=[], opset_imports={"": opset}, name=name), ir_version=10)


def new_model_like(other: ir.Model) -> ir.Model:
    """An empty one, into which the other's nodes can move."""
    model = new_model(str(other.graph.name), other.opset_imports[""])
    model.ir_version = other.ir_version
    return model


def replace(old: ir.Value, new: ir.Value) -> None:
    """Make everything that reads `old` read `new`. A graph's output keeps its name and its declared type."""
    for node, index in tuple(old.uses()):
        if node is not new.producer():
            node.replace_input_with(index, new)
    if (graph := old.graph) is not None and old.is_graph_output():
        name, old.name = old.name, f"{old.name}/replaced"
        output = ir.Value(name=name, type=old.type, shape=old.shape)
        graph.append(ir.node("Identity", [new], outputs=[output], name=f"{name}/output"))
        for index, value in enumerate(graph.outputs):
            if value is old:
                graph.outputs[index] = output


def set_data(value: ir.Value, array: np.ndarray) -> None:
    """Give one of a graph's inputs an initializer."""
    assert value.graph is not None
    value.const_value = ir.tensor(np.array(array, order="C"), name=value.name)
    value.graph.register_initializer(value)


def constant_of(value: ir.Value | None) -> np.ndarray | None:
    """The value's data if it is a constant. A state's first value is none, though an initializer holds it."""
    if value is None or value.is_graph_input():
        return None
    tensor = ir.convenience.get_const_tensor(value)
    return None if tensor is None else tensor.numpy()


def all_values(graph: ir.Graph) -> Iterator[ir.Value]:
    """Each value that the graph or one of its subgraphs defines, once."""
    for scope in (graph, *graph.subgraphs()):
        yield from scope.inputs
        yield from (value for value in scope.initializers.values() if not value.is_graph_input())
        for node in scope:
            yield from node.outputs


def make_names_unique(graph: ir.Graph) -> None:
    """Give every node and value a name of its own, across subgraphs too. The graph's interface keeps its names."""
    values = dict.fromkeys([*graph.inputs, *graph.outputs, *all_values(graph)])
    omitted = {value for value in values if value.name == "" and not value.uses() and not value.is_graph_output()}
    _rename([value for value in values if value not in omitted], lambda value: "value")
    _rename(list(graph.all_nodes()), lambda node: node.op_type)


def _rename(things: Sequence[Any], default: Callable[[Any], str]) -> None:
    names, seen = Names(thing.name for thing in things), set()
    for thing in things:
        if not thing.name or thing.name in seen:
            thing.name = names.fresh(thing.name or default(thing))
        seen.add(thing.name)
