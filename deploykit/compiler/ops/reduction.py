"""Reductions, running sums, softmax and the normalisations."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from deploykit.compiler.emitter import Emitter
from deploykit.compiler.ir.expr import Const, Expr, Load, apply, cast, integer, is_float, require_float
from deploykit.compiler.ir.kernel import LONGEST_PLAIN_SUM, LoopRange, Nest, Store
from deploykit.compiler.ir.tensor import LazyTensor, replaced
from deploykit.compiler.ops.elementwise import combine
from deploykit.compiler.ops.functions import absolute, clip, equal, exp, log, sqrt, where
from deploykit.compiler.ops.integers import integer_mean, integer_norm
from deploykit.compiler.walk import Node, operator
from deploykit.errors import DeploykitError
from deploykit.symbolic.dims import high, product

Axes = Sequence[int]


@dataclass(frozen=True)
class Fold:
    op: str
    before: Callable[[Expr], Expr] = lambda x: x
    after: Callable[[Expr], Expr] = lambda x: x

    def __call__(self, emit: Emitter, x: LazyTensor, axes: Axes) -> LazyTensor:
        return emit.reduce(self.op, x.map(self.before), axes).map(self.after)


def mean(emit: Emitter, x: LazyTensor, axes: Axes) -> LazyTensor:
    if not is_float(x.dtype):
        return integer_mean(emit, x, axes)
    count = cast(integer(product(x.shape[axis] for axis in axes)), x.dtype)
    return emit.reduce("add", x, axes).map(lambda total: total / count)


def norm(emit: Emitter, x: LazyTensor, axes: Axes) -> LazyTensor:
    return (Fold("add", lambda x: x * x, sqrt) if is_float(x.dtype) else integer_norm)(emit, x, axes)


def log_sum(emit: Emitter, x: LazyTensor, axes: Axes) -> LazyTensor:
    return Fold("add", after=log)(emit, x if is_float(x.dtype) else x.cast("float64"), axes).cast(x.dtype)


def _below_peak(emit: Emitter, x: LazyTensor, axes: Axes, finite: bool = False) -> tuple[LazyTensor, LazyTensor]:
    """`x` less its peak, so that exponentials stay finite, and the peak. An infinite one gives NaN, unless `finite`."""
    require_float(x.dtype)
    x, largest = emit.computed(x), float(np.finfo(x.dtype).max)
    peak = emit.reduce("max", x, axes).map(lambda peak: clip(peak, -largest, largest) if finite else peak)
    return LazyTensor.of(x.shape, lambda index: x.at(index) - peak.at(index)), peak


def log_sum_exp(emit: Emitter, x: LazyTensor, axes: Axes) -> LazyTensor:
    shifted, peak = _below_peak(emit, x, axes, finite=True)
    return combine(emit, lambda total, peak: log(total) + peak, emit.reduce("add", shifted.map(exp), axes), peak)


REDUCTIONS: dict[str, Callable[[Emitter, LazyTensor, Axes], LazyTensor]] = {
    "ReduceL1": Fold("add", absolute),
    "ReduceL2": norm,
    "ReduceLogSum": log_sum,
    "ReduceLogSumExp": log_sum_exp,
    "ReduceMax": Fold("max"),
    "ReduceMean": mean,
    "ReduceMin": Fold("min"),
    "ReduceProd": Fold("mul"),
    "ReduceSum": Fold("add"),
    "ReduceSumSquare": Fold("add", lambda x: x * x),
}


def _kept(node: Node, x: LazyTensor, axes: Axes) -> LazyTensor:
    return x if node.attribute("keepdims") else x.reshape([n for axis, n in enumerate(x.shape) if axis not in axes])


@operator(*REDUCTIONS)
def reduction(node: Node) -> LazyTensor:
    x = node[0]
    axes = sorted(set(node.axes(x.rank, 1) or ([] if node.attribute("noop_with_empty_axes") else range(x.rank))))
    return _kept(node, REDUCTIONS[node.op](node.emit, x, axes), axes)


@operator("GlobalAveragePool", "GlobalMaxPool")
def global_pool(node: Node) -> LazyTensor:
    return (mean if node.op == "GlobalAveragePool" else Fold("max"))(node.emit, node[0], range(2, node[0].rank))


def _position_of_extreme(emit: Emitter, x: LazyTensor, axis: int, extreme: str, last: bool = False) -> LazyTensor:
    emit.require(x.shape[axis] - 1, "its axis is empty")
    x = emit.computed(x)
    best = emit.reduce(extreme, x, [axis])
    here, elsewhere = (cast(integer(i), "int32") for i in (x.axes[axis], 0 if last else x.shape[axis] - 1))
    candidates = x.map(lambda value: where(equal(value, best.at(x.axes)) | ~equal(value, value), here, elsewhere))
    return emit.reduce("max" if last else "min", candidates, [axis]).cast("int64")


@operator("ArgMax", "ArgMin")
def arg_extreme(node: Node) -> LazyTensor:
    axis, last = node.axis(node[0].rank), node.attribute("select_last_index")
    return _kept(node, _position_of_extreme(node.emit, node[0], axis, node.op[3:].lower(), last), [axis])


@operator("Hardmax")
def hardmax(node: Node) -> LazyTensor:
    x, axis = node[0], node.axis(node[0].rank)
    best = _position_of_extreme(node.emit, x, axis, "max")
    return LazyTensor.of(x.shape, lambda index: cast(equal(best.at(index), integer(index[axis])), x.dtype))


@operator("Softmax", "LogSoftmax")
def softmax(node: Node) -> LazyTensor:
    emit, axes = node.emit, [node.axis(node[0].rank)]
    shifted, _ = _below_peak(emit, node[0], axes)
    if node.op == "LogSoftmax":
        return combine(emit, lambda x, total: x - total, shifted, Fold("add", exp, log)(emit, shifted, axes))
    weights = emit.stored(shifted.map(exp))
    return combine(emit, lambda x, share: x * share, weights, emit.reduce("add", weights, axes).map(lambda x: 1 / x))


@operator("CumSum", "CumProd")
def running(node: Node) -> LazyTensor:
    x, op = node[0], "add" if node.op == "CumSum" else "mul"
    axis = node.axis(x.rank, (node.numbers("axis", 1) or [0])[0])
    n = x.shape[axis]

    def oriented(x: LazyTensor) -> LazyTensor:
        return x.slice(axis, n - 1, n, -1) if node.attribute("reverse") else x

    totals = running_totals(node.emit, op, oriented(x), axis)
    return oriented(totals.slice(axis, 0 if node.attribute("exclusive") else 1, n))


def running_totals(emit: Emitter, op: str, x: LazyTensor, axis: int) -> LazyTensor:
    """One longer than `x`: element `i` folds the elements before `i`."""
    n, corner = x.shape[axis], replaced([0] * x.rank, axis, 1)
    totals = emit.copy(x.pad(corner, replaced(x.shape, axis, n + 1), cast(integer(op == "mul"), x.dtype)))
    before, after = totals.slice(axis, 0, n), totals.slice(axis, 1, n)
    if op == "add" and x.dtype == "float32" and high(x.size) > 0 and high(n) > LONGEST_PLAIN_SUM:
        _add_up_compensated(emit, totals, axis)
    else:
        emit.store(after, after.map(lambda value: apply(op, before.at(after.axes), value)))
    return totals


def _add_up_compensated(emit: Emitter, totals: LazyTensor, axis: int) -> None:
    """Kahan's summation, in place: what rounding left out of each total is added to the next term."""
    rows, columns = product(totals.shape[:axis]), product(totals.shape[axis + 1 :])
    totals, residuals = (
        totals.reshape([rows, totals.shape[axis], columns]),
        emit.copy(LazyTensor.full([rows, columns], Const(0, "float32"))),
    )
    row, step, column = loops = tuple(map(LoopRange.over, (rows, totals.shape[1] - 1, columns)))
    old, new = (totals.at([row.position, step.position + each, column.position]) for each in (0, 1))
    residual = residuals.at([row.position, column.position])
    assert isinstance(new, Load) and isinstance(residual, Load)
    term = new + residual
    total = old + term
    left_out = where(absolute(total) < np.inf, term - (total - old), 0)
    emit.call(Nest(loops, (Store(new, total), Store(residual, left_out)), width=min(emit.lanes, high(columns))))


