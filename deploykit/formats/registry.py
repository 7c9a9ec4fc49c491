"""The formats by name, and what a weight's or a matrix's precision means for it."""

from collections.abc import Mapping
from dataclasses import replace
from statistics import fmean
from typing import TypeVar

import numpy as np
import onnx_ir as ir

from deploykit.errors import DeploykitError
from deploykit.formats.base import WeightFormat
from deploykit.formats.fixed_products import in_fixed_point
from deploykit.formats.integers import IntegerFormat
from deploykit.formats.matrix import Matrix, PanelLayout
from deploykit.formats.stored import StoredWeight
from deploykit.machines import Isa, Target

# By the name that `Metadata.precisions` and the reports use. `@weight_format` adds to it.
FORMATS: dict[str, type[WeightFormat]] = {}
Format = TypeVar("Format", bound=type[WeightFormat])


def weight_format(format: Format) -> Format:
    """Offer a class to the quantizer and the compiler."""
    if "trial_kernel" not in vars(format):
        format.trial_kernel = format.name
    FORMATS[format.name] = format
    return format


def format_of(weight: StoredWeight) -> type[WeightFormat]:
    return FORMATS[weight.precision]


def stored_bytes(weight: StoredWeight) -> int:
    return format_of(weight).element_bytes(weight.elements) + (weight.grid.bytes if weight.grid else 0)


def layout_of(matrix: Matrix, lanes: int) -> PanelLayout:
    """A matrix that its format's kernel does not take runs in float."""
    format = format_of(matrix.weight)
    return (format if format.accepts(matrix) else FORMATS["fp32"]).layout_for(matrix, lanes)


def pack(matrix: Matrix, isa: Isa) -> bytes:
    layout = layout_of(matrix, isa.lanes)
    return format_for(layout, isa).pack(matrix)


def format_for(layout: PanelLayout, isa: Isa) -> WeightFormat:
    named = FORMATS[layout.precision]
    format = (in_fixed_point(named) if isa.fixed_point and issubclass(named, IntegerFormat) else named)(layout, isa)
    return (isa.faster and format.on(isa.faster)) or format


def cost_of(
    precision: str,
    matrix: Matrix,
    target: Target,
    passes: float,
    rows: float,
    between: Mapping[float, float] | None = None,
) -> float:
    """`WeightFormat.cost`, on the target's core. Where it may find a faster dot product, half of all machines do."""
    isa = target.instructions
    layout = FORMATS[precision].layout_for(matrix, isa.lanes)
    isas = [isa, *(replace(isa, faster=faster) for faster in target.all_instructions[1:2])]
    return fmean(format_for(layout, each).cost(target.core_model, passes, rows, between) for each in isas)


def read_weight(value: ir.Value, values: np.ndarray, precision: str) -> StoredWeight:
    """The parts of `value`, which the metadata lists under `precision` and which works out to `values`."""
    if precision not in FORMATS:
        raise DeploykitError(f"the weight {value.name!r} has the unknown precision {precision!r}. Upgrade deploykit")
    if (weight := FORMATS[precision].read(value, values)) is None:
        raise DeploykitError(
            f"the weight {value.name!r} is not stored as {precision} weights are. Quantize the fp32 model again"
        )
    return weight
