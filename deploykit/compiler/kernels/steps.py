"""The steps of a recurrence, as one loop around the code of each of its kernels."""

from collections.abc import Callable
from dataclasses import replace

from deploykit.compiler.ir.kernel import Kernel, Steps
from deploykit.compiler.kernels import tir
from deploykit.compiler.kernels.primitives import QUICK_PRIMITIVES
from deploykit.compiler.kernels.scope import KernelScope
from deploykit.formats import FORMATS


def emit_steps(emit_kernel: Callable[[KernelScope, Kernel], None], scope: KernelScope, steps: Steps) -> None:
    if any(FORMATS[product.layout.precision].quick_gates for product in steps.products):
        scope = replace(scope, primitives=QUICK_PRIMITIVES)
    with tir.loop(scope.index(steps.loop.extent)) as step:
        for kernel in steps.kernels:
            emit_kernel(scope.at(steps.loop.index, step), kernel)
