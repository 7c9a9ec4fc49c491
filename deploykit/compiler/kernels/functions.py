"""A kernel as a TIR function whose arguments are plain pointers and integers."""

from collections.abc import Callable
from typing import Any

from deploykit.compiler.ir.kernel import Function, Nest, Products, TopK
from deploykit.compiler.kernels import tir
from deploykit.compiler.kernels.nest import emit_nest
from deploykit.compiler.kernels.products import emit_products
from deploykit.compiler.kernels.scope import Scope, stored_as
from deploykit.compiler.kernels.tir import IRBuilder, PrimFunc, T
from deploykit.compiler.kernels.top_k import emit_top_k
from deploykit.machines import Isa

EMITTERS: dict[type, Callable[[Scope, Any], None]] = {Nest: emit_nest, Products: emit_products, TopK: emit_top_k}


def build(function: Function, isa: Isa, name: str) -> PrimFunc:
    with tir.indices_of(isa.architecture.index_type), IRBuilder() as builder, T.prim_func(s_tir=True):
        T.func_attr({"global_symbol": name, "tirx.noalias": True})
        pointers = {b: tir.pointer_argument(f"p{i}", stored_as(b.dtype)) for i, b in enumerate(function.pointers)}
        scalars = {symbol: tir.scalar_argument(f"n{i}") for i, symbol in enumerate(function.scalars)}
        arrays = {buffer: tir.array_at(pointer, stored_as(buffer.dtype)) for buffer, pointer in pointers.items()}
        EMITTERS[type(function.kernel)](Scope(isa, arrays, scalars), function.kernel)  # type: ignore[arg-type]
    return builder.get()
