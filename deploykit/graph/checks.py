"""A check in standard ONNX, which has no operator for one: an index that is out of range when it fails."""

from typing import Any

import numpy as np
import onnx_ir as ir

from deploykit.graph.build import Builder


def checked(b: Builder, value: ir.Value, dtype: Any, failed: ir.Value) -> ir.Value:
    """The value, unchanged. Computing it is an error if the bool `failed` is set."""
    nothing = np.array([-0.0]).astype(dtype)  # which leaves even the sign of a zero as it is
    found = b.op("Gather", nothing, b.Cast(failed, to=ir.DataType.INT64), name="checks")
    return b.Or(value, found) if nothing.dtype == bool else b.Add(value, found)
