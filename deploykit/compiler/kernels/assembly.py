"""Each kernel's assembly.

Assembly is the form that can be renamed for an artifact, read by `llvm-mca`, and rid of the debug sections and the
weak half-float helpers that TVM adds to every module.
"""

from collections.abc import Mapping
from dataclasses import replace
from functools import lru_cache

from deploykit.compiler.ir.kernel import Function, leaves
from deploykit.compiler.kernels import tir
from deploykit.compiler.kernels.cache import cached
from deploykit.compiler.kernels.functions import build
from deploykit.formats import PanelLayout, format_for
from deploykit.machines import Isa, Target
from deploykit.support import progress

_PLACEHOLDER = "deploykit_kernel"


def assemble(functions: Mapping[Function, str], target: Target, faster: Isa | None = None) -> list[str]:
    """The functions under their symbols. The pieces can be joined into one file.

    With `faster`, they take its dot product, and still read weights that are packed for the target's own.
    """
    isa = replace(target.instructions, faster=faster)
    tuned = target.with_isa(faster) if faster else target
    named = progress.track(functions.items(), "Generating kernels", len(functions))
    return [target.system.objects.kernel(generate(f, isa, tuned), _PLACEHOLDER, symbol) for f, symbol in named]


def gains_from(function: Function, isa: Isa, faster: Isa) -> bool:
    layouts = (leaf for leaf in leaves(function.kernel, (PanelLayout,)) if isinstance(leaf, PanelLayout))
    return any(format_for(layout, isa).on(faster) for layout in layouts)


@lru_cache(maxsize=512)  # the quantizer's trials share most of their kernels
def generate(function: Function, isa: Isa, target: Target) -> str:
    """The key on disk is all that TVM is given, so it cannot miss a change to the code that builds kernels."""
    built, llvm = build(function, isa, _PLACEHOLDER), tir.llvm_target(target)
    return isa.amend_assembly(cached(tir.fingerprint(built, llvm), lambda: tir.to_assembly(built, llvm)))
