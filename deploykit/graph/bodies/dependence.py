"""Which values change from one iteration to the next, and which work can therefore leave a loop."""

from collections.abc import Callable, Iterable

import onnx_ir as ir

from deploykit.graph.edit import ancestors, reads


def dependents(
    nodes: Iterable[ir.Node], sources: Iterable[ir.Value], unless: Callable[[ir.Value], bool] = lambda value: False
) -> set[ir.Value]:
    """The sources, and all that the nodes compute from them, short of values for which `unless` holds."""
    found = set(sources)
    for node in nodes:
        if not found.isdisjoint(reads(node)):
            found.update(value for value in node.outputs if not unless(value))
    return found


def hoist(body: ir.Graph, sources: Iterable[ir.Value], outer: ir.Graph) -> list[ir.Node]:
    """Empty `body`. The nodes that do not depend on the sources are appended to `outer`, and the rest returned."""
    varying, nodes = dependents(body, sources), list(body)
    body.remove(nodes)
    outer.extend(node for node in nodes if varying.isdisjoint(reads(node)))
    return [node for node in nodes if not varying.isdisjoint(reads(node))]


def by_need_of_state(body: ir.Graph, states: int) -> list[list[ir.Node]]:
    """A Scan's nodes that read no state, those that lead from one state to the next, and the others."""
    stateful = dependents(body, body.inputs[:states])
    feeding = ancestors(body.outputs[:states], stop=lambda value: value not in stateful)
    groups: list[list[ir.Node]] = [[], [], []]
    for node in body:
        groups[0 if stateful.isdisjoint(reads(node)) else 1 if node in feeding else 2].append(node)
    return groups
