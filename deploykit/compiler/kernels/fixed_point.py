"""Gates, cells, activations and depthwise convolutions in fixed point, for a core with no FPU.

Memory holds floats, as on every target. They are taken apart as they are loaded and put together as they are stored,
with integer instructions. An operation that has no fixed-point form is done in software floats, between the two.
"""

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from deploykit.compiler.ir.expr import Apply, Buffer, Const, Expr, Guard, Load, Total
from deploykit.compiler.ir.kernel import Nest, Product, Products, Steps, Store, Term, leaves
from deploykit.compiler.ir.program import DriverProgram, KernelCall, all_blocks
from deploykit.compiler.kernels import tir
from deploykit.compiler.kernels.scope import KernelScope
from deploykit.compiler.kernels.tir import Value
from deploykit.formats import FORMATS, PanelLayout
from deploykit.formats.fixed_point import (
    FACTOR_BITS,
    INFINITE_EXPONENT,
    MOST_BITS,
    FixedArithmetic,
    FixedPoint,
)
from deploykit.formats.integers import IntegerFormat
from deploykit.machines import Isa
from deploykit.symbolic.dims import high

_ONE = 1 << FACTOR_BITS
_CURVE_BITS, _COARSE_BITS = 23, 15  # after the point: of a cubic's last two coefficients, and of what they multiply
_LINEAR_TANH = 2.0**-9  # below this, x is nearer to tanh(x) than the table's last bit is


class _Spline(NamedTuple):
    """A function from 0 up, as a cubic on each interval. The error is under 1e-6."""

    function: Callable[[np.ndarray], np.ndarray]
    per_unit: int  # a power of two
    intervals: int

    def coefficients(self) -> np.ndarray:
        """`[intervals, 4]`. Each cubic meets the next, and the function at Chebyshev's points between."""
        nodes = np.array([0, 0.25, 0.75, 1])
        values = self.function((np.arange(self.intervals) + nodes[:, None]) / self.per_unit)
        curves = np.rint(np.linalg.solve(np.vander(nodes, increasing=True), values)[2:] * 2**_CURVE_BITS)
        starts, ends = np.rint(values[[0, -1]] * _ONE)
        return np.stack([starts, ends - starts - curves.sum(0) * 2 ** (FACTOR_BITS - _CURVE_BITS), *curves], 1)


_SPLINES = {
    "tanh": _Spline(lambda x: np.where(x < 8, np.tanh(x), 1), 8, 65),  # the last is flat, so a gate can shut
    "exp2": _Spline(lambda x: 2 ** (x - 1), 8, 8),
    "reciprocal": _Spline(lambda x: 1 / (1 + x), 16, 16),
}
_TABLE = np.concatenate([spline.coefficients() for spline in _SPLINES.values()]).astype(np.int32).ravel()
_FIRST_ROWS = dict(
    zip(_SPLINES, np.cumsum([0, *(each.intervals for each in _SPLINES.values())]).tolist(), strict=False)
)
_FUNCTIONS = ("tanh", "gate", "exp")
_MOST_TERMS = 256  # in a filter, so that its largest keeps 19 bits


def _without_division(x: Expr) -> Expr:
    match x:
        case Apply(op="div", operands=(a, Const(dtype="float32") as divisor)) if 1e-30 < abs(divisor.value) < 1e30:
            return a * (1 / divisor.value)
    return x


def is_filter(nest: Nest) -> bool:
    """Whether it is one short sum of products, as a depthwise convolution is."""
    match nest:
        case Nest(reduction="add", terms=[Term(value=Apply(op="mul", operands=(Load(), Load()), dtype="float32"))]):
            return not nest.lanes_reduce and _terms_in(nest) <= _MOST_TERMS
    return False


def _terms_in(nest: Nest) -> int:
    return math.prod(high(loop.extent) for loop in nest.reduced)


