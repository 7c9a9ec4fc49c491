"""Turn the lists of TorchScript's loops, which ONNX calls sequences, into tensors.

    frames = x.unbind(0)                  SplitToSequence
    for t in range(len(frames)):          SequenceLength    -> the size of that axis
        h = cell(frames[t], h)            SequenceAt        -> Gather
        results.append(h)                 SequenceInsert    -> a scan output of the Loop
    torch.stack(results)                  ConcatFromSequence

Any other use of a sequence stays, and is refused as unsupported.
"""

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
from deploykit.passes.base import Pass


@Pass
def lists_to_tensors(model: ir.Model) -> None:
    graph, b = model.graph, Builder(model.graph)
    for node in list(graph.all_nodes()):
        if rewrite := _REWRITES.get(operator(node)):
            source = operands(node)[0].producer()
            if source is not None and (result := rewrite(b.before(node), node, source)):
                replace(node.outputs[0], result)
    prune(graph)
    # Stacking one loop's list tells the rank of what the next loop appends.
    while joins := find(graph, "ConcatFromSequence"):
        facts = Facts(model)
        if not any(_stack(b.before(node), node, facts) for node in reversed(joins)):
            break
        prune(graph)


def _element(b: Builder, node: ir.Node, split: ir.Node) -> ir.Value | None:
    if not _is_unbind(split):
        return None
    axis = attribute(split, "axis", 0)
    keeps_axis = operand(split, 1) is not None or attribute(split, "keepdims", 1)
    return b.Gather(split.inputs[0], b.Reshape(node.inputs[1], [1]) if keeps_axis else node.inputs[1], axis=axis)


def _length(b: Builder, node: ir.Node, split: ir.Node) -> ir.Value | None:
    return b.Gather(b.Shape(split.inputs[0]), attribute(split, "axis", 0)) if _is_unbind(split) else None


def _is_unbind(node: ir.Node) -> bool:
    if operator(node) != "SplitToSequence":
        return False
    size = constant_of(operand(node, 1))
    return operand(node, 1) is None or (size is not None and size.tolist() == 1)


def _stack(b: Builder, join: ir.Node, facts: Facts) -> bool:
    """Make a scan output of a list that starts empty, gains one element a trip, and is read only by `join`."""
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


_REWRITES = {"SequenceAt": _element, "SequenceLength": _length}
