"""What the body of a Scan says about the cell that it spells out."""

import onnx_ir as ir

from deploykit.graph.operators import MOVES

# In a body with any of these, the relative error of a tiny gate may show.
_MAGNIFYING = {"Log", "Div", "Reciprocal", "Pow", "ReduceLogSum"}


def gates_of(body: ir.Graph) -> set[ir.Node]:
    """The sigmoids that only scale other values, as themselves or as their complement."""
    if any(node.op_type in _MAGNIFYING for node in body):
        return set()
    return {node for node in body if node.op_type == "Sigmoid" and _only_scales(node)}


def _only_scales(node: ir.Node) -> bool:
    readers = [reader for value in node.outputs for reader in value.consumers()]
    return not any(value.is_graph_output() for value in node.outputs) and all(
        reader.op_type == "Mul" or ((reader.op_type in MOVES or reader.op_type == "Sub") and _only_scales(reader))
        for reader in readers
    )
