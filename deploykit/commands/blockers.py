"""Everything that keeps a file from compiling, where `export` and `compile` stop at the first."""

import onnx_ir as ir

from deploykit.compiler import signature_of, unsupported_nodes
from deploykit.errors import DeploykitError
from deploykit.frontends import normalize
from deploykit.graph.build import make_names_unique
from deploykit.graph.edit import prune, reads, remove, subgraphs
from deploykit.graph.metadata import Metadata
from deploykit.graph.shapes import dims, with_inferred_shapes
from deploykit.passes.foreign import foreign_refusals, is_foreign

MOST_WALKS = 16


def normalized_with_blockers(original: ir.Model) -> tuple[ir.Model, list[str]]:
    """The exported form, or as near to it as the file gets."""
    try:
        model = normalize(original, check=False)
    except DeploykitError as refusal:
        make_names_unique((model := original.clone()).graph)
        foreign = foreign_refusals(model)
        first = [] if foreign and foreign[0] in str(refusal) else [str(refusal)]
        known = tuple(f"{node.name!r} (" for node in model.graph.all_nodes() if is_foreign(node) or _is_list(node))
        return original, first + foreign + [node for node in unsupported_nodes(model) if not node.startswith(known)]
    unsupported = unsupported_nodes(model)
    return model, unsupported + _other_refusals(model, unsupported)


def _is_list(node: ir.Node) -> bool:
    """The passes remove most of these, so their presence in a raw file says nothing."""
    return "Sequence" in node.op_type


def _other_refusals(model: ir.Model, known: list[str]) -> list[str]:
    """A supported operator may still have an attribute that is not. Each refused node is cut out, to find the next."""
    model, refusals = with_inferred_shapes(model.clone()), list[str]()
    Metadata.update(model, state={})  # a state's output may be cut away
    _cut_out(model.graph, " ".join(known))
    while model.graph.outputs and len(refusals) < MOST_WALKS:
        try:
            signature_of(model)
            break
        except DeploykitError as refusal:
            refusals.append(str(refusal))
        if not _cut_out(model.graph, refusals[-1]):
            break
    return refusals


def _cut_out(graph: ir.Graph, message: str) -> bool:
    """Remove the nodes that the message names. Their results become inputs; without a shape, their readers go too."""
    cut: list[ir.Node] = []
    lost: set[ir.Value] = set()
    for node in graph:
        inner = [node, *(each for subgraph in subgraphs(node) for each in subgraph.all_nodes())]
        if any(f"{each.name!r} (" in message for each in inner) or not lost.isdisjoint(reads(node)):
            cut.append(node)
            lost.update(value for value in node.outputs if value.shape is None or value.dtype is None)
    ends = [*graph.outputs, *(value for node in cut for value in reads(node))]
    graph.outputs[:] = [x for x in dict.fromkeys(ends) if x.producer() and x.producer() not in cut]
    for node in reversed(cut):
        for value in (value for value in node.outputs if value.uses()):
            shape = [f"{value.name}_{axis}" if dim is None else dim for axis, dim in enumerate(dims(value))]
            graph.inputs.append(ir.val(value.name, value.dtype, ir.Shape(shape)))
            value.replace_all_uses_with(graph.inputs[-1])
        remove(node)
    prune(graph)
    return bool(cut)
