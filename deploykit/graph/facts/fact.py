"""What is known of one value."""

from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from deploykit.symbolic.dims import Dim
from deploykit.symbolic.sizes import Shape


class Unknown(Exception):
    """A rule needs something that is only known at run time."""


@dataclass(frozen=True)
class Fact:
    dtype: ir.DataType | None = None
    shape: Shape | None = None
    # Numbers, or with dtype object, sizes.
    data: np.ndarray | None = None


def fixed(size: Dim) -> int:
    """A size that has to be a number."""
    if not isinstance(size, int):
        raise Unknown
    return size


def as_sizes(data: np.ndarray) -> np.ndarray:
    """Whole numbers of any type, as an array of sizes."""
    if data.dtype == object:
        return data
    if data.dtype.kind not in "biuf" or not (np.isfinite(data) & (data == np.round(data * 1))).all():
        raise Unknown
    return np.array([int(number) for number in data.flat], object).reshape(data.shape)
