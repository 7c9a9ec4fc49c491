"""Matrix products: by constant weights through the tuned kernel, and between activations as tiled reductions."""

from collections.abc import Callable, Sequence
from functools import reduce

import numpy as np

from deploykit.compiler.emitter import Emitter
from deploykit.compiler.ir.expr import Expr
from deploykit.compiler.ir.tensor import LazyTensor, Shape
from deploykit.compiler.ops.elementwise import broadcast_shape, combine
from deploykit.compiler.ops.product import multiply, numbered
from deploykit.compiler.walk import Node, operator
from deploykit.errors import DeploykitError
from deploykit.formats import Matrix
from deploykit.symbolic import dims
from deploykit.symbolic.dims import Dim, high, product

WIDEST_VECTOR, MOST_SEPARATE_GROUPS = 16, 64
Arrangement = Callable[[LazyTensor], LazyTensor]
Labels = list[str | int]  # of axes, as in `Einsum`


def matrix_of(node: Node, position: int, arrange: Arrangement, bias: np.ndarray | float = 0) -> Matrix | None:
    """Input `position`, which `arrange` makes `[gates, units, depth]`, if it is constant."""
    if (weight := node.weight(position)) is None:
        return None
    positions = arrange(numbered(weight.values.shape)).numpy() - 1
    return Matrix(node.emit.node, position, weight, positions, np.broadcast_to(np.float32(bias), positions.shape[:2]))


