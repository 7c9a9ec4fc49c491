"""How a weight of each precision is stored in standard ONNX.

int8 and int8x15: int8 levels from -127 to 127, behind `DequantizeLinear` and then any number of `Mul`s by positive
constants. fp16: a float16 initializer behind `Cast`. `Metadata.precisions` names the last value of each such chain.
"""

from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from deploykit.errors import DeploykitError
from deploykit.graph.build import Builder, constant_of

PRECISIONS = ("int8", "int8x15", "fp16", "fp32")  # from fastest to safest


@dataclass(frozen=True, eq=False)
class StoredWeight:
    values: np.ndarray  # float32
    precision: str = "fp32"
    levels: np.ndarray | None = None
    factors: tuple[np.ndarray, ...] = ()  # each broadcasts to `levels`, and their product with it is `values`

    @property
    def bytes(self) -> int:
        if self.levels is None:
            return self.values.nbytes // (2 if self.precision == "fp16" else 1)
        return self.levels.nbytes + sum(factor.nbytes for factor in self.factors)


def write_weight(b: Builder, weight: StoredWeight) -> ir.Value:
    """Any precision but fp32. The first factor goes into `DequantizeLinear` if it varies along one axis at most."""
    if weight.levels is None:
        return b.Cast(b.constant(weight.values.astype(np.float16), "fp16"), to=ir.DataType.FLOAT)
    first, *others = weight.factors
    axes = [axis for axis, extent in enumerate(first.shape) if extent > 1]
    if len(axes) > 1:
        first, others, axes = np.ones((), np.float32), [first, *others], []
    levels, scale = b.constant(weight.levels, "levels"), b.constant(first.squeeze(), "scale")
    value = b.DequantizeLinear(levels, scale, axis=axes[0] if axes else None)
    for factor in others:
        value = b.Mul(value, b.constant(factor, "factor"))
    return value


def read_weight(value: ir.Value, values: np.ndarray, precision: str) -> StoredWeight:
    """The parts of `value`, which the metadata lists under `precision` and which works out to `values`."""
    if precision in ("fp16", "fp32"):
        return StoredWeight(values, precision)
    factors: list[np.ndarray] = []
    source: ir.Value | None = value
    while source and (node := source.producer()) and len(node.inputs) == 2 and precision in PRECISIONS:
        source, factor = node.inputs[0], constant_of(node.inputs[1])
        if factor is None or not (factor > 0).all():
            break
        if node.op_type == "Mul":
            factors.append(factor)
            continue
        levels = constant_of(source)
        if node.op_type != "DequantizeLinear" or levels is None or levels.dtype != np.int8 or levels.min() < -127:
            break
        axis = node.attributes.get_int("axis", 1) % values.ndim
        scale = factor.reshape([-1 if each == axis else 1 for each in range(values.ndim)])
        return StoredWeight(values, precision, levels, (scale, *factors))
    raise DeploykitError(
        f"the weight {value.name!r} is not stored as {precision} weights are. Quantize the model again."
    )
