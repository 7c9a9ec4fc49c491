"""What the NPU may take, and what is worth handing over. Call `learn_shapes` first, and after each rewrite."""

import math
from collections.abc import Callable

import numpy as np
import onnx_ir as ir

from deploykit import compiler
from deploykit.graph.build import all_values, constant_of
from deploykit.graph.edit import is_used, operand
from deploykit.graph.operators import CONVOLUTIONS, DENSE, RECURRENT, RESHAPES, OperatorClass
from deploykit.graph.summary import multiply_adds_of

# Multiply-adds that one call of the NPU must do to earn its hand-over. A judgement: no board was timed.
LEAST_WORK = 50_000
# Frames, or rows of a dense layer, that one call takes from a longer or a dynamic length.
CHUNK = 16

# Einsum is not offered to the toolkit.
_PRODUCTS = OperatorClass(DENSE, CONVOLUTIONS, RECURRENT)
_ACTIVATIONS = {"LSTM": ["sigmoid", "tanh", "tanh"], "GRU": ["sigmoid", "tanh"]}
# Operators that may lie between two products -> how many of their inputs may be computed. Divisions, roots,
# normalisations and reductions are absent because fp16 lacks the range for them.
_LINKS = {
    **dict.fromkeys(["Add", "Mul", "Sub"], 2),
    **dict.fromkeys(["BatchNormalization", "Clip", "LeakyRelu", "PRelu", "Relu", "Sigmoid", "Tanh"], 1),
    **dict.fromkeys(["Slice", "Split", "Transpose"], 1),
    "Concat": None,
}


def learn_shapes(model: ir.Model) -> None:
    """From the compiler, since ONNX's inference loses them in loops and in shape arithmetic."""
    tensors = compiler.tensors_of(model)
    for value in all_values(model.graph):
        value.meta["tensor"] = tensors.get(str(value.name))


def dims(value: ir.Value | None) -> list[int | None]:
    """None stands for a dynamic dimension."""
    assert value is not None
    return [size if isinstance(size, int) else None for size in value.meta["tensor"].shape]


def _is_float(value: ir.Value | None) -> bool:
    return value is not None and value.meta["tensor"] is not None and value.meta["tensor"].dtype == "float32"


def elements(value: ir.Value | None) -> int:
    """With dynamic dimensions at 1."""
    return math.prod(1 if size is None else size for size in dims(value))


def products(graph: ir.Graph) -> list[ir.Node]:
    """Those that can run, in subgraphs too. A branch that is never taken has no shapes."""
    nodes = (node for node in graph.all_nodes() if node.op_type in _PRODUCTS and not node.domain)
    return [node for node in nodes if any(value.meta["tensor"] for value in node.outputs)]


def work(node: ir.Node) -> int:
    """A product's multiply-adds, with dynamic dimensions at 1."""
    return multiply_adds_of(node, dims)


def obstacle(node: ir.Node) -> str | None:
    """Why no rewrite can put this product on the NPU."""
    return next((reason for reason, applies in _OBSTACLES.items() if applies(node)), None)


def is_fixed(node: ir.Node) -> bool:
    """Whether the node's data has a form that can cross to the NPU."""
    data = [node.inputs[0], *node.outputs] if node.op_type in RESHAPES else [*computed(node), *node.outputs]
    return all(_is_float(value) and len(dims(value)) <= 4 and all(dims(value)) for value in data)


def is_link(node: ir.Node) -> bool:
    if node.domain or node.op_type not in {*_LINKS, *RESHAPES} or not is_fixed(node):
        return False
    if node.op_type in RESHAPES:
        return True
    if _LINKS[node.op_type] == 2:  # the NPU broadcasts little but constants
        return all(dims(value) == dims(node.outputs[0]) for value in computed(node))
    return all(_is_constant(value) for value in node.inputs[_LINKS[node.op_type] or len(node.inputs) :])


def is_view(node: ir.Node) -> bool:
    """Whether a link's result is all of its first input, in the same order."""
    if node.op_type == "Transpose":
        shape = dims(node.inputs[0])
        moved = [axis for axis in node.attributes.get_ints("perm", range(len(shape))[::-1]) if shape[axis] != 1]
        return moved == sorted(moved)
    if node.op_type == "Slice" and (steps := operand(node, 4)) and np.any(constant_of(steps) != 1):
        return False
    copies = node.op_type in {*RESHAPES, "Concat", "Slice", "Split"} and len(node.outputs) == 1
    return copies and elements(node.outputs[0]) == elements(node.inputs[0])


def computed(node: ir.Node) -> list[ir.Value]:
    return [value for value in node.inputs if value and not _is_constant(value)]


def _is_constant(value: ir.Value | None) -> bool:
    return value is None or constant_of(value) is not None


def _has_computed_weights(node: ir.Node) -> bool:
    return not all(map(_is_constant, node.inputs[1:4] if node.op_type in RECURRENT else node.inputs[1:]))


def _is_unusual_cell(node: ir.Node) -> bool:
    if node.op_type not in _ACTIVATIONS:
        return False
    usual = _ACTIVATIONS[node.op_type] * (dims(node.inputs[1])[0] or 1)
    return (
        [name.lower() for name in node.attributes.get_strings("activations", usual)] != usual
        or operand(node, 7) is not None
        or "clip" in node.attributes
        or any(node.attributes.get_int(name, 0) for name in ("input_forget", "layout"))
    )


def _is_unusual_dense(node: ir.Node) -> bool:
    return node.op_type in DENSE and (len(dims(node.inputs[1])) != 2 or bool(node.attributes.get_int("transA", 0)))


def keeps_cell_state(node: ir.Node) -> bool:
    """Whether anything reads an LSTM's last cell state."""
    return any(map(is_used, node.outputs[2:]))


_OBSTACLES: dict[str, Callable[[ir.Node], bool]] = {
    "the NPU has no plain RNN": lambda node: node.op_type == "RNN",
    "it is not float32": lambda node: not _is_float(node.inputs[0]),
    "its weights are computed": _has_computed_weights,
    "it has peepholes, clipping or other activations": _is_unusual_cell,
    "it is no product of rows and one matrix": _is_unusual_dense,
    "it has both sequence_lens and a cell state that is read": (
        lambda node: operand(node, 4) is not None and keeps_cell_state(node)
    ),
    "it is a convolution of a dynamic dimension, or in three dimensions": (
        lambda node: node.op_type in CONVOLUTIONS and not is_fixed(node)
    ),
}
