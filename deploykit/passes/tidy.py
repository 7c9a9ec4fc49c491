"""The clean-up between passes."""

import onnx_ir as ir

from deploykit.graph.build import make_names_unique
from deploykit.graph.edit import prune
from deploykit.graph.shapes import with_inferred_shapes
from deploykit.passes.base import graph_pass
from deploykit.passes.invariants import has_nothing_unused, names_only_the_inputs_sizes


@graph_pass(ensures=[has_nothing_unused, names_only_the_inputs_sizes])
def tidy(model: ir.Model) -> ir.Model:
    prune(model.graph)
    make_names_unique(model.graph)
    return with_inferred_shapes(model)
