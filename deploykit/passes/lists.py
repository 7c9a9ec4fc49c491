"""Turn the lists of TorchScript's loops, which ONNX calls sequences, into tensors.

    frames = x.unbind(0)                  SplitToSequence
    for t in range(len(frames)):          SequenceLength    -> the size of that axis
        h = cell(frames[t], h)            SequenceAt        -> Gather
        results.append(h)                 SequenceInsert    -> a scan output of the Loop
    torch.stack(results)                  ConcatFromSequence

Newer exporters also write `split` and `chunk` as SplitToSequence. A list of fixed length becomes its elements, and a
piece of any other becomes a Slice. Any other use of a sequence stays, and is refused as unsupported.
"""

import numpy as np
import onnx_ir as ir

from deploykit.graph.build import Builder, constant_of, replace
from deploykit.graph.edit import (
    Scanned,
    ScanParts,
    attribute,
    find,
    operand,
    operands,
    operator,
    prune,
    remove,
    scan_parts,
    unwrapped,
)
from deploykit.graph.facts import Facts
from deploykit.graph.loops import rebuild_loop, time_to
from deploykit.passes.base import graph_pass
from deploykit.passes.opsets import has_usual_opset

MOST_PIECES = 256  # that a list is spelled out in, so that a long sequence is not unrolled


@graph_pass(needs=[has_usual_opset])
def lists_to_tensors(model: ir.Model) -> None:
    graph, b = model.graph, Builder(model.graph)
    # Each read that is rewritten may tell the shape of what the next list is split from.
    while reads := find(graph, *_READS)[::-1]:
        lists = _Lists(b, Facts(model))
        results = {node: result for node in reads if (result := _READS[operator(node)](lists, node))}
        for node, result in reversed(results.items()):  # one read's result may be an earlier read
            replace(node.outputs[0], result)
        prune(graph)
        if not results:
            break
    # Stacking one loop's list tells the rank of what the next loop appends.
    while joins := find(graph, "ConcatFromSequence"):
        facts = Facts(model)
        if not any(_stack(b.before(node), node, facts) for node in reversed(joins)):
            break
        prune(graph)


class _Lists:
    """Reads of a list, as operators on tensors. Each method gives None where it does not apply."""

    def __init__(self, b: Builder, facts: Facts) -> None:
        self.b, self.facts = b, facts
        self.known: dict[ir.Value, list[ir.Value] | None] = {}

    def element(self, node: ir.Node) -> ir.Value | None:
        b, (items, position) = self.b.before(node), operands(node)
        split, index = _split_behind(items), constant_of(position)
        if split and _is_unbind(split):
            place = b.Reshape(position, [1]) if _keeps_axis(split) else position
            return b.Gather(split.inputs[0], place, axis=attribute(split, "axis", 0))
        if index is not None and (listed := self.listed(items)) and -len(listed) <= index.item() < len(listed):
            return listed[index.item()]
        if split is None or (sizes := self._sizes(b, split)) is None:
            return None
        place = b.Reshape(position, [1])
        if self._rank(split.inputs[1]) == 0:  # the last piece may be short
            start = b.Mul(b.Gather(b.Range(0, self._count(b, split), 1), place), sizes)
            end = b.Add(start, sizes)
        else:
            end = b.Gather(b.CumSum(sizes, 0), place)
            start = b.Sub(end, b.Gather(sizes, place))
        return b.Slice(split.inputs[0], start, end, [attribute(split, "axis", 0)])

    def length(self, node: ir.Node) -> ir.Value | None:
        b, items = self.b.before(node), operands(node)[0]
        if split := _split_behind(items):
            return self._count(b, split)
        return None if (listed := self.listed(items)) is None else b.constant(len(listed))

    def joined(self, node: ir.Node) -> ir.Value | None:
        b, items, axis = self.b.before(node), operands(node)[0], attribute(node, "axis")
        new_axis = bool(attribute(node, "new_axis", 0))
        if (split := _split_behind(items)) and (rank := self._rank(whole := operands(split)[0])):
            cut = attribute(split, "axis", 0) % rank
            if _keeps_axis(split) and not new_axis and axis % rank == cut:
                return whole
            if not _keeps_axis(split) and new_axis:
                order = [each for each in range(rank) if each != cut]
                order.insert(axis % rank, cut)
                return b.Transpose(whole, perm=order)
        if not (listed := self.listed(items)):
            return None
        return b.Concat(*(b.Unsqueeze(x, [axis]) if new_axis else x for x in listed), axis=axis)

    def listed(self, items: ir.Value) -> list[ir.Value] | None:
        """The elements of a list whose length is fixed."""
        items = unwrapped(items)
        if items not in self.known:
            self.known[items] = self._made_by(node) if (node := items.producer()) else None
        return self.known[items]

    def _made_by(self, node: ir.Node) -> list[ir.Value] | None:
        match operator(node), operands(node):
            case "SequenceEmpty" | "SequenceConstruct", elements:
                return elements
            case "SplitToSequence", _:
                return self._pieces(node)
            case "SequenceInsert" | "SequenceErase" as op, [items, *others]:
                added, position = (others[:1], others[1:]) if op == "SequenceInsert" else ([], others)
                if (old := self.listed(items)) is None:
                    return None
                index = constant_of(position[0]) if position else np.array(len(old) if added else -1)
                if index is None or not -len(old) <= index.item() < len(old) + len(added):
                    return None
                at = index.item() + len(old) * (index.item() < 0)
                return [*old[:at], *added, *old[at + (not added) :]]
        return None

    def _pieces(self, split: ir.Node) -> list[ir.Value] | None:
        b, (x, *given), axis = self.b.before(split), operands(split), attribute(split, "axis", 0)
        size = constant_of(given[0]) if given else np.array(1)
        length = (shape := self.facts[x].shape) and shape[axis]
        match self.facts[given[0]].shape if given else ():
            case (int(count),):
                sizes = self._sizes(b, split)
            case () if size is not None and size > 0 and isinstance(length, int):
                starts = range(0, length, size.item())
                count, sizes = len(starts), b.constant([min(size.item(), length - start) for start in starts])
            case _:
                return None
        if not 0 < count <= MOST_PIECES:
            return None
        pieces = b.Split(x, sizes, axis=axis, outputs=count) if count > 1 else [x]
        return [piece if _keeps_axis(split) else b.Squeeze(piece, [axis]) for piece in pieces]

    def _rank(self, value: ir.Value | None) -> int | None:
        return None if value is None or (shape := self.facts[value].shape) is None else len(shape)

    def _sizes(self, b: Builder, split: ir.Node) -> ir.Value | None:
        """As int64: one size for every piece, or a list of them."""
        if self._rank(sizes := operand(split, 1)) is None:
            return None
        fixed = constant_of(sizes)
        return b.Cast(sizes, to=ir.DataType.INT64) if fixed is None else b.constant(fixed.astype(np.int64))

    def _count(self, b: Builder, split: ir.Node) -> ir.Value | None:
        length = b.Gather(b.Shape(split.inputs[0]), attribute(split, "axis", 0))
        if _is_unbind(split):
            return length
        if (sizes := self._sizes(b, split)) is None:
            return None
        return b.Size(sizes) if self._rank(split.inputs[1]) else b.Div(b.Add(length, b.Sub(sizes, 1)), sizes)