def add_tables(program: DriverProgram) -> None:
    """Give the table to each kernel that gains from it. A model with no integer product keeps its floats' accuracy."""
    table = Load(Buffer("int32", _TABLE.size, _TABLE), 0)

    def is_integer(layout: PanelLayout) -> bool:
        return issubclass(FORMATS[layout.precision], IntegerFormat)

    def uses(part: object, ops: Iterable[str]) -> bool:
        nodes = (_without_division(node) for leaf in leaves(part) if isinstance(leaf, Expr) for node in leaf.nodes())
        return any(isinstance(node, Apply) and node.op in ops and node.dtype == "float32" for node in nodes)

    def given(part: Any) -> Any:
        match part:
            case Steps():
                return replace(part, kernels=tuple(map(given, part.kernels)))
            case Products():
                return replace(part, phases=tuple(map(given, part.phases)))
            case Product() if is_integer(part.layout) and uses(part, (*_FUNCTIONS, "div")):
                return replace(part, table=table)
            case Nest() if uses(part, _FUNCTIONS) or is_filter(part):
                return replace(part, table=table)
        return part

    if any(isinstance(leaf, PanelLayout) and is_integer(leaf) for leaf in leaves(program.body, (PanelLayout,))):
        for block in all_blocks(program.body):
            block[:] = [replace(s, kernel=given(s.kernel)) if isinstance(s, KernelCall) else s for s in block]