def _standardized(emit: Emitter, x: LazyTensor, axes: Axes, epsilon: float) -> list[LazyTensor]:
    """`x` with a mean of 0 and a variance of 1, its mean, and the factor that did that."""
    x = emit.computed(x)
    centre = emit.computed(mean(emit, x, axes))
    centred = combine(emit, lambda value, centre: value - centre, x, centre)
    factor = emit.computed(mean(emit, centred.map(lambda d: d * d), axes).map(lambda v: 1 / sqrt(v + epsilon)))
    return [combine(emit, lambda value, factor: value * factor, centred, factor), centre, factor]


def per_channel(x: LazyTensor, rank: int) -> LazyTensor:
    """A vector, shaped to broadcast along axis 1."""
    return x.reshape([x.size, *[1] * (rank - 2)])


def _scaled(emit: Emitter, x: LazyTensor, scale: LazyTensor, bias: LazyTensor | None = None) -> LazyTensor:
    x = combine(emit, lambda x, scale: x * scale, x, scale)
    return combine(emit, lambda x, bias: x + bias, x, bias) if bias else x


@operator("LayerNormalization")
def layer_norm(node: Node) -> list[LazyTensor]:
    x = node[0]
    x, *statistics = _standardized(node.emit, x, range(node.axis(x.rank), x.rank), node.attribute("epsilon"))
    return [_scaled(node.emit, x, *node.inputs[1:]), *statistics]


@operator("InstanceNormalization")
def instance_norm(node: Node) -> LazyTensor:
    x = _standardized(node.emit, node[0], range(2, node[0].rank), node.attribute("epsilon"))[0]
    return _scaled(node.emit, x, per_channel(node[1], x.rank), per_channel(node[2], x.rank))


@operator("BatchNormalization")
def batch_norm(node: Node) -> LazyTensor:
    if node.attribute("training_mode") or node.wants(1):
        raise DeploykitError("it is in training mode. Export the model for inference")
    emit, x, epsilon = node.emit, node[0], node.attribute("epsilon")
    scale, bias, centre, variance = (per_channel(part.cast(x.dtype), x.rank) for part in node.inputs[1:])
    factor = emit.computed(combine(emit, lambda scale, variance: scale / sqrt(variance + epsilon), scale, variance))
    return _scaled(emit, combine(emit, lambda x, centre: x - centre, x, centre), factor, bias)


@operator("LpNormalization")
def lp_norm(node: Node) -> LazyTensor:
    x = node.emit.computed(node[0])
    length = REDUCTIONS["ReduceL1" if node.attribute("p") == 1 else "ReduceL2"](node.emit, x, [node.axis(x.rank)])
    return combine(node.emit, lambda x, length: where(equal(length, 0), 0, x / length), x, length)
