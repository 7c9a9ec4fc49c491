"""What a pass may need of a model, or ensure."""

from collections.abc import Callable

import onnx
import onnx_ir as ir

from deploykit.graph.build import all_values
from deploykit.graph.edit import attribute, find, is_used, operands, scan_parts, subgraphs, unwrapped
from deploykit.graph.metadata import Metadata
from deploykit.graph.operators import RECURRENT
from deploykit.graph.shapes import dims, size_names

Invariant = Callable[[ir.Model], bool]


def is_sorted(model: ir.Model) -> bool:
    """Each value is defined before it is read, in the reader's graph or in one around it."""

    def holds(graph: ir.Graph, outer: set[ir.Value]) -> bool:
        defined = outer | {*graph.inputs, *graph.initializers.values()}
        for node in graph:
            if not defined.issuperset(operands(node)) or not all(holds(inner, defined) for inner in subgraphs(node)):
                return False
            defined.update(node.outputs)
        return defined.issuperset(graph.outputs)

    return holds(model.graph, set())


def has_unique_names(model: ir.Model) -> bool:
    """Across subgraphs too. Only an output that is left out has no name."""
    values = [value.name for value in all_values(model.graph) if value.name or is_used(value)]
    return all(values) and len(set(values)) == len(values)


def is_standardized(model: ir.Model) -> bool:
    """As a front end hands it over: no functions, and time first in each recurrent layer."""
    return not model.functions and not any(attribute(node, "layout") for node in find(model.graph, *RECURRENT))


def has_only_standard_operators(model: ir.Model) -> bool:
    return all(not node.domain and onnx.defs.has(node.op_type) for node in model.graph.all_nodes())


def has_constants_as_initializers(model: ir.Model) -> bool:
    """Of the main graph. A subgraph's result may still be a Constant node, since it needs a node."""
    nodes = find(model.graph, "Constant")
    in_subgraphs = any(graph.initializers for graph in model.graph.subgraphs())
    return not in_subgraphs and all(node.outputs[0].is_graph_output() for node in nodes)


def has_nothing_unused(model: ir.Model) -> bool:
    return all(any(map(is_used, node.outputs)) for node in model.graph.all_nodes())


def names_only_the_inputs_sizes(model: ir.Model) -> bool:
    """In the shapes that it declares for its nodes' outputs."""
    declared = {dim for node in model.graph.all_nodes() for value in node.outputs for dim in dims(value)}
    return {dim for dim in declared if isinstance(dim, str)} <= set(size_names(model))


def carries_only_what_changes(model: ir.Model) -> bool:
    """In each Scan."""
    carried = (each for node in find(model.graph, "Scan") for each in scan_parts(node).carried)
    return not any(unwrapped(each.new) is each.old for each in carried)


def has_no_state(model: ir.Model) -> bool:
    return not Metadata.of(model).state
