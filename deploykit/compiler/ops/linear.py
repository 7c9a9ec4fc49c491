"""Matrix products: by constant weights through the tuned kernel, and between activations as tiled reductions."""

from collections.abc import Callable
from functools import reduce

import numpy as np

from deploykit.compiler.emitter import Emitter
from deploykit.compiler.ir.tensor import Tensor
from deploykit.compiler.ops.elementwise import broadcast_shape, combine
from deploykit.compiler.ops.product import Multiplier, numbered
from deploykit.compiler.walk import Node, operator
from deploykit.errors import DeploykitError
from deploykit.formats import Matrix
from deploykit.symbolic import dims
from deploykit.symbolic.dims import Dim, high, product

Arrangement = Callable[[Tensor], Tensor]


def matrix_of(node: Node, position: int, arrange: Arrangement, bias: np.ndarray | float = 0) -> Matrix | None:
    """Input `position`, which `arrange` makes `[gates, units, depth]`, if it is constant."""
    if (weight := node.weight(position)) is None:
        return None
    positions = arrange(numbered(weight.values.shape)).numpy() - 1
    return Matrix(node.emit.node, position, weight, positions, np.broadcast_to(np.float32(bias), positions.shape[:2]))


def linear(node: Node, x: Tensor, position: int, arrange: Arrangement, bias: Tensor | None = None) -> Tensor:
    """`x` of `[..., depth]` times input `position`, which `arrange` makes `[units, depth]`, plus `bias`."""
    weights = arrange(node[position])
    units, depth = weights.shape
    x = node.emit.fitted(x, [*x.shape[:-1], depth])
    fused = bias is not None and bias.is_constant and bias.size == product(bias.shape[-1:]) and bias.size in (1, units)
    offsets = bias.numpy().ravel() if bias and fused else 0
    matrix = matrix_of(node, position, lambda w: arrange(w).reshape([1, units, depth]), offsets)
    rows = x.reshape([product(x.shape[:-1]), depth])
    if matrix is None or x.size == 0:
        result, fused = matmul(node.emit, rows, weights.transpose([1, 0])), False
    else:
        result = Multiplier(node.emit, matrix)(rows)
    result = result.reshape([*x.shape[:-1], units])
    return combine(node.emit, lambda a, b: a + b, result, bias) if bias and not fused else result


def matmul(emit: Emitter, a: Tensor, b: Tensor) -> Tensor:
    """Both have two axes or more."""
    batch, depth = broadcast_shape(emit, a.shape[:-2], b.shape[:-2]), emit.same(a.shape[-1], b.shape[-2])
    rows, columns = a.shape[-2], b.shape[-1]
    a, b = (emit.computed(a) if columns != 1 else a), (emit.computed(b) if rows != 1 else b)
    if high(rows) >= 8 and high(columns) >= 4:  # enough rows to pay for laying `b` out in whole vectors
        b = emit.dense(b.pad_axis(-1, dims.ceil_div(columns, emit.lanes) * emit.lanes))
    terms = Tensor.of(
        [*batch, rows, b.shape[-1], depth],
        lambda i: a.broadcast_at([*i[:-2], i[-1]]) * b.broadcast_at([*i[:-3], i[-1], i[-2]]),
    )
    return emit.reduce("add", terms, [terms.rank - 1]).pick(terms.rank - 1, 0).slice(terms.rank - 2, 0, columns)


def _swapped(x: Tensor) -> Tensor:
    return x.move_axis(-1, -2)


def general_matmul(node: Node, a: Tensor, b: Tensor, weights_at: tuple[int, int] | None = None) -> Tensor:
    """numpy's `matmul`. `weights_at` tells which inputs `a` and `b` are, so that a constant one can be weights."""
    left, right = a.reshape([1, *a.shape]) if a.rank == 1 else a, b.reshape([*b.shape, 1]) if b.rank == 1 else b
    if weights_at and right.rank == 2 and b.is_constant:
        result = linear(node, left, weights_at[1], lambda w: _swapped(w.reshape(right.shape)))
    elif weights_at and left.rank == 2 and a.is_constant:
        result = _swapped(linear(node, _swapped(right), weights_at[0], lambda w: w.reshape(left.shape)))
    else:
        result = matmul(node.emit, left, right)
    *batch, rows, columns = result.shape
    return result.reshape([*batch, *[rows][: a.rank - 1], *[columns][: b.rank - 1]])


@operator("MatMul")
def mat_mul(node: Node) -> Tensor:
    return general_matmul(node, node[0], node[1], (0, 1))


@operator("Gemm")
def gemm(node: Node) -> Tensor:
    alpha, beta, bias = node.attribute("alpha"), node.attribute("beta"), node.optional(2)
    x = _swapped(node[0]) if node.attribute("transA") else node[0]
    arrange: Arrangement = (lambda w: w) if node.attribute("transB") else _swapped
    if alpha == 1:
        return linear(node, x, 1, arrange, bias and bias.map(lambda c: beta * c))
    result = linear(node, x, 1, arrange).map(lambda total: alpha * total)
    return combine(node.emit, lambda total, c: total + beta * c, result, bias) if bias else result


@operator("Einsum")
def einsum(node: Node) -> Tensor:
    sides = node.attribute("equation").replace(" ", "").split("->")
    operands = [node.emit.computed(x) for x in node.inputs]
    labels = [_labels(text, x.rank) for text, x in zip(sides[0].split(","), operands, strict=True)]
    extents: dict[str | int, Dim] = {}
    for names, x in zip(labels, operands, strict=True):
        for name, n in zip(names, x.shape, strict=True):
            (extents[name],) = broadcast_shape(node.emit, (n,), (extents.get(name, 1),))
    once = sorted(name for name in extents if isinstance(name, str) and sides[0].count(name) == 1)
    text = sides[1] if len(sides) > 1 else "..." + "".join(once)
    unnamed = sum(isinstance(name, int) for name in extents) if "..." in text else 0
    kept = _labels(text, len(text.replace("...", "")) + unnamed)
    order = [*kept, *(name for name in extents if name not in kept)]

    terms = Tensor.of(
        [extents[name] for name in order],
        lambda i: reduce(
            lambda a, b: a * b,
            (x.at([i[order.index(name)] for name in names]) for names, x in zip(labels, operands, strict=True)),
        ),
    )
    return node.emit.reduce("add", terms, range(len(kept), terms.rank)).reshape(terms.shape[: len(kept)])


def _labels(text: str, rank: int) -> list[str | int]:
    """A letter for each axis. Those under an ellipsis are numbered from the right, as they broadcast."""
    before, dots, after = text.partition("...")
    labels: list[str | int] = [*before, *range(len(before + after) - rank, 0 if dots else -rank - 1), *after]
    if len(labels) != rank:
        raise DeploykitError(f"{text!r} does not describe a tensor of {rank} axes")
    return labels