class _Functions(FixedArithmetic):
    def __init__(self, scope: KernelScope, table: Load | None) -> None:
        super().__init__(tir, scope.isa)
        self._table = scope.arrays[table.buffer] if table else None

    def _interpolated(self, name: str, x: Value, fraction_bits: int) -> Value:
        """With FACTOR_BITS after the point."""
        assert self._table is not None
        within = fraction_bits - int(math.log2(_SPLINES[name].per_unit))
        row = tir.once(tir.convert(4 * ((x >> within) + _FIRST_ROWS[name]), tir.index_type()))
        start, slope, square, cube = (self._table[row + tir.like(row, power)] for power in range(4))
        fine = tir.once((x & (1 << within) - 1) << FACTOR_BITS - within)
        coarse = tir.once(fine >> FACTOR_BITS - _COARSE_BITS)
        curve = (square + (cube * coarse >> _COARSE_BITS)) * coarse >> _CURVE_BITS + _COARSE_BITS - FACTOR_BITS
        return tir.in_order(start + self.high_product(slope + curve, fine))

    def tanh(self, x: FixedPoint) -> FixedPoint:
        fraction_bits = MOST_BITS - 3  # so that it saturates at 8
        size = self._interpolated("tanh", self.magnitude_in(x, fraction_bits), fraction_bits)
        return FixedPoint(
            self.signed(size, x.mantissa), tir.like(size, -FACTOR_BITS), FACTOR_BITS, 0, x.nan, bounded=True
        )

    def gate(self, x: FixedPoint) -> FixedPoint:
        tanh = self.tanh(replace(x, exponent=x.exponent - 1))
        return replace(tanh, mantissa=tir.once(tanh.mantissa + _ONE >> 1))

    def exp(self, x: FixedPoint) -> FixedPoint:
        fraction_bits = MOST_BITS - 8  # 2^256 is past any float
        x = self.multiply(x, self.from_float(tir.constant(math.log2(math.e), "float32", tir.lanes_of(x.mantissa))))
        power = self.signed(self.magnitude_in(x, fraction_bits), x.mantissa)
        mantissa = self._interpolated("exp2", power & (1 << fraction_bits) - 1, fraction_bits)
        mantissa = self.choose(power <= -(1 << MOST_BITS), 0, mantissa)
        exponent = self.choose(power >= 1 << MOST_BITS, INFINITE_EXPONENT, (power >> fraction_bits) + (1 - FACTOR_BITS))
        return FixedPoint(mantissa, exponent, FACTOR_BITS, 1, x.nan)

    def div(self, a: FixedPoint, b: FixedPoint) -> FixedPoint:
        """The reciprocal of 0 is infinite, and that of infinity is 0."""
        b, fraction_bits = self.normalised(b), FACTOR_BITS - 1
        size = self._interpolated("reciprocal", self.signed(b.mantissa, b.mantissa) & _ONE // 2 - 1, fraction_bits)
        mantissa = self.choose(b.infinite < 0, 0, self.signed(size, b.mantissa))
        exponent = self.choose(self.is_zero(b.mantissa), INFINITE_EXPONENT, -fraction_bits - FACTOR_BITS - b.exponent)
        return self.multiply(a, FixedPoint(mantissa, exponent, FACTOR_BITS, 1, b.nan))

    mul, neg = FixedArithmetic.multiply, FixedArithmetic.negate

    def sub(self, a: FixedPoint, b: FixedPoint) -> FixedPoint:
        return self.add(a, self.negate(b))

    def abs(self, x: FixedPoint) -> FixedPoint:
        return replace(x, mantissa=self.signed(x.mantissa, x.mantissa))

    def min(self, a: FixedPoint, b: FixedPoint) -> FixedPoint:
        return replace(self.select(self.sub(a, b).mantissa < 0, a, b), nan=a.nan | b.nan)

    def max(self, a: FixedPoint, b: FixedPoint) -> FixedPoint:
        return replace(self.select(self.sub(a, b).mantissa < 0, b, a), nan=a.nan | b.nan)

    def less(self, a: FixedPoint, b: FixedPoint, or_equal: bool = False) -> Value:
        return tir.logical_and(self.sub(a, b).mantissa < int(or_equal), a.nan | b.nan >= 0)


_OPERATIONS = {"add", "sub", "mul", "div", "neg", "abs", "min", "max", *_FUNCTIONS}


def with_table(scope: KernelScope, table: Load | None) -> KernelScope:
    """A scope whose float functions use the table, if there is one. Their relative errors stay under 2e-5."""
    if table is None:
        return scope
    functions = _Functions(scope, table)

    def compute(name: str, isa: Isa, x: Value) -> Value:
        if tir.element_of(x) != "float32":
            return scope.primitives[name](isa, x)
        result = functions.to_float(getattr(functions, name)(functions.from_float(x)))
        if name != "tanh":
            return result
        size = tir.reinterpret(tir.intrinsic("fabs", x), "int32")
        return tir.select(size < int(np.float32(_LINEAR_TANH).view(np.int32)), x, result)

    return replace(scope, primitives={**scope.primitives, **{name: partial(compute, name) for name in _FUNCTIONS}})


class FixedPointStores:
    """One unit's stores, or one vector's. What depends on a total is computed in fixed point."""

    def __init__(self, scope: KernelScope, table: Load | None, totals: Sequence[FixedPoint]) -> None:
        self._scope, self._fixed = with_table(scope, table), _Functions(scope, table)
        self._numbers: dict[Expr, FixedPoint] = {Total(i): x for i, x in enumerate(totals)}

    def store(self, stores: Sequence[Store]) -> None:
        for store in stores:
            self._value(store.value)
        self._scope.store(stores)

    def _number(self, x: Expr) -> FixedPoint:
        if (x := _without_division(x)) not in self._numbers:
            match x:
                case Apply(op="where", operands=(condition, a, b)):
                    number = self._fixed.select(self._value(condition), self._number(a), self._number(b))
                case Apply() if x.op in _OPERATIONS:
                    number = getattr(self._fixed, x.op)(*map(self._number, x.operands))
                case _:
                    number = replace(self._fixed.from_float(self._value(x)), bounded=isinstance(x, Const))
            self._numbers[x] = number
        return self._numbers[x]

    def _value(self, x: Expr) -> Value:
        """In its own type. The scope then knows it, and all that it needs of fixed point."""
        known, totals = self._scope.known, [node for node in x.nodes() if isinstance(node, Total)]
        match x:
            case _ if x in known or not totals:
                pass
            case Total() | Apply(dtype="float32") if not isinstance(x, Apply) or x.op in _OPERATIONS:
                known[x] = tir.once(self._fixed.to_float(self._number(x)))
            case Apply(op="less" | "at_most", operands=(a, b)) if a.dtype == "float32":
                known[x] = tir.once(self._fixed.less(self._number(a), self._number(b), or_equal=x.op == "at_most"))
            case _:  # only the chosen side of a guard may be computed
                for part in totals if isinstance(x, Guard) else x.operands:
                    self._value(part)
        return self._scope.value(x)


def store_filtered(scope: KernelScope, nest: Nest, taps: Iterable[KernelScope]) -> None:
    """A filter's sum and its stores. `taps` yields inside the loops over its terms."""
    fixed, (term,) = FixedArithmetic(tir, scope.isa), nest.terms
    bits = MOST_BITS - _terms_in(nest).bit_length()  # of each term, so that their sum fits
    total, nan = (tir.Variable(tir.constant(0, dtype, scope.width)) for dtype in ("int64", "int32"))
    for tap in taps:
        product = fixed.multiply(*(fixed.from_float(tap.value(factor)) for factor in term.value.operands))
        so_far = fixed.add(fixed.from_word(total.value, bits, 0), fixed.narrowed(product, bits))
        nan.value |= so_far.nan
        total.value = fixed.to_word(so_far)
    result = replace(fixed.from_word(total.value, MOST_BITS, MOST_BITS - bits + 2), nan=nan.value)
    FixedPointStores(scope, nest.table, [result]).store(nest.stores)
