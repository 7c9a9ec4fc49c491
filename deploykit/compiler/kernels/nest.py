"""Loop nests: element-wise chains, copies and reductions."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager

from deploykit.compiler.emitter import neutral
from deploykit.compiler.ir.expr import Apply
from deploykit.compiler.ir.kernel import Loop, Nest, loads_in
from deploykit.compiler.kernels import tir
from deploykit.compiler.kernels.primitives import PRIMITIVES, across_lanes
from deploykit.compiler.kernels.scope import Scope, stored_as
from deploykit.compiler.kernels.tir import Array, T
from deploykit.symbolic import dims


@contextmanager
def _plain(scope: Scope, loops: Sequence[Loop]) -> Iterator[Scope]:
    with ExitStack() as frames:
        for loop in loops:
            scope = scope.at(loop.index, frames.enter_context(tir.loop(scope.index(loop.extent))))
        yield scope


def vectors(scope: Scope, loop: Loop, width: int, may_repeat: bool) -> Iterator[Scope]:
    """Yields inside each piece of code that together cover `loop`.

    Where doing an element twice is harmless, the last vector steps back to end with the data. Otherwise what is left
    goes one element at a time.
    """
    extent, left = scope.index(loop.extent), loop.extent % width
    if may_repeat and left != 0:
        count = scope.index(dims.ceil_div(loop.extent, width) * dims.least(loop.extent // width, 1))
        with tir.loop(count) as step:
            yield scope.at(loop.index, tir.once(T.min(tir.index(step * width), tir.index(extent - width))), width)
        left = loop.extent * dims.clamp(width - loop.extent, 0, 1)
    else:
        with tir.loop(scope.index(loop.extent // width)) as step:
            yield scope.at(loop.index, step * width, width)
    if left != 0:
        with tir.loop(scope.index(left)) as step:
            yield scope.at(loop.index, scope.index(loop.extent - left) + step)


def _points(scope: Scope, loops: Sequence[Loop], width: int, may_repeat: bool) -> Iterator[Scope]:
    with _plain(scope, loops[: -1 if width > 1 else None]) as inner:
        yield from vectors(inner, loops[-1], width, may_repeat) if width > 1 else [inner]


def emit_nest(scope: Scope, nest: Nest) -> None:
    targets = {store.target.buffer for store in nest.stores}
    in_place = any(read.buffer in targets for read in loads_in([store.value for store in nest.stores]))
    for point in _points(scope, nest.loops, 1 if nest.lanes_reduce else nest.width, not in_place):
        if nest.reduction:
            _reduce(point, nest, nest.reduction)
        else:
            point.store(nest.stores)


def _reduce(scope: Scope, nest: Nest, op: str) -> None:
    dtype, width = nest.stores[0].target.dtype, nest.width if nest.lanes_reduce else 1
    totals: dict[int, Array] = {}  # by their number of lanes
    for lanes in {scope.width, scope.width * width}:
        totals[lanes] = tir.registers(len(nest.stores), tir.vector(stored_as(dtype), lanes))
        for i in range(len(nest.stores)):
            tir.store(totals[lanes], i, tir.constant(+neutral(op, dtype).value, stored_as(dtype), lanes))
    for term in _points(scope, nest.reduced, width, may_repeat=op in ("min", "max")):
        for i, store in enumerate(nest.stores):
            total, value = tir.once(totals[term.width][i]), store.value
            if op == "add" and isinstance(value, Apply) and value.op == "mul" and dtype == "float32":
                total = tir.fma(*map(term.value, value.operands), total)  # type: ignore[call-arg]
            else:
                total = PRIMITIVES[op](scope.isa, total, tir.convert(term.value(value), stored_as(dtype)))
            tir.store(totals[term.width], i, total)
    for i, store in enumerate(nest.stores):
        total = tir.once(totals[scope.width][i])
        if width > 1:
            total = PRIMITIVES[op](scope.isa, total, tir.shuffle([across_lanes(op, scope.isa, totals[width][i])], [0]))
        scope.write(store.target, total)
