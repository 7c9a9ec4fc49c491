"""Respell a graph so that the flow of time shows in it."""

import numpy as np
import onnx_ir as ir

from deploykit.graph.build import Builder, replace
from deploykit.graph.edit import RECURRENT, attribute, operand, operator, prune
from deploykit.graph.facts import Facts
from deploykit.graph.facts.rebuild import read_shapes_from_inputs
from deploykit.graph.facts.sizes import symbols


def prepare(b: Builder, facts: Facts) -> None:
    read_shapes_from_inputs(b.graph, b, facts)
    for node in list(b.graph):
        _fold_sizes(b.before(node), node, facts)
        if operator(node) == "Concat" and len(node.inputs) == 2:
            _prefix_to_pad(b.before(node), node, facts)
        if operator(node) in RECURRENT:
            # Zeros are the default, and spelling them out takes the size of the batch, which may hold the frames.
            for index in (5, 6):
                if facts.fill(operand(node, index)) == 0:
                    node.replace_input_with(index, None)
    prune(b.graph)


def _fold_sizes(b: Builder, node: ir.Node, facts: Facts) -> None:
    """A number that comes from sizes, such as the difference of two lengths, might come out otherwise in a chunk."""
    output = node.outputs[0]
    if any(map(facts.holds_sizes, node.inputs)) and facts[output].data is not None and not facts.holds_sizes(output):
        replace(output, b.constant(facts.constant(output)))


def _prefix_to_pad(b: Builder, node: ir.Node, facts: Facts) -> None:
    """`cat([zeros, x])` along a run-time size is causal padding."""
    (prefix, frames), axis = node.inputs, attribute(node, "axis")
    fill, shape, rest = facts.fill(prefix), facts[prefix].shape, facts[frames].shape
    if fill is not None and shape and rest and symbols(rest[axis]) and not symbols(shape[axis]):
        pads = np.zeros((2, len(shape)), np.int64)
        pads[0, axis] = shape[axis]
        replace(node.outputs[0], b.Pad(frames, pads.ravel(), np.array(fill, facts.dtype(prefix).numpy())))
