"""Give products the fixed shapes that the NPU needs, in ordinary ONNX.

A long or dynamic length becomes a Loop over chunks. The last chunk is padded with copies of the last frame. They
come after every real frame, and no result is read from them or from a state that has seen them.
"""

from collections.abc import Callable
from functools import partial

import numpy as np
import onnx_ir as ir

from deploykit.graph.build import Builder, constant_of, replace
from deploykit.graph.edit import operand
from deploykit.graph.loops import LoopBuilder
from deploykit.graph.operators import DENSE, RECURRENT
from deploykit.npu import rules
from deploykit.npu.cells import CellWeights, States, cells_of
from deploykit.npu.rules import CHUNK, LEAST_WORK, dims

# Some work along an axis: (builder, an index or frames, states) -> (its result, the next states).
Step = Callable[[Builder, ir.Value, States], tuple[ir.Value, States]]


def detach_addends(graph: ir.Graph) -> None:
    """Take out of each Gemm a third input that is no constant vector, such as the other product of a cell."""
    root = Builder(graph)
    for node in rules.products(graph):
        addend = operand(node, 2)
        if node.op_type == "Gemm" and addend and (constant_of(addend) is None or len(dims(addend)) != 1):
            b, beta = root.before(node), node.attributes.get_float("beta", 1.0)
            product = b.Gemm(*node.inputs[:2], **node.attributes)
            replace(node.outputs[0], b.Add(product, addend if beta == 1 else b.Mul(addend, b.CastLike(beta, addend))))
            b.graph.remove(node, safe=True)


def open_single_steps(graph: ir.Graph) -> None:
    """Write each recurrent layer of one frame as plain operators, which can share a region with their neighbours."""
    root = Builder(graph)
    for node in rules.products(graph):
        if _is_movable_layer(node) and _is_single_step(node) and rules.work(node) >= LEAST_WORK:
            _replace_layer(root.before(node), node, partial(_single_step, node=node))


def chunk_lengths(graph: ir.Graph, most_frames: int) -> list[ir.Node]:
    """Loop over recurrent layers, and dense layers of run-time rows. Returns the new layers that the NPU takes.

    A recurrent layer takes `most_frames` a call. With 1, it is written as plain operators.
    """
    root, before = Builder(graph), set(graph.all_nodes())
    for node in rules.products(graph):
        if _is_movable_layer(node):
            frames = min(dims(node.inputs[0])[0] or most_frames, most_frames)
            if frames * cells_of(node)[0].work >= LEAST_WORK:
                _replace_layer(root.before(node), node, partial(_each_sequence, node=node, frames=frames))
        elif _has_run_time_rows(node) and CHUNK * rules.elements(node.inputs[1]) >= LEAST_WORK:
            _replace_dense(root.before(node), node)
    return [node for node in graph.all_nodes() if node.op_type in RECURRENT and node not in before]


def _is_movable_layer(node: ir.Node) -> bool:
    return node.op_type in RECURRENT and not rules.obstacle(node)


def _has_run_time_rows(node: ir.Node) -> bool:
    return node.op_type in DENSE and not rules.obstacle(node) and None in dims(node.inputs[0])


def _is_single_step(node: ir.Node) -> bool:
    frames, batch, _ = dims(node.inputs[0])
    return frames == 1 and batch is not None and operand(node, 4) is None


def _replace_layer(
    b: Builder, node: ir.Node, run: Callable[[Builder, CellWeights, States], tuple[ir.Value, States]]
) -> None:
    """`run` gives one direction's frames, [time, batch, units], and its last states."""
    directions = []
    for index, cell in enumerate(cells_of(node)):
        given = [operand(node, 5), operand(node, 6)] if cell.kind == "LSTM" else [operand(node, 5)]
        first = [b.Gather(state, index) if state else _zeros(b, node, cell) for state in given]
        y, last = run(b, cell, first)
        directions.append([b.Unsqueeze(y, [1]), *(b.Unsqueeze(state, [0]) for state in last)])
    for output, parts, axis in zip(node.outputs, zip(*directions, strict=True), (1, 0, 0), strict=False):
        replace(output, b.Concat(*parts, axis=axis))
    b.graph.remove(node, safe=True)


def _zeros(b: Builder, node: ir.Node, cell: CellWeights) -> ir.Value:
    return b.ConstantOfShape(b.Concat(b.Shape(node.inputs[0], start=1, end=2), [cell.units], axis=0))


def _single_step(b: Builder, cell: CellWeights, states: States, *, node: ir.Node) -> tuple[ir.Value, States]:
    states = cell.step(b, b.Squeeze(node.inputs[0], [0]), states)
    return b.Unsqueeze(states[0], [0]), states


