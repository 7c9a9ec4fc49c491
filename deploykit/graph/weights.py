"""How a weight of each precision is stored in standard ONNX.

int8 and int8x15: int8 levels from -127 to 127, behind `DequantizeLinear` and then any number of `Mul`s by positive
constants. fp16: a float16 initializer behind `Cast`. `Metadata.precisions` names the last value of each such chain.
"""

from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from deploykit.errors import DeploykitError

PRECISIONS = ("int8", "int8x15", "fp16", "fp32")  # from fastest to safest


@dataclass(frozen=True)
class StoredWeight:
    values: np.ndarray  # float32
    precision: str = "fp32"
    levels: np.ndarray | None = None
    factors: tuple[np.ndarray, ...] = ()  # each broadcasts to `levels`, and their product with it is `values`


def read_weight(value: ir.Value, values: np.ndarray, precision: str) -> StoredWeight:
    """The parts of `value`, which the metadata lists under `precision` and which works out to `values`."""
    if precision in ("fp16", "fp32"):
        return StoredWeight(values, precision)
    factors: list[np.ndarray] = []
    source: ir.Value | None = value
    while source and (node := source.producer()) and len(node.inputs) == 2 and precision in PRECISIONS:
        source, factor = node.inputs[0], _constant(node.inputs[1])
        if factor is None or not (factor > 0).all():
            break
        if node.op_type == "Mul":
            factors.append(factor)
            continue
        levels = _constant(source)
        if node.op_type != "DequantizeLinear" or levels is None or levels.dtype != np.int8 or levels.min() < -127:
            break
        axis = node.attributes.get_int("axis", 1) % values.ndim
        scale = factor.reshape([-1 if each == axis else 1 for each in range(values.ndim)])
        return StoredWeight(values, precision, levels, (scale, *factors))
    raise DeploykitError(
        f"the weight {value.name!r} is not stored as {precision} weights are. Quantize the model again."
    )


def _constant(value: ir.Value | None) -> np.ndarray | None:
    tensor = ir.convenience.get_const_tensor(value) if value else None
    return None if tensor is None else tensor.numpy()
