"""Weight formats. One class holds each format's ONNX form, rounding, packing, arithmetic and cost."""

from deploykit.formats import block_sparse, floats, int4, int8, int8_acc16, int8_grouped  # noqa: F401  (they register)
from deploykit.formats.base import DepthStep, Row, WeightFormat
from deploykit.formats.matrix import Matrix, PanelLayout
from deploykit.formats.registry import (
    FORMATS,
    cost_of,
    format_for,
    format_of,
    layout_of,
    pack,
    read_weight,
    stored_bytes,
    weight_format,
)
from deploykit.formats.stored import Grid, GroupScales, StoredWeight, largest_along

__all__ = [
    "FORMATS",
    "DepthStep",
    "Grid",
    "GroupScales",
    "Matrix",
    "PanelLayout",
    "Row",
    "StoredWeight",
    "WeightFormat",
    "cost_of",
    "format_for",
    "format_of",
    "largest_along",
    "layout_of",
    "pack",
    "read_weight",
    "stored_bytes",
    "weight_format",
]
