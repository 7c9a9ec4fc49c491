"""Constant folding: an expression's value at every index at once, in numpy."""

import math
from collections.abc import Mapping

import numpy as np

from deploykit.compiler.ir.expr import MEANINGS, Apply, Const, Expr, Guard, Index, Load, Lookup
from deploykit.symbolic.dims import Atom, Dim, Least, Quotient, terms_of

Grids = Mapping[Atom, np.ndarray]


def evaluate(x: Expr, grids: Grids) -> np.ndarray:
    """`grids` gives each symbol's values, shaped to broadcast against each other."""
    parts = [evaluate(part, grids) for part in x.operands]
    indices = [_evaluate_dim(index, grids) for index in x.indices]
    match x:
        case Const():
            value = x.value
        case Index():
            value = indices[0]
        case Load(buffer=buffer) if buffer.data is not None:
            # Both sides of a guard are computed here, so an offset may lie outside the data.
            value = buffer.data.take(indices[0], mode="clip") if buffer.data.size else 0
        case Guard():
            value = np.where(math.prod(margin >= 0 for margin in indices), *parts)
        case Apply():
            with np.errstate(all="ignore"):
                return np.asarray(MEANINGS[x.op](*parts)).astype(x.dtype, copy=False)
        case _:
            raise ValueError(f"{x} is not constant")
    return np.asarray(value, x.dtype)


def _evaluate_dim(dim: Dim, grids: Grids) -> np.ndarray:
    match dim:
        case Quotient():
            return _evaluate_dim(dim.dividend, grids) // np.maximum(_evaluate_dim(dim.divisor, grids), 1)
        case Least():
            return np.minimum(*(_evaluate_dim(part, grids) for part in dim.parts))
        case Lookup():
            return evaluate(dim.value, grids).astype(np.int64)
        case Atom():
            return grids[dim]
    terms = [c * math.prod(_evaluate_dim(a, grids) for a in atoms) for atoms, c in terms_of(dim).items()]
    return np.asarray(sum(sorted(terms, key=np.size)), np.int64)
