"""How each primitive of an expression is computed, on vectors of any width."""

from collections.abc import Callable
from functools import partial

from deploykit.compiler.kernels import elementary, gates, tir
from deploykit.compiler.kernels.elementary import extreme, is_float
from deploykit.compiler.kernels.tir import (
    Value,
    convert,
    element_of,
    intrinsic,
    joined,
    lanes_of,
    like,
    once,
    reinterpret,
    vector,
)
from deploykit.machines import Isa
from deploykit.machines.isa.halves import widen_halves


def _whole(name: str, isa: Isa, x: Value) -> Value:
    """By "rint", "floor" or "ceil"."""
    if element_of(x) != "float64" or isa.has_doubles:
        return intrinsic(name, x)
    size, shift = once(intrinsic("fabs", x)), like(x, 2.0**52)  # from which on a float64 has no fraction
    nearest = once(tir.select(size < shift, intrinsic("copysign", size + shift - shift, x), x))
    if name == "rint":
        return nearest
    is_past, back = (nearest > x, -1.0) if name == "floor" else (nearest < x, 1.0)
    return tir.select(is_past, nearest + like(x, back), nearest)


def _or_libm(name: str, fast: Callable[..., Value]) -> Callable[..., Value]:
    def compute(isa: Isa, *operands: Value) -> Value:
        if element_of(operands[0]) == "float32":
            return fast(isa, *operands)
        # The fence hides what LLVM would make another function of, such as exp10 of a base of 10.
        lanes = zip(*(tir.split(x, 1) for x in operands), strict=True)
        return joined([tir.call_extern(name, intrinsic("arithmetic.fence", x), *rest) for x, *rest in lanes])

    return compute


def _divided(op: Callable[[Value, Value], Value], by_minus_one: Callable[[Value], Value], a: Value, b: Value) -> Value:
    """Integer division that never traps: a divisor of 0 counts as 1."""
    minus_one = tir.equal(b, like(b, -1)) if element_of(b).startswith("int") else tir.less(b, b)
    return tir.select(
        minus_one,
        by_minus_one(a),
        op(a, tir.select(tir.logical_or(minus_one, tir.equal(b, like(b, 0))), like(b, 1), b)),
    )


def _product(a: Value, b: Value) -> Value:
    """Python rounds a product before it adds to it, so one of float64 is kept out of a fused multiply-add."""
    return intrinsic("arithmetic.fence", a * b) if element_of(a) == "float64" else tir.multiply(a, b)


def _negated(x: Value) -> Value:
    return x * like(x, -1.0) if is_float(x) else like(x, 0) - x


def _shift(op: Callable[[Value, Value], Value], a: Value, b: Value) -> Value:
    """Past the width, every bit has been shifted out."""
    last = like(b, a.ty.dtype.bits - 1)
    return tir.select(tir.logical_and(b >= like(b, 0), b <= last), op(a, b), op(op(a, last), like(b, 1)))


def cast(x: Value, dtype: str) -> Value:
    if is_float(x) and "int" in dtype:  # a plain conversion of NaN is undefined, and could pass an index check
        return intrinsic(f"fpto{'u' if dtype[0] == 'u' else 's'}i.sat", x, dtype=vector(dtype, lanes_of(x)))
    return convert(x, dtype)


def widened(halves: Value) -> Value:
    """Any float16 as float32, where LLVM would call a helper that few systems have."""
    bits = once(reinterpret(halves, "int16"))
    wide = once(convert(bits, "int32"))
    not_finite = reinterpret(wide << 13 | 0x7F800000, "float32")
    return tir.select(tir.equal(wide & 0x7C00, like(wide, 0x7C00)), not_finite, widen_halves.convert(tir, bits))


def _bitwise(logical: Callable[..., Value], bitwise: Callable[..., Value]) -> Callable[..., Value]:
    return lambda *items: (logical if element_of(items[0]) == "bool" else bitwise)(*items)


_PLAIN: dict[str, Callable[..., Value]] = {
    "add": tir.add,
    "sub": tir.subtract,
    "mul": _product,
    "div": lambda a, b: tir.divide(a, b) if is_float(a) else _divided(tir.divide, _negated, a, b),
    "rem": lambda a, b: tir.remainder(a, b) if is_float(a) else _divided(tir.remainder, lambda a: like(a, 0), a, b),
    "neg": _negated,
    "abs": lambda x: intrinsic("fabs", x) if is_float(x) else tir.select(x < like(x, 0), _negated(x), x),
    "equal": lambda a, b: tir.equal(*(convert(x, "uint8") if element_of(x) == "bool" else x for x in (a, b))),
    "where": tir.select,
    "and": _bitwise(tir.logical_and, tir.bitwise_and),
    "or": _bitwise(tir.logical_or, tir.bitwise_or),
    "xor": _bitwise(lambda a, b: tir.select(a, tir.logical_not(b), b), tir.bitwise_xor),
    "not": _bitwise(tir.logical_not, tir.bitwise_not),
    "shift_left": partial(_shift, tir.shift_left),
    "shift_right": partial(_shift, tir.shift_right),
    **{name: partial(intrinsic, name) for name in ("sqrt", "tan", "asin", "acos", "sinh", "cosh")},
}
PRIMITIVES: dict[str, Callable[..., Value]] = {
    **{name: lambda isa, *operands, op=op: op(*operands) for name, op in _PLAIN.items()},
    "less": elementary.less,
    "at_most": partial(elementary.less, or_equal=True),
    "min": partial(extreme, "min"),
    "max": partial(extreme, "max"),
    **{name: _or_libm(name, getattr(elementary, name)) for name in ("exp", "log", "pow", "sin", "cos", "atan")},
    "round": partial(_whole, "rint"),
    "floor": partial(_whole, "floor"),
    "ceil": partial(_whole, "ceil"),
    **gates.EXACT,
    **{name: _or_libm(name, gates.EXACT[name]) for name in ("tanh", "erf")},
}
QUICK_PRIMITIVES = {**PRIMITIVES, **gates.QUICK}


def across_lanes(op: str, isa: Isa, x: Value) -> Value:
    """Fold a vector whose width is a power of two. Every lane gets the result."""
    return tir.across_lanes(partial(PRIMITIVES[op], isa), x)
