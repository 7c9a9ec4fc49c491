"""PyTorch's exporter can write the traced length into a Reshape as a number, though the input's length is dynamic.

Such a file fails at any other length, or gives a wrong shape without failing. Two Reshapes show the fault and the
number for certain, because only one target makes sense there: the one that joins a recurrent layer's directions, and
the one that splits attention's heads.
"""

from typing import Any

import onnx_ir as ir

from deploykit.errors import DeploykitError
from deploykit.graph.build import Builder, constant_of
from deploykit.graph.edit import attribute, find, operand, operands, operator, set_attributes
from deploykit.graph.facts import Facts
from deploykit.graph.operators import RECURRENT
from deploykit.symbolic.dims import Dim, product
from deploykit.symbolic.sizes import Shape

ADVICE = (
    "Export it again with that axis dynamic and `dynamo=False`, give deploykit the PyTorch model itself, "
    "or put the traced length in [shape]."
)


def repair_baked_lengths(model: ir.Model) -> list[str]:
    """In place. The result holds what the user should be told."""
    reshapes = [node for node in model.graph if operator(node) == "Reshape"]
    if not any(_is_after_layer(node) or _is_before_heads(node) for node in reshapes):
        return []
    facts, builder = Facts(model), Builder(model.graph)
    traced: dict[Dim, int] = {}  # a dynamic size -> the number that stands for it
    repaired = []
    for node in reshapes:
        shape, target = facts[node.inputs[0]].shape or (), _target(node, facts)
        certain = 2 if _joins_directions(node, target) else 1 if _splits_heads(node, shape, target) else 0
        for size, was in zip(shape[:certain], target, strict=False):
            if _is_dynamic(size) and isinstance(was, int) and was > 1:
                traced[size] = was
        if _repair(builder.before(node), node, shape, target, traced):
            repaired.append(node)
            facts = Facts(model)
    if not repaired:
        return []
    _refuse_other_uses(model, facts, traced)
    return [
        f"PyTorch's exporter baked the traced length into {len(repaired)} Reshape node(s), such as "
        f"{repaired[0].name!r}. They now follow the input's length"
    ]


def _target(reshape: ir.Node, facts: Facts) -> list[Dim]:
    target = facts[operand(reshape, 1)].data
    return [] if target is None else target.ravel().tolist()


def _is_dynamic(size: object) -> bool:
    return not isinstance(size, int)


def _is_transpose(node: ir.Node | None, *orders: list[int]) -> bool:
    return node is not None and operator(node) == "Transpose" and list(attribute(node, "perm", ())) in orders


def _is_after_layer(reshape: ir.Node) -> bool:
    transpose = operands(reshape)[0].producer()
    layer = operands(transpose)[0].producer() if transpose and _is_transpose(transpose, [0, 2, 1, 3]) else None
    return layer is not None and operator(layer) in RECURRENT


def _is_before_heads(reshape: ir.Node) -> bool:
    return any(_is_transpose(node, [1, 0, 2], [1, 2, 0]) for node in reshape.outputs[0].consumers())


def _joins_directions(reshape: ir.Node, target: list[Dim]) -> bool:
    """[time, direction, batch, hidden], transposed and reshaped to [time, batch, direction * hidden]."""
    if len(target) != 3 or not _is_after_layer(reshape):
        return False
    layer = reshape.predecessors()[0].predecessors()[0]
    width = attribute(layer, "hidden_size", 0) * (2 if attribute(layer, "direction") == "bidirectional" else 1)
    return target[2] in (-1, width)


def _splits_heads(reshape: ir.Node, shape: Shape, target: list[Dim]) -> bool:
    """Attention's [time, batch, features], reshaped to [time, batch * heads, features / heads] and transposed."""
    return len(shape) == len(target) == 3 and product(shape[1:]) == product(target[1:]) and _is_before_heads(reshape)


def _repair(b: Builder, reshape: ir.Node, shape: Shape, target: list[Dim], traced: dict[Dim, int]) -> bool:
    """A number is a dynamic size if it had that value, and what comes before or after it holds as many elements."""
    then, written = ([traced.get(size, size) for size in sizes] for sizes in (shape, target))
    axes: dict[int, int] = {}  # by their slots in the target
    for axis in (axis for axis, size in enumerate(shape) if size in traced):
        for slot in (slot for slot, size in enumerate(target) if size == then[axis]):
            sides = ((written[:slot], then[:axis]), (written[slot + 1 :], then[axis + 1 :]))
            if any(product(one) == product(other) for one, other in sides):
                axes[slot] = axis
                break
    if not axes:
        return False

    def piece(slot: int) -> Any:
        if slot in axes:
            return b.Gather(b.Shape(reshape.inputs[0]), [axes[slot]])
        return b.Gather(reshape.inputs[1], [slot]) if _is_dynamic(target[slot]) else [target[slot]]

    reshape.replace_input_with(1, b.Concat(*map(piece, range(len(target))), axis=0))
    if "allowzero" in reshape.attributes:
        set_attributes(reshape, allowzero=0)
    return True


def _refuse_other_uses(model: ir.Model, facts: Facts, traced: dict[Dim, int]) -> None:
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
