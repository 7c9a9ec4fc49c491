"""PyTorch's exporter can write the traced length into a Reshape as a number, though the input's length is dynamic.

Such a file fails at any other length, or gives a wrong shape without failing. The Reshape that joins a recurrent
layer's directions shows the fault and the number for certain, because only one target makes sense there.
"""

import math

import onnx_ir as ir

from deploykit.errors import DeploykitError
from deploykit.graph.build import Builder, constant_of
from deploykit.graph.edit import attribute, find, operand, operator, set_attributes
from deploykit.graph.facts import Facts
from deploykit.graph.operators import RECURRENT

ADVICE = (
    "Export it again with that axis dynamic and `dynamo=False`, give deploykit the PyTorch model itself, "
    "or put the traced length in [shape]."
)


def repair_baked_lengths(model: ir.Model) -> list[str]:
    """In place. The result holds what the user should be told."""
    reshapes = [node for node in model.graph if operator(node) == "Reshape" and _target(node)]
    if not (joins := [node for node in reshapes if _joins_directions(node)]):
        return []
    facts, builder = Facts(model), Builder(model.graph)
    traced: dict[object, int] = {}  # a dynamic size -> the number that stands for it
    repaired = []
    for node in reshapes:
        shape = facts[node.inputs[0]].shape or ()
        if node in joins:
            traced |= {n: was for n, was in zip(shape[:2], _target(node), strict=False) if _is_dynamic(n) and was > 1}
        if _repair(builder.before(node), node, shape, traced):
            repaired.append(node)
            facts = Facts(model)
    if not repaired:
        return []
    _refuse_other_uses(model, facts, traced)
    return [
        f"PyTorch's exporter baked the traced length into {len(repaired)} Reshape node(s), such as "
        f"{repaired[0].name!r}. They now follow the input's length"
    ]


def _target(reshape: ir.Node) -> list[int]:
    target = constant_of(operand(reshape, 1))
    return [] if target is None else target.ravel().tolist()


def _is_dynamic(size: object) -> bool:
    return not isinstance(size, int)


def _joins_directions(reshape: ir.Node) -> bool:
    """[time, direction, batch, hidden], transposed and reshaped to [time, batch, direction * hidden]."""
    transpose = reshape.inputs[0].producer() if reshape.inputs[0] else None
    if (
        transpose is None
        or operator(transpose) != "Transpose"
        or list(attribute(transpose, "perm", ())) != [0, 2, 1, 3]
    ):
        return False
    layer, target = transpose.inputs[0].producer() if transpose.inputs[0] else None, _target(reshape)
    if layer is None or operator(layer) not in RECURRENT or len(target) != 3:
        return False
    width = attribute(layer, "hidden_size", 0) * (2 if attribute(layer, "direction") == "bidirectional" else 1)
    return target[2] in (-1, width) and max(target[:2]) > 1


def _repair(b: Builder, reshape: ir.Node, shape: tuple, traced: dict[object, int]) -> bool:
    """A number is a dynamic size if it had that value, and what comes before or after it holds as many elements."""
    target: list = _target(reshape)
    then, pieces = [traced.get(size, size) for size in shape], [[size] for size in target]
    if any(map(_is_dynamic, then)):
        return False
    for axis in (axis for axis, size in enumerate(shape) if size in traced):
        for slot in (slot for slot, size in enumerate(target) if size == then[axis]):
            sides = ((target[:slot], then[:axis]), (target[slot + 1 :], then[axis + 1 :]))
            if any(math.prod(written) == math.prod(given) for written, given in sides):
                pieces[slot] = b.Gather(b.Shape(reshape.inputs[0]), [axis])
                break
    if all(isinstance(piece, list) for piece in pieces):
        return False
    reshape.replace_input_with(1, b.Concat(*pieces, axis=0))
    if "allowzero" in reshape.attributes:
        set_attributes(reshape, allowzero=0)
    return True


def _refuse_other_uses(model: ir.Model, facts: Facts, traced: dict[object, int]) -> None:
    """The same number as a mean's divisor or as the last step's index would be silently wrong at other lengths."""
    for node in find(model.graph, "Div", "Gather", "Slice"):
        shape = facts[node.inputs[0]].shape or ()
        if node.op_type == "Div":
            numbers, suspects = _numbers(node, 1), set(traced.values())
        else:
            axes = [attribute(node, "axis", 0)] if node.op_type == "Gather" else _numbers(node, 3) or [0]
            lengths = [traced[shape[axis]] for axis in axes if shape and shape[axis] in traced]
            numbers, suspects = _numbers(node, 1) + _numbers(node, 2), {n - back for n in lengths for back in (0, 1)}
        if baked := suspects.intersection(numbers):
            raise DeploykitError(
                f"PyTorch's exporter baked the traced length into this file: node {node.name!r} ({node.op_type}) "
                f"uses the number {baked.pop()}. {ADVICE}"
            )


def _numbers(node: ir.Node, slot: int) -> list:
    data = constant_of(operand(node, slot))
    return [] if data is None or data.size > 8 else data.ravel().tolist()
