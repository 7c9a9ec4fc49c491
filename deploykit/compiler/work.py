"""How much a kernel call computes and reads, for the profile."""

from collections.abc import Mapping

import numpy as np

from deploykit.compiler.ir.expr import Buffer
from deploykit.compiler.ir.kernel import ROWS_PER_CHUNK, Kernel, Nest, Products, loads_in
from deploykit.symbolic.dims import Dim, ceil_div, product


def work_of(kernel: Kernel, constants: Mapping[Buffer, range]) -> tuple[Dim, Dim]:
    """Multiply-adds and bytes. A product counts its weights for each pass; a nest, each element it touches."""
    if isinstance(kernel, Products):
        multiply_adds: Dim = 0
        moved: Dim = 0
        for phase in kernel.phases:
            layout, panels = phase.layout, kernel.steps.extent * phase.panels
            multiply_adds += panels * phase.rows.extent * layout.vectors * layout.lanes * layout.depth
            passes = ceil_div(phase.rows.extent, ROWS_PER_CHUNK)
            share = (
                len(constants.get(phase.weights.buffer, ()))
                * (layout.blocks + 1)
                // (2 * layout.blocks * layout.panels)
            )
            moved += panels * passes * share
        return multiply_adds, moved
    if isinstance(kernel, Nest):
        loops = (*kernel.loops, *kernel.reduced)
        touched = (
            np.dtype(read.dtype).itemsize * product(loop.extent for loop in loops if loop.index in read.atoms)
            for read in dict.fromkeys(loads_in(kernel))
        )
        return len(kernel.stores) * product(loop.extent for loop in loops) if kernel.reduced else 0, sum(touched)
    return 0, kernel.rows * kernel.length * np.dtype(kernel.source.dtype).itemsize
