"""Long sums in a graph, without drift."""

import numpy as np
import onnx_ir as ir

from deploykit.graph.build import Builder


def compensated_add(b: Builder, total: ir.Value, term: ir.Value, dtype: np.dtype) -> tuple[ir.Value, ir.Value]:
    """Kahan's summation: the new total, and the residual that rounding left out of it. Add that to the next term."""
    new = b.Add(total, term)
    residual = b.Sub(term, b.Sub(new, total))
    if dtype.kind != "f":
        return new, residual
    return new, b.Where(b.IsInf(new), np.zeros((), dtype), residual)  # an infinite total's would be NaN
