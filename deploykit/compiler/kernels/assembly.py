"""Each kernel's assembly.

Assembly is the form that can be renamed for an artifact, read by `llvm-mca`, and rid of the debug sections and the
weak half-float helpers that TVM adds to every module.
"""

from collections.abc import Mapping

from deploykit import progress
from deploykit.compiler.ir.kernel import Function
from deploykit.compiler.kernels import tir
from deploykit.compiler.kernels.cache import cached
from deploykit.compiler.kernels.functions import build
from deploykit.machines import Target

_PLACEHOLDER = "deploykit_kernel"


def assemble(functions: Mapping[Function, str], target: Target) -> list[str]:
    """The functions under their symbols. The pieces can be joined into one file."""
    named = progress.track(functions.items(), "Generating kernels", len(functions))
    return [target.system.objects.kernel(_generate(f, target), _PLACEHOLDER, symbol) for f, symbol in named]


def _generate(function: Function, target: Target) -> str:
    """The cache's key is all that TVM is given, so it cannot miss a change to the code that builds kernels."""
    built, llvm = build(function, target.instructions, _PLACEHOLDER), tir.llvm_target(target)
    return cached(tir.fingerprint(built, llvm), lambda: tir.to_assembly(built, llvm))
