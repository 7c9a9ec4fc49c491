"""The clean-up between passes."""

import onnx_ir as ir

from deploykit.graph.build import make_names_unique
from deploykit.graph.edit import prune
from deploykit.graph.shapes import with_inferred_shapes
from deploykit.passes.base import Pass


@Pass
def tidy(model: ir.Model) -> ir.Model:
    """Afterwards nothing is unused, names are unique, and declared shapes follow from the inputs'."""
    prune(model.graph)
    make_names_unique(model.graph)
    return with_inferred_shapes(model)
