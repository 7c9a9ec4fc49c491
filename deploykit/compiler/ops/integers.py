"""Reductions of integers whose result fits its type though the sums on the way may not. They round towards zero."""

from collections.abc import Sequence

import numpy as np

from deploykit.compiler.emitter import Emitter
from deploykit.compiler.ir.expr import Expr, apply, cast, integer
from deploykit.compiler.ir.tensor import LazyTensor
from deploykit.compiler.ops.elementwise import combine
from deploykit.compiler.ops.functions import sqrt
from deploykit.errors import DeploykitError
from deploykit.symbolic.dims import product


def integer_mean(emit: Emitter, x: LazyTensor, axes: Sequence[int]) -> LazyTensor:
    """Each element is divided first, and the quotients and the remainders are summed apart."""
    wide = emit.computed(x).cast("uint64" if x.dtype == "uint64" else "int64")
    count = cast(integer(product(x.shape[axis] for axis in axes)), wide.dtype)
    quotients = emit.reduce("add", wide.map(lambda value: value / count), axes)
    remainders = emit.reduce("add", wide.map(lambda value: apply("rem", value, count)), axes)

    def joined(quotient: Expr, remainder: Expr) -> Expr:
        whole, rest = quotient + remainder / count, apply("rem", remainder, count)
        return whole - cast((whole > 0) & (rest < 0), wide.dtype) + cast((whole < 0) & (rest > 0), wide.dtype)

    return combine(emit, joined, quotients, remainders).cast(x.dtype)


def integer_norm(emit: Emitter, x: LazyTensor, axes: Sequence[int]) -> LazyTensor:
    if np.dtype(x.dtype).itemsize > 4:
        raise DeploykitError(f"no integer holds the squares of {x.dtype}. Cast its input to int32 or float64")

    def root(total: Expr) -> Expr:
        rough = cast(sqrt(cast(total, "float32")), "uint64")
        near = (rough + total / rough) / 2  # after one of Newton's steps, it is at most 1 too large
        return near - cast(near * near > total, "uint64")

    return emit.reduce("add", x.cast("uint64").map(lambda value: value * value), axes).map(root).cast(x.dtype)
