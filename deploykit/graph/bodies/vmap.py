"""Run a body for many rows at once, such as the beams of a search or the steps of a Scan.

Each value that differs between rows gains a leading axis. The others, such as attention keys, stay as they are and are
shared. An operator's record says how it takes the new axis: by broadcasting, by shifting the axes that it names, or as
part of an axis that passes through it.
"""

from collections.abc import Callable, Hashable, Mapping
from typing import Any

import numpy as np
import onnx_ir as ir

from deploykit.graph.build import Builder
from deploykit.graph.edit import attribute, operands, operator, reads, subgraphs
from deploykit.graph.facts import Facts, Unknown
from deploykit.graph.known import known
from deploykit.graph.loops import LoopBuilder, time_to
from deploykit.graph.operators import ELEMENTWISE, record_of

Results = tuple[ir.Value, ...]


class Vmap:
    def __init__(self, b: Builder, facts: Facts, batched: Mapping[ir.Value, ir.Value], rows: int | None = None) -> None:
        """`facts` are those of one row. Without a number of `rows`, the rules that need it do not apply."""
        self.b, self.facts, self._rows = b, facts, rows
        self.batched = dict(batched)  # a value of the body -> the same for all rows

    @property
    def rows(self) -> int:
        return known(self._rows)

    def apply(self, node: ir.Node) -> Results:
        """The node's outputs for all rows. Raises `Unknown` if no rule covers this use of its operator."""
        if operator(node) in _RULES:
            return _RULES[node.op_type](self, node)
        if operator(node) in ELEMENTWISE:
            return _broadcast(self, node)
        return _shift_axes(self, node) if record_of(node).axis else _merge_rows(self, node)

    def add(self, node: ir.Node) -> None:
        """Append any node, for all rows. What no rule covers runs row by row, in a loop of its own."""
        if not any(value in self.batched for value in reads(node)):
            self.b.graph.append(node)
        elif operator(node) == "Shape":  # it is the same for all rows
            node.replace_input_with(0, self.b.Gather(self.only(node), 0))
            self.b.graph.append(node)
        else:
            try:
                results = self.apply(node)
                self.b.graph.append(node)  # for `prune` to release what it reads
            except Unknown:
                results = self._row_by_row(node)
            self.batched.update(zip(node.outputs, results, strict=True))

    def for_all(self, value: ir.Value) -> ir.Value:
        """With the leading axis, even if the rows share it."""
        if value in self.batched:
            return self.batched[value]
        return self.b.Expand(value, self.b.Concat([self.rows], self.b.Shape(value), axis=0))

    def only(self, node: ir.Node, index: int = 0) -> ir.Value:
        """The batched input at `index`, for a rule that lets no other input vary."""
        value = node.inputs[index]
        if value is None or any(x in self.batched for at, x in enumerate(node.inputs) if at != index):
            raise Unknown
        return self.batched[value]

    def aligned(self, value: ir.Value | None, rank: int) -> ir.Value | None:
        """Ready to be broadcast to `rank` axes after the leading one."""
        if value is None or value not in self.batched:
            return value
        missing = list(range(1, 1 + rank - self.facts.rank(value)))
        return self.b.Unsqueeze(self.batched[value], missing) if missing else self.batched[value]

    def like(self, node: ir.Node, *inputs: Any, **changes: Any) -> Results:
        attributes = {name: given.value for name, given in node.attributes.items()} | changes
        return self.b.op(node.op_type, *inputs, outputs=len(node.outputs), name=f"{node.name}/batched", **attributes)

    def merge(self, value: ir.Value, axis: int) -> ir.Value:
        """With the rows as part of one of its own axes."""
        b, x, rank = self.b, self.for_all(value), self.facts.rank(value)
        x = b.Transpose(x, perm=time_to(axis, rank + 1)) if axis else x
        return b.Squeeze(b.Reshape(x, [*[0] * axis, 1, -1, *[0] * (rank - axis - 1)]), [axis])

    def unmerge(self, merged: ir.Value, axis: int, rank: int) -> ir.Value:
        b = self.b
        x = b.Reshape(b.Unsqueeze(merged, [axis]), [*[0] * axis, self.rows, -1, *[0] * (rank - axis - 1)])
        return b.Transpose(x, perm=np.argsort(time_to(axis, rank + 1)).tolist()) if axis else x

    def _row_by_row(self, node: ir.Node) -> Results:
        loop = LoopBuilder(self.b)
        for reader in (node, *(inner for graph in subgraphs(node) for inner in graph.all_nodes())):
            for index, value in enumerate(reader.inputs):
                if value is not None and value in self.batched:
                    reader.replace_input_with(index, loop.body.Gather(self.batched[value], loop.index))
        loop.body.graph.append(node)
        for output in node.outputs:
            output.name = output.name or self.b.names.fresh("unused")
        return tuple(loop.close(self.rows, collect=node.outputs).values())


