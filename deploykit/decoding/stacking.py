"""Run a step for all beams at once, whatever batch it was exported for.

Each value that differs between beams gains a leading axis. The others, such as attention keys, stay as they are and
are shared. An operator that no rule covers runs once per beam, in a loop of its own, so every step comes out exact.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
import onnx_ir as ir

from deploykit.graph.build import Builder, constant_of
from deploykit.graph.edit import attribute, operand, operands, operator, reads, subgraphs
from deploykit.graph.loops import Loop


class _NoRule(Exception):
    """The rule does not cover this use of its operator."""


class Stacker:
    def __init__(self, b: Builder, stacked: dict[ir.Value, ir.Value], beams: int) -> None:
        self.b, self.beams = b, beams
        self.twins = dict(stacked)  # a value of the step -> the same for all beams

    def add(self, node: ir.Node) -> None:
        """Append the node's stacked form. The node itself is left for dead-code removal, where it is not needed."""
        if not any(value in self.twins for value in reads(node)):
            self.b.graph.append(node)
            return
        try:
            if operator(node) not in _RULES:
                raise _NoRule
            results = _RULES[node.op_type](self, node)
            self.b.graph.append(node)
        except _NoRule:
            results = self._beam_by_beam(node)
        self.twins.update(zip(node.outputs, results if isinstance(results, tuple) else (results,), strict=False))

    def stacked(self, value: ir.Value) -> ir.Value:
        if value in self.twins:
            return self.twins[value]
        return self.b.Expand(value, self.b.Concat([self.beams], self.b.Shape(value), axis=0))

    def only(self, node: ir.Node, index: int = 0) -> ir.Value:
        """The stacked input at `index`, for a rule that lets no other input vary."""
        value = node.inputs[index]
        if value is None or any(x in self.twins for at, x in enumerate(node.inputs) if at != index):
            raise _NoRule
        return self.twins[value]

    def aligned(self, value: ir.Value | None, rank: int) -> ir.Value | None:
        """Ready to be broadcast to `rank` axes after the beams'."""
        if value is None or value not in self.twins:
            return value
        missing = list(range(1, 1 + rank - _rank(value)))
        return self.b.Unsqueeze(self.twins[value], missing) if missing else self.twins[value]

    def like(self, node: ir.Node, *inputs: Any, **changes: Any) -> Any:
        attributes = {name: given.value for name, given in node.attributes.items()} | changes
        return self.b.op(node.op_type, *inputs, outputs=len(node.outputs), name=f"{node.name}/beams", **attributes)

    def merge(self, value: ir.Value | None, axis: int) -> ir.Value | None:
        """The beams as part of the batch, which is `axis` of three, or the first of any number."""
        if value is None:
            return None
        x = self.b.Transpose(self.stacked(value), perm=[1, 0, 2, 3]) if axis else self.stacked(value)
        return self.b.Reshape(x, self.b.Concat([0] * axis + [-1], self.b.Shape(x, start=axis + 2), axis=0))

    def unmerge(self, value: ir.Value, axis: int) -> ir.Value:
        """The reverse, for a batch that is the first axis, or the last but one."""
        shape = self.b.Concat([0] * axis + [self.beams, -1], self.b.Shape(value, start=axis + 1), axis=0)
        x = self.b.Reshape(value, shape)
        return self.b.Transpose(x, perm=[axis, *range(axis), axis + 1, axis + 2]) if axis else x

    def _beam_by_beam(self, node: ir.Node) -> tuple[ir.Value, ...]:
        loop = Loop(self.b)
        for reader in (node, *(inner for graph in subgraphs(node) for inner in graph.all_nodes())):
            for index, value in enumerate(reader.inputs):
                if value is not None and value in self.twins:
                    reader.replace_input_with(index, loop.body.Gather(self.twins[value], loop.index))
        loop.body.graph.append(node)
        for output in node.outputs:
            output.name = output.name or self.b.names.fresh("unused")
        return tuple(loop.close(self.beams, collect=node.outputs).values())


def _rank(value: ir.Value | None) -> int:
    if value is None or value.shape is None:
        raise _NoRule
    return len(value.shape)


def _shifted(axes: Any) -> Any:
    """Axes that count from the front pass the beams' axis. Those that count from the back stay."""
    if axes is None or np.size(axes) == 0:
        raise _NoRule
    return (np.asarray(axes) + (np.asarray(axes) >= 0)).tolist()


def _unary(s: Stacker, node: ir.Node) -> Any:
    return s.like(node, s.only(node), *node.inputs[1:])


def _broadcasting(s: Stacker, node: ir.Node) -> Any:
    rank = max(map(_rank, node.inputs))
    return s.like(node, *(s.aligned(value, rank) for value in node.inputs))