def grouped_matrices(node: Node, position: int, arrange: Arrangement, bias: np.ndarray | float = 0) -> list[Matrix]:
    """Input `position`, which `arrange` makes `[groups, units, taps, inputs]`, as a matrix for each run of groups.

    There are none if it is not constant, or has too many groups for a kernel call each.
    """
    if (weight := node.weight(position)) is None:
        return []
    positions = arrange(numbered(weight.values.shape)).numpy() - 1
    groups, units, taps, inputs = positions.shape
    # Narrow groups share one vector, in a block-diagonal matrix whose zeros cost nothing.
    together = max(n for n in range(1, groups + 1) if groups % n == 0 and (n == 1 or n * units <= WIDEST_VECTOR))
    if (count := groups // together) > MOST_SEPARATE_GROUPS:
        return []
    diagonal = np.eye(together, dtype=bool).reshape(together, 1, 1, together, 1)
    blocks = np.where(diagonal, positions.reshape(count, together, units, taps, 1, inputs), -1)
    biases = np.broadcast_to(np.float32(bias), groups * units).reshape(count, 1, -1)
    pairs = zip(blocks.reshape(count, 1, together * units, -1), biases, strict=True)
    return [Matrix(node.emit.node, position, weight, own, own_bias) for own, own_bias in pairs]


def linear(
    node: Node, x: LazyTensor, position: int, arrange: Arrangement, bias: LazyTensor | None = None
) -> LazyTensor:
    """`x` of `[..., depth]` times input `position`, which `arrange` makes `[units, depth]`, plus `bias`."""
    weights = arrange(node[position])
    units, depth = weights.shape
    x = node.emit.fitted(x, [*x.shape[:-1], depth])
    fused = bias is not None and bias.is_constant and bias.size == product(bias.shape[-1:]) and bias.size in (1, units)
    offsets = bias.numpy().ravel() if bias and fused else 0
    matrix = matrix_of(node, position, lambda w: arrange(w).reshape([1, units, depth]), offsets)
    rows = product(x.shape[:-1])
    if matrix is None or x.size == 0:
        result, fused = matmul(node.emit, x.reshape([rows, depth]), weights.transpose([1, 0])), False
    else:
        result = multiply(node.emit, [matrix], x.reshape([rows, 1, depth]))
    result = result.reshape([*x.shape[:-1], units])
    return combine(node.emit, lambda a, b: a + b, result, bias) if bias and not fused else result


def contraction(node: Node, labels: Sequence[Labels], wanted: Labels) -> LazyTensor | None:
    """The node's two inputs, summed over the axes that `wanted` lacks, if one is a layer's weights.

    An axis of the result is a group if both inputs have it, a unit if only the weights do, and otherwise a row.
    """
    position = int(node[1].is_constant)
    x, weights, x_labels, w_labels = node[1 - position], node[position], labels[1 - position], labels[position]
    if any(len(set(each)) < len(each) for each in (*labels, wanted)) or not weights.is_constant or x.size == 0:
        return None
    # An axis of one element is as good as none.
    x_sizes, w_sizes = (
        {label: n for label, n in zip(names, tensor.shape, strict=True) if n != 1}
        for names, tensor in ((x_labels, x), (w_labels, weights))
    )
    groups = [label for label in x_sizes if label in w_sizes and label in wanted]
    depth = [label for label in x_sizes if label in w_sizes and label not in wanted]
    rows = [label for label in x_sizes if label not in w_sizes]
    units = [label for label in w_sizes if label not in x_sizes]
    if not depth or not {*rows, *units} <= set(wanted):
        return None
    sizes = x_sizes | w_sizes

    def grouped(tensor: LazyTensor, names: Labels, *parts: Labels) -> LazyTensor:
        """With one axis for each of `parts`."""
        order = [label for part in parts for label in part]
        spread = LazyTensor.of([sizes[label] for label in order], lambda i: tensor.at(_picked(i, order, names)))
        return spread.reshape([product(sizes[label] for label in part) for part in parts])

    matrices = grouped_matrices(node, position, lambda w: grouped(w, w_labels, groups, units, [], depth))
    if not matrices:
        return None
    for label in (*groups, *depth):
        node.emit.same(x_sizes[label], w_sizes[label])
    x = grouped(x, x_labels, rows, groups, depth)
    result = multiply(node.emit, matrices, x.reshape([x.shape[0], len(matrices), matrices[0].positions.shape[-1]]))
    order = [*rows, *groups, *units]
    result = result.reshape([sizes[label] for label in order])
    return LazyTensor.of([sizes.get(label, 1) for label in wanted], lambda i: result.at(_picked(i, wanted, order)))


def _picked(index: Shape, labels: Labels, wanted: Labels) -> list[Dim]:
    return [index[labels.index(label)] if label in labels else 0 for label in wanted]


def matmul(emit: Emitter, a: LazyTensor, b: LazyTensor) -> LazyTensor:
    """Both have two axes or more."""
    batch, depth = broadcast_shape(emit, a.shape[:-2], b.shape[:-2]), emit.same(a.shape[-1], b.shape[-2])
    rows, columns = a.shape[-2], b.shape[-1]
    a, b = (emit.computed(a) if columns != 1 else a), (emit.computed(b) if rows != 1 else b)
    if high(rows) >= 8 and high(columns) >= 4:  # enough rows to pay for laying `b` out in whole vectors
        b = emit.dense(b.pad_axis(-1, dims.ceil_div(columns, emit.lanes) * emit.lanes))
    terms = LazyTensor.of(
        [*batch, rows, b.shape[-1], depth],
        lambda i: a.broadcast_at([*i[:-2], i[-1]]) * b.broadcast_at([*i[:-3], i[-1], i[-2]]),
    )
    return emit.reduce("add", terms, [terms.rank - 1]).pick(terms.rank - 1, 0).slice(terms.rank - 2, 0, columns)


def _swapped(x: LazyTensor) -> LazyTensor:
    return x.move_axis(-1, -2)


def general_matmul(node: Node, a: LazyTensor, b: LazyTensor, weights_at: tuple[int, int] | None = None) -> LazyTensor:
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
def mat_mul(node: Node) -> LazyTensor:
    a, b = node[0], node[1]
    if min(a.rank, b.rank) >= 2 and any(x.is_constant and x.rank > 2 for x in (a, b)):  # a stack of matrices
        labels = [_labels("...ik", a.rank), _labels("...kj", b.rank)]
        if result := contraction(node, labels, _labels("...ij", max(a.rank, b.rank))):
            return result
    return general_matmul(node, a, b, (0, 1))


@operator("Gemm")
def gemm(node: Node) -> LazyTensor:
    alpha, beta, bias = node.attribute("alpha"), node.attribute("beta"), node.optional(2)
    x = _swapped(node[0]) if node.attribute("transA") else node[0]
    arrange: Arrangement = (lambda w: w) if node.attribute("transB") else _swapped
    if alpha == 1:
        return linear(node, x, 1, arrange, bias and bias.map(lambda c: beta * c))
    result = linear(node, x, 1, arrange).map(lambda total: alpha * total)
    return combine(node.emit, lambda total, c: total + beta * c, result, bias) if bias else result


@operator("Einsum")
def einsum(node: Node) -> LazyTensor:
    given, arrow, text = node.attribute("equation").replace(" ", "").partition("->")
    labels = [_labels(each, x.rank) for each, x in zip(given.split(","), node.inputs, strict=True)]
    names = list(dict.fromkeys(label for each in labels for label in each))
    if not arrow:
        text = "..." + "".join(sorted(name for name in names if isinstance(name, str) and given.count(name) == 1))
    unnamed = sum(isinstance(name, int) for name in names) if "..." in text else 0
    wanted = _labels(text, len(text.replace("...", "")) + unnamed)
    if unknown := [label for label in wanted if label not in names]:
        raise DeploykitError(f"no input has the axis {unknown[0]!r} of its result")
    if len(labels) == 2 and (result := contraction(node, labels, wanted)):
        return result

    operands = [node.emit.computed(x) for x in node.inputs]
    extents: dict[str | int, Dim] = {}
    for own, x in zip(labels, operands, strict=True):
        for name, n in zip(own, x.shape, strict=True):
            (extents[name],) = broadcast_shape(node.emit, (n,), (extents.get(name, 1),))
    order = [*wanted, *(name for name in names if name not in wanted)]

    def term(index: Shape) -> Expr:
        factors = (x.at(_picked(index, order, own)) for own, x in zip(labels, operands, strict=True))
        return reduce(lambda a, b: a * b, factors)

    terms = LazyTensor.of([extents[name] for name in order], term)
    return node.emit.reduce("add", terms, range(len(wanted), terms.rank)).reshape(terms.shape[: len(wanted)])


def _labels(text: str, rank: int) -> Labels:
    """A letter for each axis. Those under an ellipsis are numbered from the right, as they broadcast."""
    before, dots, after = text.partition("...")
    labels: Labels = [*before, *range(len(before + after) - rank, 0 if dots else -rank - 1), *after]
    if len(labels) != rank:
        raise DeploykitError(f"{text!r} does not describe a tensor of {rank} axes")
    return labels
