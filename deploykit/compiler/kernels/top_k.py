"""TopK, by insertion into the sorted results. Most elements fail the first comparison, so a small k is nearly free."""

from deploykit.compiler.ir.kernel import TopK
from deploykit.compiler.kernels import tir
from deploykit.compiler.kernels.scope import KernelScope
from deploykit.compiler.kernels.tir import Value


def emit_top_k(scope: KernelScope, kernel: TopK) -> None:
    places = (kernel.source, kernel.values, kernel.positions)
    source, values, positions = (scope.arrays[place.buffer] for place in places)
    length, k = (tir.index(scope.index(size)) for size in (kernel.length, kernel.k))
    slot = tir.registers(1, tir.index_type())
    with tir.loop(scope.index(kernel.rows)) as row:
        first, best, where = (scope.index(p.offset) + row * n for p, n in zip(places, (length, k, k), strict=True))

        def put(value: Value, position: Value) -> None:
            with tir.when(slot[0] < k):
                tir.store(values, best + slot[0], value)
                tir.store(positions, where + slot[0], tir.convert(tir.index(position), "int64"))

        with tir.loop(length) as position:
            value = tir.once(source[first + position])
            tir.store(slot, 0, tir.minimum(position, k))
            above = values[best + slot[0] - 1]
            with tir.loop_while(tir.and_then(slot[0] > 0, value > above if kernel.largest else value < above)):
                put(above, positions[where + slot[0] - 1])
                tir.store(slot, 0, slot[0] - 1)
            put(value, position)
