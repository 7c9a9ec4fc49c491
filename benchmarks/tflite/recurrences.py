"""Unroll LSTM and GRU into operators that XNNPACK takes, with every step's input in one product.

onnx2tf needs minutes to unroll a GRU, and makes six products a step. So each layer is cut out of the ONNX graph, the
rest is converted, and the layer is written into the result.
"""

from typing import NamedTuple

import numpy as np
import onnx
from onnx import helper, numpy_helper

from benchmarks.tflite.graph import Graph, Op
from deploykit.samples import Arrays

X, W, R, BIAS, LENGTHS, STATES = 0, 1, 2, 3, 4, slice(5, 7)  # among a node's inputs
PLAIN = {"LSTM": [b"Sigmoid", b"Tanh", b"Tanh"], "GRU": [b"Sigmoid", b"Tanh"]}


class Recurrence(NamedTuple):
    node: onnx.NodeProto
    constants: Arrays  # those of its inputs that are
    steps: int  # in all directions


def recurrences(model: onnx.ModelProto) -> list[Recurrence]:
    """Of a model whose shapes are fixed and inferred."""
    graph, found = model.graph, []
    types = {value.name: value.type.tensor_type for value in (*graph.input, *graph.value_info, *graph.output)}
    for node in (node for node in graph.node if node.op_type in PLAIN):
        constants = {each.name: numpy_helper.to_array(each) for each in graph.initializer if each.name in node.input}
        steps = types[node.input[X]].shape.dim[0].dim_value * len(constants[node.input[W]])
        found.append(Recurrence(node, constants, steps))
    return found


def cut_out(model: onnx.ModelProto, layers: list[Recurrence]) -> tuple[list[str], list[str]]:
    """What the layers give becomes further inputs, and what they take further outputs. Gives the names of both."""
    graph = model.graph
    types = {value.name: value.type for value in (*graph.input, *graph.value_info, *graph.output)}
    read = {name for node in graph.node for name in node.input} | {value.name for value in graph.output}
    given = [name for layer in layers for name in layer.node.output if name and name in read]
    taken = [name for layer in layers for name in layer.node.input if name and name not in layer.constants]
    for layer in layers:
        graph.node.remove(layer.node)
    for number, name in enumerate(given):
        graph.input.append(helper.make_value_info(f"given_{number}", types[name]))
        graph.node.insert(0, helper.make_node("Identity", [f"given_{number}"], [name]))
    for number, name in enumerate(taken):
        graph.output.append(helper.make_value_info(f"taken_{number}", types[name]))
        graph.node.append(helper.make_node("Identity", [name], [f"taken_{number}"]))
    return given, taken


def put_back(graph: Graph, layers: list[Recurrence], given: list[str], taken: list[str]) -> None:
    """Into what was converted after `cut_out`."""
    inputs, outputs = len(graph.inputs) - len(given), len(graph.outputs) - len(taken)
    results = dict(zip(given, graph.inputs[inputs:], strict=True))
    operands = dict(zip(taken, graph.outputs[outputs:], strict=True))
    del graph.inputs[inputs:], graph.outputs[outputs:]
    for layer in layers:
        for name, parts in zip(layer.node.output, unroll(graph, layer, operands), strict=False):
            if name in results:
                graph.reshape(graph.joined(parts), into=results[name])
    graph.sort()


def unroll(graph: Graph, layer: Recurrence, operands: dict[str, int]) -> list[list[int]]:
    """For each of the node's outputs, its parts of [1, batch, units] in order."""
    node, constants = layer.node, layer.constants
    attributes = {each.name: helper.get_attribute_value(each) for each in node.attribute}
    names, cell = [*node.input, "", "", "", ""], node.op_type
    w, r, x = constants[names[W]], constants[names[R]], operands[names[X]]
    (steps, batch, _), directions, units = graph.shape(x), len(w), r.shape[2]
    plain = attributes.get("activations", PLAIN[cell] * directions) == PLAIN[cell] * directions
    if not plain or names[LENGTHS] or (cell == "GRU" and not attributes.get("linear_before_reset")):
        raise ValueError("only PyTorch's form of a layer is unrolled here")

    biases = np.split(constants.get(names[BIAS], np.zeros((directions, 2 * w.shape[1]), np.float32)), 2, axis=1)
    zeros = np.zeros((directions, batch, units), np.float32)
    firsts = [
        graph.pieces(operands[name], 0, directions)
        if name in operands
        else [graph.constant(values[None]) for values in constants.get(name, zeros)]
        for name in names[STATES][: 2 if cell == "LSTM" else 1]
    ]
    rows, lasts = {}, []
    for direction, state in enumerate(zip(*firsts, strict=True)):
        own_w, own_r, w_bias, r_bias = (graph.constant(values[direction]) for values in (w, r, *biases))
        projected = list(enumerate(graph.pieces(graph.dense(x, own_w, w_bias), 0, steps)))
        for time, row in projected[:: -1 if direction or attributes.get("direction") == b"reverse" else 1]:
            state = STEPS[cell](graph, row, graph.dense(state[0], own_r, r_bias), *state)
            rows[time, direction] = state[0]
        lasts.append(state)
    return [[rows[place] for place in sorted(rows)], *map(list, zip(*lasts, strict=True))]


def _lstm_step(graph: Graph, projected: int, recurrent: int, h: int, c: int) -> tuple[int, ...]:
    each = graph.each
    i, o, f, g = graph.pieces(each(Op.ADD, projected, recurrent), 2, 4)
    c = each(Op.ADD, each(Op.MUL, each(Op.LOGISTIC, f), c), each(Op.MUL, each(Op.LOGISTIC, i), each(Op.TANH, g)))
    return each(Op.MUL, each(Op.LOGISTIC, o), each(Op.TANH, c)), c


def _gru_step(graph: Graph, projected: int, recurrent: int, h: int) -> tuple[int, ...]:
    each = graph.each
    (xz, xr, xn), (hz, hr, hn) = graph.pieces(projected, 2, 3), graph.pieces(recurrent, 2, 3)
    update, reset = each(Op.LOGISTIC, each(Op.ADD, xz, hz)), each(Op.LOGISTIC, each(Op.ADD, xr, hr))
    new = each(Op.TANH, each(Op.ADD, xn, each(Op.MUL, reset, hn)))
    return (each(Op.ADD, new, each(Op.MUL, update, each(Op.SUB, h, new))),)


STEPS = {"LSTM": _lstm_step, "GRU": _gru_step}