def _each_sequence(
    b: Builder, cell: CellWeights, first: States, *, node: ir.Node, frames: int
) -> tuple[ir.Value, States]:
    """The NPU takes one sequence at a time, and forwards only."""
    x, lengths = node.inputs[0], operand(node, 4)
    steps, batch = _size(b, x, 0), _size(b, x, 1)
    ends = b.Cast(lengths, to=ir.DataType.INT64) if lengths else b.Expand(steps, b.Unsqueeze(batch, [0]))
    if cell.reverse:
        x = b.ReverseSequence(x, ends)
    fixed_steps = dims(node.inputs[0])[0]
    ragged = frames > 1 and (fixed_steps is None or fixed_steps % frames > 0)
    run = _exact_chunks if ragged and rules.keeps_cell_state(node) else _padded_chunks

    def sequence(body: Builder, row: ir.Value, _: States) -> tuple[ir.Value, States]:
        """Its first hidden state, its frames and an LSTM's last cell state, as the rows of one tensor."""
        states = [body.Gather(state, body.Unsqueeze(row, [0])) for state in first]
        y, last = run(body, cell, body.Gather(x, row, axis=1), states, frames)
        return body.Concat(states[0], y, *last[1:], axis=0), []

    rows = b.Transpose(_loop(b, batch, [], 0, sequence)[0], perm=[1, 0, 2])
    times = b.Range(0, steps, 1)
    y = b.Gather(rows, b.Add(times, 1))
    if lengths:
        # A negative length becomes one past the end, so that the gather refuses it instead of wrapping round.
        ends = b.Where(b.Less(ends, 0), b.Add(steps, 1), ends)
        h = b.GatherND(rows, b.Concat(b.Unsqueeze(ends, [1]), b.Unsqueeze(b.Range(0, batch, 1), [1]), axis=1))
        h = b.Where(b.Unsqueeze(b.Greater(ends, 0), [1]), h, 0.0)
        y = b.Where(b.Less(b.Unsqueeze(times, [1, 2]), b.Unsqueeze(ends, [1])), y, 0.0)
    else:
        h = b.Gather(rows, steps)
    last = [h, b.Gather(rows, -1)] if rules.keeps_cell_state(node) else [h]
    return b.ReverseSequence(y, ends) if cell.reverse else y, last


def _padded_chunks(b: Builder, cell: CellWeights, x: ir.Value, states: States, frames: int) -> tuple[ir.Value, States]:
    return _padded(b, x, frames, states, cell.units, partial(_advance, cell, frames))


def _exact_chunks(b: Builder, cell: CellWeights, x: ir.Value, states: States, frames: int) -> tuple[ir.Value, States]:
    """Whole chunks, then single frames, since an LSTM shows its cell state only at the end of a chunk."""
    steps = _size(b, x, 0)
    whole = b.Div(steps, frames)
    y, states = _chunks(b, x, 0, whole, frames, states, cell.units, partial(_advance, cell, frames))
    done = b.Mul(whole, frames)
    rest, states = _chunks(b, x, done, b.Sub(steps, done), 1, states, cell.units, partial(_advance, cell, 1))
    return b.Gather(b.Concat(y, rest, axis=0), b.Range(0, steps, 1)), states


def _advance(cell: CellWeights, frames: int, b: Builder, x: ir.Value, states: States) -> tuple[ir.Value, States]:
    if frames > 1:
        return cell.layer(b, x, states)
    states = cell.step(b, x, states)
    return states[0], states


def _replace_dense(b: Builder, node: ir.Node) -> None:
    x, *weights = node.inputs
    inputs, outputs = dims(x)[-1], dims(node.outputs[0])[-1]
    assert outputs is not None

    def product(body: Builder, rows: ir.Value, _: States) -> tuple[ir.Value, States]:
        return getattr(body, node.op_type)(rows, *weights, **node.attributes), []

    y, _ = _padded(b, b.Reshape(x, [-1, inputs]), CHUNK, [], outputs, product)
    replace(node.outputs[0], b.Reshape(y, b.Concat(b.Shape(x, end=-1), [outputs], axis=0), allowzero=1))
    b.graph.remove(node, safe=True)


def _padded(b: Builder, x: ir.Value, frames: int, states: States, units: int, step: Step) -> tuple[ir.Value, States]:
    """The last states have seen the padding, if there is any."""
    steps = _size(b, x, 0)
    y, states = _chunks(b, x, 0, b.Div(b.Add(steps, frames - 1), frames), frames, states, units, step)
    return b.Gather(y, b.Range(0, steps, 1)), states


def _chunks(
    b: Builder, x: ir.Value, start: ir.Value | int, count: ir.Value, frames: int, states: States, units: int, step: Step
) -> tuple[ir.Value, States]:
    """Take `count` chunks of the rows of x, from row `start`."""
    last = b.Sub(_size(b, x, 0), 1)

    def chunk(body: Builder, index: ir.Value, states: States) -> tuple[ir.Value, States]:
        rows = body.Add(body.Add(body.Mul(index, frames), start), np.arange(frames))
        y, states = step(body, body.Gather(x, body.Min(rows, last)), states)
        y.dtype, y.shape = ir.DataType.FLOAT, ir.Shape([frames, units])  # the shape of no chunks at all
        return y, states

    y, states = _loop(b, count, states, units, chunk)
    return b.Reshape(y, [-1, units]), states


def _loop(b: Builder, count: ir.Value, states: States, units: int, step: Step) -> tuple[ir.Value, States]:
    loop = LoopBuilder(b)
    carried = [loop.carry("state", first, np.float32, [1, units]) for first in states]
    result, following = step(loop.body, loop.index, carried)
    for state, value in zip(carried, following, strict=True):
        loop.update(state, value)
    last = loop.close(count, collect=[result])
    return last[result], [last[state] for state in carried]


def _size(b: Builder, x: ir.Value | None, axis: int) -> ir.Value:
    return b.Gather(b.Shape(x), axis)
