"""Convert a model to an opset that every later stage takes."""

import onnx
import onnx_ir as ir

from deploykit.errors import DeploykitError
from deploykit.graph.build import Builder, make_names_unique, replace
from deploykit.graph.edit import attribute, operator, remove
from deploykit.graph.shapes import with_inferred_shapes
from deploykit.passes.base import graph_pass
from deploykit.passes.invariants import is_standardized

OPSET = 17
NEWEST_OPSET = 27  # for which ONNX Runtime has every usual kernel; onnx's own helpers write a later one


def has_usual_opset(model: ir.Model) -> bool:
    """Passes write operators as these opsets spell them."""
    return OPSET <= model.opset_imports[""] <= NEWEST_OPSET


@graph_pass(needs=[is_standardized], ensures=[has_usual_opset])
def convert_opset(model: ir.Model) -> ir.Model:
    return within_opsets(model)


def within_opsets(model: ir.Model, oldest: int = OPSET) -> ir.Model:
    opset = model.opset_imports[""]
    if (wanted := min(max(opset, oldest), NEWEST_OPSET)) == opset:
        return model
    if opset == 8 and (scans := [node for node in model.graph.all_nodes() if operator(node) == "Scan"]):
        builder = Builder(model.graph)
        for node in scans:
            _scan_each_row(builder.before(node), node)
        model.opset_imports[""] = 9
    # Some operators, such as Softmax, are converted according to their input's rank.
    proto = ir.to_proto(_without_declared_ranks(with_inferred_shapes(model)))
    try:
        converted = ir.from_proto(onnx.version_converter.convert_version(proto, wanted))
    except (RuntimeError, onnx.version_converter.ConvertError, onnx.shape_inference.InferenceError) as cause:
        said = str(cause).rpartition(" failed: ")[2].strip().rstrip(".")
        raise DeploykitError(f"opset {opset} cannot be converted: {said}. Export with opset {wanted}.") from cause
    for old, new in zip(model.graph.outputs, converted.graph.outputs, strict=True):
        new.shape = old.shape if new.shape is None else new.shape
    converted.metadata_props.update(model.metadata_props)
    make_names_unique(converted.graph)
    return converted


def copy_at_opset(model: ir.Model, opset: int) -> ir.Model:
    copy = within_opsets(model.clone(), opset)
    for new, old in zip(copy.graph.outputs, model.graph.outputs, strict=True):
        new.shape = old.shape  # a conversion forgets the names of the sizes
    return copy


def _without_declared_ranks(model: ir.Model) -> ir.Model:
    """A newer opset's inference finds ranks that an older one's did not, and rejects a wrongly declared one."""
    for graph in (model.graph, *model.graph.subgraphs()):
        for value in graph.outputs:
            value.shape = None if value.producer() else value.shape
    return model


def _scan_each_row(b: Builder, node: ir.Node) -> None:
    """Opset 8's Scan has a batch axis, which onnx's converter silently drops. It becomes a Scan around a Scan."""
    lengths, *inputs = node.inputs
    if lengths is not None:
        raise DeploykitError(f"node {node.name!r} is a Scan of opset 8 with lengths. Export with opset 9 or later.")
    row = b.subgraph("row")
    step = node.attributes.pop("body").as_graph()
    results = row.Scan(
        *(row.input("row", inner.dtype) for inner in step.inputs),
        outputs=len(node.outputs),
        body=step,
        num_scan_inputs=attribute(node, "num_scan_inputs"),
        scan_input_directions=attribute(node, "directions"),
    )
    body = row.finish(*results)
    results = b.Scan(*inputs, outputs=len(node.outputs), body=body, num_scan_inputs=len(inputs))
    for old, new in zip(node.outputs, results, strict=True):
        replace(old, new)
    remove(node)
