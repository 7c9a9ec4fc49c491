"""Reading and writing parts of a tensor. Writing one row is always a ScatterND, which a loop can make an output of."""

from functools import reduce

import numpy as np
import onnx_ir as ir

from deploykit.frontends.tflite.operation import Index, Operation, rule
from deploykit.graph.build import BEFORE_START, PAST_END, constant_of
from deploykit.graph.edit import operands, operator

# Axis -> its start, end and step.
Cuts = dict[int, tuple[Index, Index, int]]


@rule("GATHER", moves=True)
def _gather(op: Operation) -> ir.Value:
    b, axis = op.b, getattr(op.options, "axis", 0) % op.rank(0)
    if not (batch_axes := getattr(op.options, "batchDims", 0)):
        return b.Gather(*op.inputs, axis=axis)
    if batch_axes % (op.rank(1) + (batch_axes > 0)) != axis:
        raise op.refusal("it has other axes between its batch and the axis that it gathers along")
    return b.GatherND(op.inputs[0], b.Unsqueeze(op.int64(1), [-1]), batch_dims=axis)


@rule("GATHER_ND", moves=True)
def _gather_nd(op: Operation) -> ir.Value:
    return op.b.GatherND(op.inputs[0], op.int64(1))


@rule("EMBEDDING_LOOKUP", moves=True)
def _embedding_lookup(op: Operation) -> ir.Value:
    return op.b.Gather(op.inputs[1], op.inputs[0], axis=0)


@rule("ONE_HOT")
def _one_hot(op: Operation) -> ir.Value:
    """Unlike ONNX's, it marks nothing for a negative index."""
    b, rank = op.b, op.rank(0)
    axis = op.options.axis % (rank + 1)
    classes = np.arange(op.numbers(1)[0]).reshape(-1, *[1] * (rank - axis))
    return b.Where(b.Equal(b.Unsqueeze(op.int64(0), [axis]), classes), *op.inputs[2:])


@rule("SLICE", moves=True)
def _slice(op: Operation) -> ir.Value:
    """A size of -1 reaches the end."""
    b, cuts = op.b, Cuts()
    for axis, (start, size) in enumerate(zip(op.indices(1), op.indices(2), strict=True)):
        end = PAST_END if size == -1 else _sum(op, start, size)
        if isinstance(size, ir.Value):
            end = b.Where(b.Equal(_wide(op, size), -1), op.size(0, axis), end)
        cuts[axis] = start, end, 1
    return _cut(op, op.inputs[0], cuts)


@rule("STRIDED_SLICE", moves=True)
def _strided_slice(op: Operation) -> ir.Value:
    """Python's indexing, with a bit in one of the masks for each `:`, `...`, `None` and plain index."""
    options, entries = op.options, list(zip(op.indices(1), op.indices(2), op.numbers(3), strict=True))
    cuts, picks, new_axes, axis = Cuts(), dict[int, Index](), list[int](), 0
    for place, (start, end, step) in enumerate(entries):
        bit = 1 << place
        if options.ellipsisMask & bit:
            axis = op.rank(0) - sum(not options.newAxisMask >> later & 1 for later in range(place + 1, len(entries)))
            continue
        if options.newAxisMask & bit:
            new_axes.append(axis - len(picks) + len(new_axes))
            continue
        end = _sum(op, start, end) if options.offset else end
        start = (0 if step > 0 else -1) if options.beginMask & bit else start
        end = (PAST_END if step > 0 else BEFORE_START) if options.endMask & bit else end
        if options.shrinkAxisMask & bit:
            picks[axis] = start
        else:
            cuts[axis] = start, end, step
        axis += 1
    x = _cut(op, op.inputs[0], cuts)
    for axis, index in reversed(picks.items()):
        x = op.b.Gather(x, index, axis=axis)
    return op.b.Unsqueeze(x, new_axes) if new_axes else x


def _cut(op: Operation, x: ir.Value, cuts: Cuts) -> ir.Value:
    if not (cuts := {axis: cut for axis, cut in cuts.items() if cut != (0, PAST_END, 1)}):
        return x
    starts, ends, steps = map(op.vector, zip(*cuts.values(), strict=True))
    return op.b.Slice(x, starts, ends, list(cuts), steps)


def _wide(op: Operation, index: Index) -> Index:
    return index if isinstance(index, int) else op.b.Cast(index, to=ir.DataType.INT64)


def _sum(op: Operation, one: Index, other: Index) -> Index:
    if isinstance(one, int) and isinstance(other, int):
        return one + other
    return op.b.Add(_wide(op, one), _wide(op, other))


@rule("DYNAMIC_UPDATE_SLICE", moves=True)
def _dynamic_update_slice(op: Operation) -> ir.Value:
    """Each start is moved as far as the update needs to fit."""
    b, (whole, update, _), rank = op.b, op.inputs, op.rank(0)
    starts = [
        b.Clip(_wide(op, start), 0, b.Sub(op.size(0, axis), op.size(1, axis)))
        for axis, start in enumerate(op.indices(2))
    ]
    if op.shape(1) == [1, *op.shape(0)[1:]]:
        return _with_row(op, whole, starts[0], update)
    covered = []
    for axis, start in enumerate(starts):
        places = b.Sub(b.Range(0, op.size(0, axis), 1), start)
        nearest = b.Clip(places, 0, b.Sub(op.size(1, axis), 1))
        update = b.Gather(update, nearest, axis=axis)
        covered.append(b.Reshape(b.Equal(places, nearest), [-1, *[1] * (rank - 1 - axis)]))
    return b.Where(reduce(b.And, covered), update, whole)


def written_row(join: Operation) -> ir.Value | None:
    """The converter's other spelling of `items[i] = row`: concat(items[:i], row, items[i + 1:])."""
    if len(join.inputs) != 3 or (join.options and join.options.axis) or join.shape(1)[:1] != [1]:
        return None
    front, back = (join.walk.makers.get(join.inputs[slot]) for slot in (0, 2))
    if not (front and back and front.operator.kind == back.operator.kind == "SLICE"):
        return None
    (index, *widths), (following, *corner) = front.indices(2), back.indices(1)
    is_split = {*front.indices(1), *corner} == {0} and {*widths, *back.indices(2)} == {-1}
    if not is_split or front.inputs[0] is not back.inputs[0] or not _follows(following, index):
        return None
    return _with_row(join, front.inputs[0], _wide(join, index), join.inputs[1])


def _follows(later: Index, index: Index) -> bool:
    node = later.producer() if isinstance(later, ir.Value) else None
    if node is None or operator(node) != "Add" or index not in operands(node):
        return False
    return any(data is not None and data.tolist() == 1 for data in map(constant_of, operands(node)))


def _with_row(op: Operation, whole: ir.Value, index: Index, row: ir.Value) -> ir.Value:
    return op.b.ScatterND(whole, op.b.Reshape(index, [1, 1]), row)
