"""`squeeze` drops a batch of one along with the axis that was meant, and an artifact's tensors each have one rank.

So an axis that is squeezed only when a dynamic dimension happens to be 1 is kept. The check then shows, at that size,
that the values are still the source's.
"""

from collections.abc import Mapping
from contextlib import suppress

import onnx_ir as ir

from deploykit.graph.build import Builder, constant_of, replace
from deploykit.graph.edit import operand, operands, operator, prune, subgraphs
from deploykit.graph.facts import Facts, Unknown
from deploykit.symbolic.dims import Dim
from deploykit.symbolic.sizes import evaluate, symbols


def keep_varying_axes(model: ir.Model, usual: Mapping[str, int]) -> None:
    """`usual` are dynamic dimensions at which the source runs."""
    for node in list(model.graph):
        if squeeze := _squeeze_of(node):
            x, named = operands(squeeze)[0], constant_of(operand(squeeze, 1))
            with suppress(Unknown):
                shape = Facts(model).shape(x)
                axes = range(len(shape)) if named is None else named.tolist()
                varying = [shape[axis] for axis in axes if symbols(shape[axis])]
                if varying and all(_is_usually_above_one(size, usual) for size in varying):
                    ones = [axis for axis in axes if shape[axis] == 1]
                    b = Builder(model.graph).before(node)
                    replace(node.outputs[0], b.Squeeze(x, ones) if ones else b.Identity(x))
                    prune(model.graph)


def _squeeze_of(node: ir.Node) -> ir.Node | None:
    """A Squeeze that names no axes, or the one in the `If` that PyTorch writes for `x.squeeze(axis)`."""
    if operator(node) == "Squeeze":
        return node if operand(node, 1) is None else None
    if operator(node) != "If" or len(node.outputs) != 1 or operator(operands(node)[0].producer()) != "Equal":
        return None
    sides = {operator(side): side for graph in subgraphs(node) if (side := graph.outputs[0].producer())}
    if sides.keys() != {"Squeeze", "Identity"} or sides["Squeeze"].inputs[0] is not sides["Identity"].inputs[0]:
        return None
    return sides["Squeeze"]


def _is_usually_above_one(size: Dim, usual: Mapping[str, int]) -> bool:
    values = {symbol: usual[str(symbol)] for symbol in symbols(size) if str(symbol) in usual}
    return symbols(size) == values.keys() and evaluate(size, values) > 1
