"""Expressions and indices as TIR, one vector at a time."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import reduce

from deploykit.compiler.ir.expr import Apply, Buffer, Const, Expr, Guard, Index, Load, Lookup
from deploykit.compiler.ir.kernel import Store
from deploykit.compiler.kernels import tir
from deploykit.compiler.kernels.elementary import extreme
from deploykit.compiler.kernels.primitives import PRIMITIVES, cast, widened
from deploykit.compiler.kernels.tir import Array, Value
from deploykit.machines import Isa
from deploykit.symbolic import dims
from deploykit.symbolic.dims import Atom, Dim, Least, Quotient, Symbol


def stored_as(dtype: str) -> str:
    return "uint8" if dtype == "bool" else dtype


@dataclass(frozen=True)
class KernelScope:
    """What each symbol stands for at one point of a kernel. `lane` counts up across a vector of `width`."""

    isa: Isa
    arrays: Mapping[Buffer, Array]
    symbols: Mapping[Atom, Value]
    primitives: Mapping[str, Callable[..., Value]] = field(default_factory=lambda: PRIMITIVES)
    lane: Symbol | None = None
    width: int = 1
    known: dict[Expr, Value] = field(default_factory=dict)

    def at(self, symbol: Symbol, value: Value, width: int = 1) -> KernelScope:
        inner = replace(self, symbols={**self.symbols, symbol: tir.index(value)}, known={})
        return inner if width == 1 else replace(inner, lane=symbol, width=width)

    @property
    def first_lane(self) -> KernelScope:
        return self if self.lane is None else replace(self, lane=None, width=1, known={})

    def index(self, dim: Dim) -> Value:
        """A Python int if it is one, and a vector only if it differs from lane to lane."""
        if isinstance(dim, int):
            return dim
        if self.lane is not None and self.lane not in dim.atoms:
            return self.first_lane.index(dim)
        match dim:
            case Symbol():
                return tir.run(self.symbols[dim], self.width if dim == self.lane else 1)
            case Lookup():
                return tir.convert(self.value(dim.value), tir.index_type())
            case Least():
                return tir.minimum(*(tir.index(self.index(part)) for part in dim.parts))
            case Quotient():
                a, b = (tir.once(tir.splat(tir.index(self.index(x)), self.width)) for x in (dim.dividend, dim.divisor))
                b = b if dims.low(dim.divisor) > 0 else tir.maximum(b, tir.like(b, 1))
                return tir.divide(a if dims.low(dim.dividend) >= 0 else tir.select(a < 0, a - b + 1, a), b)
        return reduce(
            lambda a, b: a + b,
            (math.prod(map(self.index, atoms), start=tir.index(c)) for atoms, c in dim.terms.items()),
        )

    def _elements(self, offset: Dim) -> Value:
        stride = 0 if self.lane is None else dims.stride(offset, self.lane)
        if stride is None:
            return self.index(offset)
        return tir.run(self.first_lane.index(offset), 1 if stride == 0 else self.width, self.first_lane.index(stride))

    def value(self, x: Expr) -> Value:
        if isinstance(x, Const):
            return tir.constant(x.value, x.dtype, self.width)
        if x not in self.known:
            self.known[x] = tir.once(tir.splat(self._computed(x), self.width))
        return self.known[x]

    def _computed(self, x: Expr) -> Value:
        match x:
            case Index():
                return tir.convert(tir.index(self.index(x.dim)), x.dtype)
            case Load() if self.lane is not None and dims.stride(x.offset, self.lane) == -1:
                forwards = self.arrays[x.buffer][
                    tir.run(self.first_lane.index(x.offset - (self.width - 1)), self.width)
                ]
                return tir.convert(tir.shuffle([tir.once(forwards)], range(self.width)[::-1]), x.dtype)
            case Load():
                return tir.convert(self.arrays[x.buffer][self._elements(x.offset)], x.dtype)
            case Guard():
                return self._guarded(x)
            case Apply(op="cast", operands=(halves,)) if halves.dtype == "float16" and self.isa.widen_halves:
                return cast(widened(self._computed(halves)), x.dtype)
            case Apply(op="cast", operands=(Index(dim=dim),), dtype="int32") if dim == self.lane:
                # Narrowing a whole vector of indices would take many shuffles.
                first = tir.splat(tir.convert(self.first_lane.index(dim), x.dtype), self.width)
                return first + tir.convert(tir.run(0, self.width), x.dtype)
            case Apply(op="cast"):
                return cast(self.value(x.operands[0]), x.dtype)
            case Apply(op="mul") if arguments := self._gated_tanh(x):
                return self.primitives["gated_tanh"](self.isa, *map(self.value, arguments))
            case Apply(op="add", operands=(a, b), dtype="float32") if any(map(self._is_product, (a, b))):
                term, other = (a, b) if self._is_product(a) else (b, a)
                return tir.fma(*map(self.value, (*term.operands, other)))
            case Apply(op="min" | "max", operands=(other, Const() as bound)) if not math.isnan(bound.value):
                return extreme(x.op, self.isa, self.value(bound), self.value(other), a_is_number=True)
            case Apply():
                return self.primitives[x.op](self.isa, *map(self.value, x.operands))
        raise TypeError(f"{x} has no value here")

    def _is_product(self, x: Expr) -> bool:
        return isinstance(x, Apply) and x.op == "mul" and not self._gated_tanh(x)

    def _gated_tanh(self, product: Apply) -> tuple[Expr, ...]:
        """The arguments of a gate and of a tanh, if those are the factors and have a division to share."""
        arguments = {x.op: x.operands for x in product.operands if isinstance(x, Apply)}
        divides = product.dtype == "float32" and not self.isa.fixed_point
        return arguments["gate"] + arguments["tanh"] if divides and arguments.keys() == {"gate", "tanh"} else ()

    def _guarded(self, x: Guard) -> Value:
        tests = [tir.index(self.index(margin)) >= 0 for margin in x.indices]
        if not x.loads() or any(tir.lanes_of(test) > 1 for test in tests):
            inside = reduce(tir.logical_and, (tir.splat(test, self.width) for test in tests))
            return tir.select(inside, *map(self.value, x.operands))
        result = tir.registers(1, tir.vector(stored_as(x.dtype), self.width))
        with tir.branches(reduce(tir.logical_and, tests)) as branches:
            for side, branch in zip(x.operands, branches, strict=True):
                with branch():
                    value = replace(self, known=dict(self.known)).value(side)
                    tir.store(result, 0, tir.convert(value, stored_as(x.dtype)))
        return tir.convert(result[0], x.dtype)

    def write(self, target: Load, value: Value) -> None:
        tir.store(
            self.arrays[target.buffer], self._elements(target.offset), tir.convert(value, stored_as(target.dtype))
        )

    def store(self, stores: Sequence[Store]) -> None:
        """Every value is computed before any is written."""
        for target, value in [(store.target, self.value(store.value)) for store in stores]:
            self.write(target, value)


def store_side_by_side(scopes: Sequence[KernelScope], stores: Sequence[Store]) -> None:
    """Each scope's stores, with their arithmetic done once, on vectors that hold all the scopes' lanes."""
    width = scopes[0].width
    wide = replace(scopes[0], width=width * len(scopes), known={})

    def gather(x: Expr) -> None:
        if isinstance(x, Apply) and x not in scopes[0].known:
            for operand in x.operands:
                gather(operand)
        elif not isinstance(x, Const) and x not in wide.known:
            wide.known[x] = tir.once(tir.joined([scope.value(x) for scope in scopes]))

    for store in stores:
        gather(store.value)
    for target, value in [(store.target, wide.value(store.value)) for store in stores]:
        for place, scope in enumerate(scopes):
            scope.write(target, tir.shuffle([value], range(place * width, (place + 1) * width)))