def _along(default: int) -> Callable[[Stacker, ir.Node], Any]:
    def rule(s: Stacker, node: ir.Node) -> Any:
        return s.like(node, s.only(node), *node.inputs[1:], axis=_shifted(attribute(node, "axis", default)))

    return rule


def _over_axes(s: Stacker, node: ir.Node) -> Any:
    if "axes" in node.attributes:
        return s.like(node, s.only(node), axes=_shifted(attribute(node, "axes")))
    return s.like(node, s.only(node), _shifted(constant_of(operand(node, 1))))


def _slice(s: Stacker, node: ir.Node) -> Any:
    return s.like(node, s.only(node), *node.inputs[1:3], _shifted(constant_of(operand(node, 3))), *node.inputs[4:])


def _gather(s: Stacker, node: ir.Node) -> Any:
    if node.inputs[0] in s.twins or attribute(node, "axis", 0) != 0:
        return _along(0)(s, node)
    return s.like(node, node.inputs[0], s.only(node, 1))


def _concat(s: Stacker, node: ir.Node) -> Any:
    return s.like(node, *map(s.stacked, operands(node)), axis=_shifted(attribute(node, "axis")))


def _transpose(s: Stacker, node: ir.Node) -> Any:
    return s.like(node, s.only(node), perm=[0, *_shifted(attribute(node, "perm"))])


def _reshape(s: Stacker, node: ir.Node) -> Any:
    return s.like(node, s.only(node), s.b.Concat([s.beams], node.inputs[1], axis=0))


def _tile(s: Stacker, node: ir.Node) -> Any:
    return s.like(node, s.only(node), s.b.Concat([1], node.inputs[1], axis=0))


def _expand(s: Stacker, node: ir.Node) -> Any:
    s.only(node)
    return s.like(node, s.aligned(node.inputs[0], _rank(node.outputs[0])), node.inputs[1])


def _shape(s: Stacker, node: ir.Node) -> Any:
    """One beam's shape, which is the same for all: the node stays, and its result is not stacked."""
    node.replace_input_with(0, s.b.Gather(s.only(node), 0))
    return ()


def _matmul(s: Stacker, node: ir.Node) -> Any:
    left, right = node.inputs
    if right not in s.twins and _rank(right) <= 2:
        return _unary(s, node)
    if min(_rank(left), _rank(right)) < 2:
        raise _NoRule
    return _broadcasting(s, node)


def _per_row(s: Stacker, node: ir.Node) -> Any:
    """Gemm or Conv, whose rows are independent unless the bias has rows too."""
    s.only(node)
    if attribute(node, "transA") or ((bias := operand(node, 2)) is not None and _rank(bias) > 1):
        raise _NoRule
    return s.unmerge(s.like(node, s.merge(node.inputs[0], 0), *node.inputs[1:]), 0)


def _recurrent(s: Stacker, node: ir.Node) -> Any:
    batch_axes = {0: 1, 4: 0, 5: 1, 6: 1}  # of X, sequence_lens and the first states
    weights = [value for index, value in enumerate(node.inputs) if index not in batch_axes]
    if attribute(node, "layout") or any(value in s.twins for value in weights):
        raise _NoRule
    inputs = [s.merge(x, batch_axes[index]) if index in batch_axes else x for index, x in enumerate(node.inputs)]
    results = s.like(node, *inputs)
    sequence, *last = results if isinstance(results, tuple) else (results,)
    return (s.unmerge(sequence, 2), *(s.unmerge(value, 1) for value in last))


_RULES: dict[str, Callable[[Stacker, ir.Node], Any]] = {
    op_type: rule
    for op_types, rule in {
        "Abs Cast Ceil Celu Clip Cos Elu Erf Exp Floor Gelu HardSigmoid HardSwish Identity LeakyRelu Log Mish": _unary,
        "Neg Not Reciprocal Relu Round Selu Sigmoid Sign Sin Softplus Softsign Sqrt Tanh": _unary,
        "Add And Div Equal Greater GreaterOrEqual Less LessOrEqual Max Min Mod Mul Or Pow Sub Sum Where": _broadcasting,
        "LayerNormalization LogSoftmax LpNormalization Softmax TopK": _along(-1),
        "ArgMax ArgMin Split": _along(0),
        "ReduceL2 ReduceLogSumExp ReduceMax ReduceMean ReduceMin ReduceSum Squeeze Unsqueeze": _over_axes,
        "Conv Gemm": _per_row,
        "GRU LSTM RNN": _recurrent,
        "Concat": _concat,
        "Expand": _expand,
        "Gather": _gather,
        "MatMul": _matmul,
        "Reshape": _reshape,
        "Shape": _shape,
        "Slice": _slice,
        "Tile": _tile,
        "Transpose": _transpose,
    }.items()
    for op_type in op_types.split()
}