def _split_behind(items: ir.Value) -> ir.Node | None:
    node = unwrapped(items).producer()
    return node if operator(node) == "SplitToSequence" else None


def _keeps_axis(split: ir.Node) -> bool:
    return operand(split, 1) is not None or bool(attribute(split, "keepdims", 1))


def _is_unbind(split: ir.Node) -> bool:
    size = constant_of(operand(split, 1))
    return operand(split, 1) is None or (size is not None and size.tolist() == 1)


def _stack(b: Builder, join: ir.Node, facts: Facts) -> bool:
    """Make a scan output of a list that starts empty, gains one element an iteration, and is read only by `join`."""
    items = operands(join)[0]
    loop = items.producer()
    if loop is None or operator(loop) != "Loop" or items.is_graph_output():
        return False
    parts = scan_parts(loop)
    listed = next((each for each in parts.carried if each.last is items), None)
    if listed is None or operator(listed.first.producer()) != "SequenceEmpty" or len(items.uses()) > 1:
        return False
    append = unwrapped(listed.new).producer()
    if append is None or operator(append) != "SequenceInsert" or list(listed.old.consumers()) != [append]:
        return False
    _, element, *position = operands(append)
    axis, new_axis = attribute(join, "axis"), attribute(join, "new_axis", 0)
    shape = element.shape if facts[element].shape is None else facts[element].shape
    if position or (shape is None and not (new_axis and axis == 0)):
        return False

    rank = len(shape or ())
    axis %= rank + new_axis
    joined = b.Transpose(items, perm=time_to(axis, rank + 1)) if axis else items
    if not new_axis and shape is not None and shape[axis] == 1:
        joined = b.Squeeze(joined, [axis + 1])
    elif not new_axis:
        joined = b.Reshape(joined, b.Concat(b.Shape(joined, end=axis), [-1], b.Shape(joined, start=axis + 2), axis=0))
    replace(join.outputs[0], joined)
    remove(join)
    carried = [each for each in parts.carried if each is not listed]
    rebuild_loop(b, loop, "Loop", ScanParts(parts.body, carried, [], [*parts.outputs, Scanned(items, element)]))
    return True


_READS = {"SequenceAt": _Lists.element, "SequenceLength": _Lists.length, "ConcatFromSequence": _Lists.joined}
