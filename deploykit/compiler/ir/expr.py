"""The value of one element of a tensor, as an expression over indices and loads.

Expressions are simplified as they are made. Integer arithmetic on sizes turns into `Dim`s on the way, so the shape
computations of a graph need no evaluator of their own.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from functools import cached_property
from typing import Any, TypeAlias

import numpy as np

from deploykit.errors import DeploykitError
from deploykit.symbolic import dims
from deploykit.symbolic.dims import Atom, Dim, Printed, Substitution, high, low


def _truncating_divide(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    return a / b if a.dtype.kind == "f" else (a - np.fmod(a, b)) // b


# What each primitive means. The kernels' `PRIMITIVES` says how to compute it.
MEANINGS: dict[str, Callable[..., Any]] = {
    "add": np.add, "sub": np.subtract, "mul": np.multiply, "div": _truncating_divide, "rem": np.fmod,
    "min": np.minimum, "max": np.maximum, "pow": np.power, "neg": np.negative, "abs": np.abs,
    "less": np.less, "at_most": np.less_equal, "equal": np.equal, "where": np.where, "cast": lambda x: x,
    "and": np.bitwise_and, "or": np.bitwise_or, "xor": np.bitwise_xor, "not": np.invert,
    "shift_left": np.left_shift, "shift_right": np.right_shift,
    "floor": np.floor, "ceil": np.ceil, "round": np.rint, "sqrt": np.sqrt,
    "exp": np.exp, "log": np.log, "tanh": np.tanh, "erf": np.vectorize(math.erf, otypes=[float]),
    "sin": np.sin, "cos": np.cos, "tan": np.tan, "asin": np.arcsin, "acos": np.arccos, "atan": np.arctan,
    "gate": lambda x: 0.5 * np.tanh(0.5 * x) + 0.5, "sinh": np.sinh, "cosh": np.cosh,
}  # fmt: skip
_COMPARISONS = {"less", "at_most", "equal"}
_FOR_FLOATS = set("pow floor ceil round sqrt exp log tanh erf sin cos tan asin acos atan gate sinh cosh".split())  # noqa: SIM905
_NEUTRAL = {"add": 0, "sub": 0, "mul": 1, "div": 1, "pow": 1, "or": 0}
_COMMUTATIVE = {"add", "mul", "or"}


class Buffer(Printed):
    """Memory for `size` elements: a constant if it has `data`, else the caller's or the workspace's."""

    def __init__(self, dtype: str, size: Dim, data: np.ndarray | None = None, name: str | None = None) -> None:
        self.dtype, self.size, self.data = dtype, size, data
        self.text = name or dims.fresh_name("b")


def _binary(op: str, swapped: bool = False) -> Callable[[Expr, Operand], Expr]:
    return lambda a, b: apply(op, b, a) if swapped else apply(op, a, b)


class Expr(Printed):
    dtype: str
    operands: tuple[Expr, ...] = ()
    indices: tuple[Dim, ...] = ()

    __add__, __radd__ = _binary("add"), _binary("add", swapped=True)
    __sub__, __rsub__ = _binary("sub"), _binary("sub", swapped=True)
    __mul__, __rmul__ = _binary("mul"), _binary("mul", swapped=True)
    __truediv__, __rtruediv__ = _binary("div"), _binary("div", swapped=True)
    __lt__, __gt__ = _binary("less"), _binary("less", swapped=True)
    __le__, __ge__ = _binary("at_most"), _binary("at_most", swapped=True)
    __and__, __or__ = _binary("and"), _binary("or")

    def __neg__(self) -> Expr:
        return apply("neg", self)

    def __invert__(self) -> Expr:
        return apply("not", self)

    def rebuilt(self, operands: Sequence[Expr], indices: Sequence[Dim]) -> Expr:
        return self

    @cached_property
    def atoms(self) -> frozenset[Atom]:
        return frozenset().union(*map(dims.atoms_of, self.indices), *(part.atoms for part in self.operands))

    @cached_property
    def size(self) -> int:
        return 1 + sum(part.size for part in self.operands)

    def nodes(self) -> Iterator[Expr]:
        """Outermost first, without those that only compute an index."""
        yield self
        for part in self.operands:
            yield from part.nodes()

    def loads(self) -> list[Load]:
        """Those that compute an index too."""
        lookups = sorted((atom for atom in self.atoms if isinstance(atom, Lookup)), key=repr)
        return [n for root in (self, *(a.value for a in lookups)) for n in root.nodes() if isinstance(n, Load)]


Operand: TypeAlias = Expr | float


class Const(Expr):
    def __init__(self, value: Any, dtype: str) -> None:
        with np.errstate(all="ignore"):
            self.value, self.dtype = np.asarray(value).astype(dtype).item(), dtype
        self.text = f"{dtype}({self.value})"


class Index(Expr):
    """A symbolic integer, which `dtype` holds exactly."""

    def __init__(self, dim: Dim, dtype: str) -> None:
        self.dim, self.dtype, self.indices, self.text = dim, dtype, (dim,), f"{dtype}({dim})"

    def rebuilt(self, operands: Sequence[Expr], indices: Sequence[Dim]) -> Expr:
        return integer(indices[0], self.dtype)


class Load(Expr):
    def __init__(self, buffer: Buffer, offset: Dim) -> None:
        self.buffer, self.offset, self.dtype, self.indices = buffer, offset, buffer.dtype, (offset,)
        self.text = f"{buffer}[{offset}]"

    def rebuilt(self, operands: Sequence[Expr], indices: Sequence[Dim]) -> Expr:
        return load(self.buffer, indices[0])


class Apply(Expr):
    def __init__(self, op: str, operands: Sequence[Expr], dtype: str) -> None:
        self.op, self.operands, self.dtype = op, tuple(operands), dtype
        self.text = f"{op}.{dtype}{self.operands}"

    def rebuilt(self, operands: Sequence[Expr], indices: Sequence[Dim]) -> Expr:
        return apply(self.op, *operands, dtype=self.dtype)


class Guard(Expr):
    """`inside` where no margin is negative, else `outside`. Only the chosen one may be computed."""

    def __init__(self, margins: Sequence[Dim], inside: Expr, outside: Expr) -> None:
        self.indices, self.operands, self.dtype = tuple(margins), (inside, outside), inside.dtype
        self.text = f"guard({self.indices},{inside},{outside})"

    def rebuilt(self, operands: Sequence[Expr], indices: Sequence[Dim]) -> Expr:
        return guard(indices, *operands)


class Total(Expr):
    """One of the results that a kernel holds in registers: a gate's product plus its bias, or a reduction's."""

    def __init__(self, number: int, dtype: str = "float32") -> None:
        self.dtype, self.text = dtype, f"total{number}.{dtype}"


class Lookup(Atom):
    """An index that is data, and has been checked to lie below `count`."""

    def __init__(self, value: Expr, count: int) -> None:
        super().__init__(f"lookup({value},{count})", 0, max(count - 1, 0), value.atoms)
        self.value, self.count = value, count

    def rebuilt(self, values: Substitution) -> Dim:
        return lookup(substitute(self.value, values), self.count)


def lookup(value: Expr, count: Dim) -> Dim:
    dim = as_dim(value)
    return Lookup(value, high(count)) if dim is None else dim


def integer(dim: Dim, dtype: str = "int64") -> Expr:
    return Const(dim, dtype) if isinstance(dim, int) else Index(dim, dtype)


def as_dim(x: Expr) -> Dim | None:
    if isinstance(x, Const) and x.dtype != "bool" and float(x.value).is_integer():
        return int(x.value)
    return x.dim if isinstance(x, Index) else None


def load(buffer: Buffer, offset: Dim) -> Expr:
    if buffer.data is not None and isinstance(offset, int):
        # An offset outside the data lies under a guard that never chooses it.
        return Const(buffer.data[offset] if 0 <= offset < buffer.data.size else 0, buffer.dtype)
    return Load(buffer, offset)


def guard(margins: Sequence[Dim], inside: Expr, outside: Expr) -> Expr:
    if any(high(margin) < 0 for margin in margins):
        return outside
    open_margins = [_reduced(margin) for margin in margins if low(margin) < 0]
    return Guard(open_margins, inside, outside) if open_margins and inside != outside else inside


def _reduced(margin: Dim) -> Dim:
    """`8a + b - 16` with b below 8 has the sign of `a - 2`, and a loop can be cut at that."""
    coarse = margin // max(abs(c) for atoms, c in dims.terms_of(margin).items() if atoms)
    return coarse if dims.atoms_of(coarse) <= dims.atoms_of(margin) else margin


def holds(*margins: Dim) -> Expr:
    return guard(margins, Const(True, "bool"), Const(False, "bool"))


def margins_of(condition: Expr) -> tuple[Dim, ...] | None:
    """The inverse of `holds`."""
    if isinstance(condition, Const):
        return () if condition.value else (-1,)
    return condition.indices if isinstance(condition, Guard) and condition == holds(*condition.indices) else None


def is_float(dtype: str) -> bool:
    return np.dtype(dtype).kind == "f"


def require_float(dtype: str) -> None:
    if not is_float(dtype):
        raise DeploykitError(f"it computes with fractions, which {dtype} cannot hold. Cast its inputs to float32")


def cast(x: Expr, dtype: str) -> Expr:
    return apply("cast", x, dtype=dtype)


def apply(op: str, *given: Operand, dtype: str | None = None) -> Expr:
    """Plain numbers take the type of the expression beside them."""
    values = given[1:] if op == "where" else given
    common = next((x.dtype for x in values if isinstance(x, Expr)), dtype or "float32")
    if others := {x.dtype for x in values if isinstance(x, Expr)} - {common}:
        raise DeploykitError(f"it mixes {common} with {min(others)}")
    if op in _FOR_FLOATS or any(isinstance(x, float) and not x.is_integer() for x in given):
        require_float(common)
    operands = [x if isinstance(x, Expr) else Const(x, common) for x in given]
    dtype = dtype or ("bool" if op in _COMPARISONS else common)
    constants = [np.array(x.value, x.dtype) for x in operands if isinstance(x, Const)]
    if len(constants) == len(operands):
        with np.errstate(all="ignore"):
            return Const(MEANINGS[op](*constants), dtype)
    return _simplified(op, operands, dtype) or _on_dims(op, operands, dtype) or Apply(op, operands, dtype)


def _simplified(op: str, operands: list[Expr], dtype: str) -> Expr | None:
    match op, operands:
        case "cast", [x] if x.dtype == dtype:
            return x
        case "where", [Const(value=chosen), a, b]:
            return a if chosen else b
        case ("and", [Const(value=True, dtype="bool"), x] | [x, Const(value=True, dtype="bool")]):
            return x
        case "pow", [x, Const(value=2)]:
            return x * x
        case "pow", [x, Const(value=-1)]:
            return 1 / x
        case "pow", [x, Const(value=0.5)]:
            return apply("sqrt", x)
        case _, [x, Const(value=value)] if _NEUTRAL.get(op) == value:
            return x
        case _, [Const(value=value), x] if op in _COMMUTATIVE and _NEUTRAL[op] == value:
            return x
    return None


def _on_dims(op: str, operands: list[Expr], dtype: str) -> Expr | None:
    """Keep arithmetic on sizes symbolic, wherever that is exact."""
    whole = np.dtype(dtype).kind in "iu"
    if op in ("floor", "ceil") or (op == "cast" and whole):  # exporters divide sizes as floats, and then round
        match operands:
            case [Apply(op="div", operands=(Index(dim=x), Const() as divisor))] if low(x) >= 0:
                if (d := as_dim(divisor)) is not None and low(d) > 0:
                    return _exactly(dims.ceil_div(x, d) if op == "ceil" else x // d, dtype)
    if op == "and" and None not in (margins := [margins_of(x) for x in operands]):
        return holds(*(margin for part in margins for margin in part or ()))
    match op, [as_dim(x) for x in operands]:
        case _, found if None in found:
            return None
        case "cast" | "floor" | "ceil" | "round", [a] if a is not None:
            return _exactly(a, dtype)
        case "neg", [a] if a is not None:
            return _exactly(-a, dtype)
        case _, [a, b] if a is not None and b is not None and max(dims.reach(a), dims.reach(b)) < 1 << 62:
            if op in _COMPARISONS:
                return holds(*{"less": [b - a - 1], "at_most": [b - a], "equal": [b - a, a - b]}[op])
            if op in _ON_DIMS:
                return _exactly(_ON_DIMS[op](a, b), dtype)
            if op in ("div", "rem") and whole and low(b) > 0:
                toward_zero = dims.truncated_div(a, b)
                return _exactly(toward_zero if op == "div" else a - toward_zero * b, dtype)
    return None


_ON_DIMS: dict[str, Callable[[Dim, Dim], Dim]] = {
    "add": lambda a, b: a + b,
    "sub": lambda a, b: a - b,
    "mul": lambda a, b: a * b,
    "min": dims.least,
    "max": dims.most,
}
_EXACT_BELOW = {"float32": 1 << 24, "float64": 1 << 53, "int32": 1 << 31, "int64": 1 << 56}


def _exactly(dim: Dim, dtype: str) -> Expr | None:
    fits = max(-low(dim), high(dim)) < _EXACT_BELOW.get(dtype, 0) and dims.reach(dim) < 1 << 60
    return integer(dim, dtype) if fits else None


def substitute(x: Expr, values: Substitution) -> Expr:
    done: dict[Expr, Expr] = {}

    def visit(node: Expr) -> Expr:
        if node.atoms.isdisjoint(values):
            return node
        if node not in done:
            indices = [dims.substitute(index, values) for index in node.indices]
            if isinstance(node, Guard) and (decided := margins_of(holds(*indices))) in ((), (-1,)):
                done[node] = visit(node.operands[bool(decided)])
            else:
                done[node] = node.rebuilt([visit(part) for part in node.operands], indices)
        return done[node]

    return visit(x)
