"""Operators that work element by element, with broadcasting."""

from collections.abc import Callable
from functools import partial, reduce

from deploykit.compiler.emitter import Emitter, address
from deploykit.compiler.ir.expr import Const, Expr, apply, as_dim, cast, integer, is_float
from deploykit.compiler.ir.tensor import LazyTensor
from deploykit.compiler.ops.functions import (
    FUNCTIONS,
    equal,
    gate,
    maximum,
    minimum,
    parameters,
    tanh_of_softplus,
    where,
)
from deploykit.compiler.walk import Node, dtype_name, operator
from deploykit.errors import DeploykitError
from deploykit.symbolic.dims import Dim, low


def broadcast_shape(emit: Emitter, *shapes: tuple[Dim, ...]) -> list[Dim]:
    """Only a fixed size of 1 stretches. Dynamic dimensions that meet have to be equal."""
    rank = max(map(len, shapes))
    columns = zip(*((1,) * (rank - len(shape)) + tuple(shape) for shape in shapes), strict=True)
    return [reduce(emit.same, [n for n in column if n != 1] or [1]) for column in columns]


def combine(emit: Emitter, function: Callable[..., Expr], *tensors: LazyTensor) -> LazyTensor:
    shape = broadcast_shape(emit, *(x.shape for x in tensors))
    stretched = sum(n != 1 for n in shape)
    # Arithmetic on data is done before it is stretched, not again for each copy.
    ready = [emit.computed(x) if x.reads_data and sum(n != 1 for n in x.shape) < stretched else x for x in tensors]
    return LazyTensor.of(shape, lambda index: function(*(x.broadcast_at(index) for x in ready)))


def _power(x: Expr, y: Expr) -> Expr:
    if is_float(x.dtype):
        if isinstance(y, Const) and y.value in (3, 4) and x.dtype == "float32":
            return x * x * (x if y.value == 3 else x * x)
        return apply("pow", x, cast(y, x.dtype))
    whole = _integer_power(x, cast(y, "int64"))
    if not is_float(y.dtype):
        return whole
    root = cast(apply("pow", cast(x, "float64"), cast(y, "float64")), x.dtype)
    return where(equal(y, apply("floor", y)), whole, root)


def _integer_power(x: Expr, y: Expr) -> Expr:
    """By squaring, since float64 holds only 53 bits."""
    # An exponent below 0 or above 63 gives a number in range only for a base of -1, 0 or 1. Only its parity counts.
    exponent = where((y < 0) | (y > 63), 62 + (y & 1), y)
    result: Expr = Const(1, x.dtype)
    square = x
    for bit in range(6):
        result = result * where(equal(exponent & 1 << bit, 0), 1, square)
        square = square * square
    return where((y < 0) & ~equal(x, 1) & ~equal(x + 1, 0), 0, result)


def _folded(op: str) -> Callable[..., Expr]:
    return lambda *items: reduce(partial(apply, op), items)


COMBINATIONS: dict[str, Callable[..., Expr]] = {
    **{name: _folded(name.lower()) for name in ("Add", "Sub", "Mul", "Div", "Min", "Max", "And", "Or", "Xor", "Equal")},
    **{f"Bitwise{name}": _folded(name.lower()) for name in ("And", "Or", "Xor")},
    "Greater": lambda a, b: a > b,
    "GreaterOrEqual": lambda a, b: a >= b,
    "Less": lambda a, b: a < b,
    "LessOrEqual": lambda a, b: a <= b,
    "Mean": lambda *items: _folded("add")(*items) / len(items),
    "Pow": _power,
    "PRelu": lambda x, slope: where(x < 0, slope * x, x),
    "Sum": _folded("add"),
    "Where": where,
}


@operator(*COMBINATIONS)
def combination(node: Node) -> LazyTensor:
    return combine(node.emit, COMBINATIONS[node.op], *node.inputs)


@operator(*FUNCTIONS)
def function(node: Node) -> LazyTensor:
    inner = node.source.inputs[0].producer() if node.op == "Tanh" and node.source.inputs[0] else None
    if inner and inner.op_type == "Softplus" and inner.graph is node.source.graph and inner.inputs[0]:
        return node.walk.tensors[inner.inputs[0]].map(tanh_of_softplus)
    compute = gate if node.source in node.walk.gates else FUNCTIONS[node.op]
    stated = {name: value for name in parameters(compute) if (value := node.attribute(name)) is not None}
    return node[0].map(partial(compute, **stated))


@operator("Mod")
def modulo(node: Node) -> LazyTensor:
    def with_divisors_sign(a: Expr, b: Expr) -> Expr:
        rest = apply("rem", a, b)
        if (
            as_dim(rest) is not None
            and (size := as_dim(a)) is not None
            and (by := as_dim(b)) is not None
            and low(by) > 0
        ):
            return integer(size % by, a.dtype)
        return where(~equal(rest, 0) & apply("xor", rest < 0, b < 0), rest + b, rest)

    return combine(node.emit, partial(apply, "rem") if node.attribute("fmod") else with_divisors_sign, *node.inputs)


@operator("BitShift")
def bit_shift(node: Node) -> LazyTensor:
    op = "shift_left" if node.attribute("direction") == "LEFT" else "shift_right"
    return combine(node.emit, partial(apply, op), *node.inputs)


@operator("Clip")
def clip(node: Node) -> LazyTensor:
    x, bounds = node[0], [as_dim(limit.value) for position in (1, 2) if (limit := node.optional(position))]
    match bounds:
        case [int(least), int(most)] if (x.dtype, x.shape) == ("int64", ()) and x.reads_data and least <= most:
            # The driver clamps what it reads, and the bounds then limit every size that is made from it.
            return LazyTensor.full([], integer(node.emit.define(address(node.emit.addressable(x)), least, most)))
    for position, bound in ((1, maximum), (2, minimum)):
        if limit := node.optional(position):
            x = combine(node.emit, bound, x, limit)
    return x


@operator("Cast")
def convert(node: Node) -> LazyTensor:
    return node[0].cast(dtype_name(node.attribute("to")))


@operator("CastLike")
def convert_like(node: Node) -> LazyTensor:
    return node[0].cast(node[1].dtype)


@operator("Dropout")
def dropout(node: Node) -> list[LazyTensor]:
    if (training := node.optional(2)) and training.items() != [Const(False, "bool")]:
        raise DeploykitError("it is in training mode. Export the model for inference")
    return [node[0], LazyTensor.full(node[0].shape, Const(True, "bool"))]
