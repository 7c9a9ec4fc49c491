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
from deploykit.graph.edit import attribute, operand, operands, operator, prune, scan_parts
from deploykit.graph.shapes import dims


def lists_to_tensors(model: ir.Model) -> None:
    """Shapes must have been inferred."""
    builder = Builder(model.graph)
    for node in list(model.graph.all_nodes()):
        if rewrite := _REWRITES.get(operator(node)):
            source = operands(node)[0].producer()
            if source is not None and (result := rewrite(builder.before(node), node, source)):
                replace(node.outputs[0], result)
    prune(model.graph)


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


def _stacked(b: Builder, node: ir.Node, loop: ir.Node) -> ir.Value | None:
    """A list that starts empty, gains one element a trip, and is read only here."""
    if operator(loop) != "Loop":
        return None
    body, carried, _, _ = scan_parts(loop)
    index = list(loop.outputs).index(operands(node)[0])
    if index >= len(carried):
        return None
    first, old, new, last = carried[index]
    insert = new.producer()
    if insert is None or operator(insert) != "SequenceInsert" or operator(first.producer()) != "SequenceEmpty":
        return None
    if operands(insert)[::2] != [old] or [len(value.uses()) for value in (old, new, last)] != [1, 0, 1]:
        return None
    element, axis, stacks = operands(insert)[1], attribute(node, "axis"), attribute(node, "new_axis", 0)
    rank = len(dims(element))
    if last.is_graph_output() or (element.shape is None and not (stacks and axis == 0)):
        return None

    # The carried list makes way for a scan output, which ONNX wants at the end.
    del body.inputs[2 + index], body.outputs[1 + index]
    body.remove(insert, safe=True)
    body.append(copy := ir.node("Identity", [element], outputs=[ir.Value(name=b.names.fresh("element"))]))
    copy.outputs[0].type, copy.outputs[0].shape = element.type, element.shape
    body.outputs.append(copy.outputs[0])
    inputs = [value for slot, value in enumerate(loop.inputs) if slot != 2 + index]
    results = b.before(loop).Loop(*inputs, body=body, outputs=len(loop.outputs))
    *others, frames = results if isinstance(results, tuple) else [results]
    del loop.attributes["body"]
    for before, after in zip([value for value in loop.outputs if value is not last], others, strict=True):
        replace(before, after)

    axis %= rank + stacks or 1
    if axis:
        frames = b.Transpose(frames, perm=[*range(1, axis + 1), 0, *range(axis + 1, rank + 1)])
    if stacks:
        return frames
    return b.Reshape(frames, b.Concat(b.Shape(frames, end=axis), [-1], b.Shape(frames, start=axis + 2), axis=0))


_REWRITES = {"SequenceAt": _element, "SequenceLength": _length, "ConcatFromSequence": _stacked}
