"""Weight formats. One class holds each format's ONNX form, rounding, packing, arithmetic and cost."""

from deploykit.formats import floats, int4, int8, int8_acc16  # noqa: F401  (importing a format registers it)
from deploykit.formats.base import Row, Step, WeightFormat, format_for, read_weight, weight_format
from deploykit.formats.matrix import Layout, Matrix
from deploykit.formats.stored import FORMATS, Grid, GroupScales, StoredWeight, largest_along

__all__ = [
    "FORMATS",
    "Grid",
    "GroupScales",
    "Layout",
    "Matrix",
    "Row",
    "Step",
    "StoredWeight",
    "WeightFormat",
    "format_for",
    "largest_along",
    "read_weight",
    "weight_format",
]