def _shifted(axes: Any) -> Any:
    """Axes that count from the front pass the new one. Those that count from the back stay."""
    if axes is None or np.size(axes) == 0:
        raise Unknown
    return (np.asarray(axes) + (np.asarray(axes) >= 0)).tolist()


def _first_input(v: Vmap, node: ir.Node) -> Results:
    return v.like(node, v.only(node), *node.inputs[1:])


def _broadcast(v: Vmap, node: ir.Node) -> Results:
    if len(node.inputs) == 1:
        return _first_input(v, node)
    rank = max(map(v.facts.rank, node.inputs))
    return v.like(node, *(v.aligned(value, rank) for value in node.inputs))


def _shift_axes(v: Vmap, node: ir.Node) -> Results:
    argument = known(record_of(node).axis)
    axes = _shifted(argument.stated(node, v.facts))
    inputs = [*map(v.for_all, operands(node))] if argument.of_all_inputs else [v.only(node), *node.inputs[1:]]
    if argument.input_of(node) is None:
        return v.like(node, *inputs, **{argument.name: axes})
    inputs[argument.slot] = np.array(axes, argument.stated(node, v.facts).dtype)
    return v.like(node, *inputs)


def _merge_rows(v: Vmap, node: ir.Node) -> Results:
    """Along an axis that passes through an operator, the rows are just more positions."""
    inputs, outputs = known(record_of(node).axes)(node, v.facts)
    inputs = [*inputs, *[()] * len(node.inputs)][: len(node.inputs)]

    def takes_rows(label: Hashable) -> bool:
        """Every batched input has the axis, and none is broadcast along it."""
        pairs = [(x, labels) for x, labels in zip(node.inputs, inputs, strict=True) if x]
        is_one = {v.facts.shape(x)[labels.index(label)] == 1 for x, labels in pairs if label in labels}
        return len(is_one) == 1 and all(label in labels for x, labels in pairs if x in v.batched)

    label = known(next((label for label in outputs[0] if label is not None and takes_rows(label)), None))
    merged = [
        v.merge(x, labels.index(label)) if x and label in labels else x
        for x, labels in zip(node.inputs, inputs, strict=True)
    ]
    results = zip(v.like(node, *merged), [*outputs, *outputs[-1:] * len(node.outputs)], strict=False)
    return tuple(v.unmerge(result, labels.index(label), len(labels)) for result, labels in results)


def _gather(v: Vmap, node: ir.Node) -> Results:
    if node.inputs[0] in v.batched:
        return _shift_axes(v, node)
    return _merge_rows(v, node) if attribute(node, "axis", 0) else v.like(node, node.inputs[0], v.only(node, 1))


def _expand(v: Vmap, node: ir.Node) -> Results:
    v.only(node)
    return v.like(node, v.aligned(node.inputs[0], v.facts.rank(node.outputs[0])), node.inputs[1])


def _matmul(v: Vmap, node: ir.Node) -> Results:
    left, right = node.inputs
    if right not in v.batched and v.facts.rank(right) <= 2:
        return _first_input(v, node)
    return _merge_rows(v, node) if min(v.facts.rank(left), v.facts.rank(right)) < 2 else _broadcast(v, node)


def _no_rule(v: Vmap, node: ir.Node) -> Results:
    raise Unknown


# The operators whose records do not say all: most have an argument with an entry for each axis.
_RULES: dict[str, Callable[[Vmap, ir.Node], Results]] = {
    "Clip": _first_input,
    "PRelu": _first_input,
    "Expand": _expand,
    "Gather": _gather,
    "MatMul": _matmul,
    "Reshape": lambda v, node: v.like(node, v.only(node), v.b.Concat([v.rows], node.inputs[1], axis=0)),
    "Resize": _no_rule,
    "Tile": lambda v, node: v.like(node, v.only(node), v.b.Concat([1], node.inputs[1], axis=0)),
    "Transpose": lambda v, node: v.like(node, v.only(node), perm=[0, *_shifted(attribute(node, "perm"))]),
}
