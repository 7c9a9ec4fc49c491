"""A kernel as C99, for a compiler that deploykit does not know.

TVM's C generator prints what it is given: it takes no vectors, rounds floats to seven digits, and leaves signed
overflow and casts of pointers as they are. So the kernel is first rewritten as scalar TIR whose spelling C defines.
What C has no operator for becomes a call of a small function, which the target's system puts before the kernels.
"""

import math
import re
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from functools import reduce
from itertools import pairwise
from typing import Any

import numpy as np

from deploykit.compiler.ir.kernel import Function
from deploykit.compiler.kernels.functions import build
from deploykit.compiler.kernels.tir import Array, PrimFunc, Value, element_of, lanes_of
from deploykit.machines import Target
from deploykit.support import progress
from deploykit.support.isolation import without_importing

with without_importing("torch"):
    import tvm
    from tvm import tirx

Statement = Any
_C_TYPES = {"float32": "float", "float64": "double"}
_WRAPPING = (tirx.Add, tirx.Sub, tirx.Mul, tirx.LShift)
_TESTS = (tirx.EQ, tirx.NE, tirx.LT, tirx.LE, tirx.GT, tirx.GE, tirx.And, tirx.Or)
_OPERATORS = (*_WRAPPING, tirx.Div, tirx.Mod, tirx.RShift, tirx.BitwiseAnd, tirx.BitwiseOr, tirx.BitwiseXor)
# LLVM's intrinsics that have the name and the meaning of a function in math.h.
_IN_MATH_H = {
    *("fabs", "copysign", "sqrt", "fma", "rint", "floor", "ceil"),
    *("sin", "cos", "tan", "asin", "acos", "sinh", "cosh"),
}


def write_c(functions: Mapping[Function, str], target: Target) -> list[str]:
    """The functions under their symbols, as `assemble` gives them in assembly."""
    named = progress.track(functions.items(), "Generating kernels", len(functions))
    return [_definition(build(function, target.instructions, symbol)) for function, symbol in named]


def _definition(function: PrimFunc) -> str:
    """Without TVM's headers and declarations. Its pointers are `void *`."""
    name, target = function.attrs["global_symbol"], tvm.target.Target("c")
    scalar = _Scalarizer(function).function().with_attr({"global_symbol": name, "target": target})
    source = tvm.get_global_func("target.build.c")(tvm.IRModule({name: scalar}), target).inspect_source()
    definition = re.sub(r" *#pragma .*\n", "", source[source.rindex(f"void {name}(") :])
    return definition.replace("()", "").rstrip() + "\n\n"  # see `_literal`


def _literal(text: str, dtype: str) -> Value:
    """TVM prints a function's name as it is, and no real call lacks arguments."""
    return tirx.call_pure_extern(dtype, text)


def _constant(value: float, dtype: str) -> Value:
    if dtype not in _C_TYPES:
        if abs(value) < 2**31:
            return tirx.const(value, dtype)
        return _literal(f"({dtype}_t){int(value) % 2 ** _bits(dtype):#x}u", dtype)
    if not math.isfinite(value := float(np.array(value, dtype))):
        size = f"({_C_TYPES[dtype]}){'NAN' if math.isnan(value) else 'INFINITY'}"
    else:
        digits, exponent = abs(value).hex().split("p")
        size = f"{digits.rstrip('0')}p{exponent}{'f' * (dtype == 'float32')}"
    return _literal(f"-{size}" if math.copysign(1, value) < 0 else size, dtype)


def _bits(dtype: str) -> int:
    return 8 * np.dtype(dtype).itemsize


def _helper(verb: str, dtype: str, *operands: Value, result: str | None = None) -> Value:
    return tirx.call_extern(result or dtype, f"dk_{verb}_{_C_TYPES.get(dtype, f'{dtype}_t')}", *operands)


def _math(name: str, *operands: Value) -> Value:
    dtype = element_of(operands[0])
    return tirx.call_pure_extern(dtype, name + "f" * (dtype == "float32"), *operands)


def _cast(x: Value, dtype: str) -> Value:
    if isinstance(x, tirx.Cast) and element_of(x.value) == dtype == f"u{element_of(x)}":
        return x.value  # a chain of arithmetic stays unsigned
    return x if element_of(x) == dtype else tirx.Cast(dtype, x)


def _operator(kind: type, a: Value, b: Value) -> Value:
    """Integers wrap, as in the other targets' code."""
    dtype = element_of(a)
    if dtype in _C_TYPES:
        return _math("fmod", a, b) if kind is tirx.Mod else kind(a, b)
    if kind in (tirx.LShift, tirx.RShift) and not (isinstance(b, tirx.IntImm) and 0 <= b.value < _bits(dtype)):
        b = tirx.BitwiseAnd(b, tirx.const(_bits(dtype) - 1, dtype))
    # C would widen a short integer to a signed one.
    wide = f"{'u' * (kind in _WRAPPING or dtype[0] == 'u')}int{max(_bits(dtype), 32)}"
    return _cast(kind(_cast(a, wide), _cast(b, wide)), dtype)


def _with_bits(parts: Sequence[Value], dtype: str) -> list[Value]:
    """The same bytes, lowest first, as values of another type."""
    own = element_of(parts[0])
    have, want = _bits(own), _bits(dtype)
    wide = f"uint{max(have, want, 32)}"
    words = [_helper("bits_of", own, x, result=f"uint{have}") if own in _C_TYPES else x for x in parts]
    words = [_cast(_cast(x, f"uint{have}"), wide) for x in words]

    def shifted(kind: type, x: Value, count: int) -> Value:
        return kind(x, tirx.const(count, wide)) if count else x

    if want <= have:
        words = [shifted(tirx.RShift, x, count) for x in words for count in range(0, have, want)]
    else:
        words = [shifted(tirx.LShift, x, place * have % want) for place, x in enumerate(words)]
        words = [reduce(tirx.BitwiseOr, words[i : i + want // have]) for i in range(0, len(words), want // have)]
    return [_helper("bits_to", dtype, x) if dtype in _C_TYPES else _cast(x, dtype) for x in words]


def _intrinsic(name: str, dtype: str, *operands: Value) -> Value:
    match name:
        case "fmuladd":
            return tirx.Add(tirx.Mul(*operands[:2]), operands[2])
        case "arithmetic.fence":
            return _helper("fenced", dtype, *operands)
        case "fptosi.sat" | "fptoui.sat":
            return _helper(f"saturate_{_C_TYPES[element_of(operands[0])]}_to", dtype, *operands)
        case _ if name in _IN_MATH_H:
            return _math(name, *operands)
    raise NotImplementedError(f"C has no form of llvm.{name}")


def _is_call(x: Value, name: str) -> bool:
    return isinstance(x, tvm.ir.Call) and x.op.name.partition(".")[2] == name


def _flat(body: Statement) -> list[Statement]:
    return [each for part in body.seq for each in _flat(part)] if isinstance(body, tirx.SeqStmt) else [body]


def _stores(body: Statement) -> Iterator[Array]:
    """The array of each store."""
    for statement in _flat(body):
        if isinstance(statement, tirx.BufferStore):
            yield statement.buffer
        for part in ("body", "then_case", "else_case"):
            if (inner := getattr(statement, part, None)) is not None:
                yield from _stores(inner)


def _sequence(statements: Sequence[Statement]) -> Statement:
    """Without the values that nothing reads, such as a vector's padding, which compilers warn of."""
    kept, read = [], set()
    for statement in reversed(statements):
        if not isinstance(statement, tirx.Bind) or statement.var in read:
            kept.append(statement)
            read.update(tirx.analysis.undefined_vars(statement))
    return tirx.SeqStmt(kept[::-1]) if len(kept) > 1 else kept[0] if kept else tirx.Evaluate(0)


class _Scalarizer:
    def __init__(self, function: PrimFunc) -> None:
        self.source, self.store_counts = function, Counter(_stores(function.body))
        void = tvm.ir.PointerType(tvm.ir.PrimType("void"))
        self.pointers = {p: tirx.Var(p.name, void) for p in function.params if isinstance(p.ty, tvm.ir.PointerType)}
        self.memory: dict[Array, Value] = {}  # each argument's pointer
        self.values: dict[Array, list[Value]] = {}  # the lanes of each register that is written once
        self.variables: dict[Array, Array] = {}  # every other register, as an array of scalars

    def function(self) -> PrimFunc:
        parameters = [self.pointers.get(p, p) for p in self.source.params]
        body = self.block(self.source.body)
        used = set(tirx.analysis.undefined_vars(body))
        unused = [tirx.Evaluate(tirx.call_extern("void", "(void)", p)) for p in parameters if p not in used]
        return tirx.PrimFunc(parameters, _sequence([*unused, body]))

    # Statements

    def block(self, body: Statement) -> Statement:
        made: list[Statement] = []
        for statement, following in pairwise([*_flat(body), None]):
            if isinstance(statement, tirx.AllocBuffer):
                made += self.declare(statement.buffer, following)
            else:
                made += self.statement(statement)
        return _sequence(made)

    def declare(self, register: Array, following: Statement) -> list[Statement]:
        count, dtype = int(register.shape[0]), register.dtype
        is_set_here = isinstance(following, tirx.BufferStore) and following.buffer.same_as(register)
        if count == 1 and is_set_here and self.store_counts[register] == 1:
            return []
        element = str(dtype).partition("x")[0]
        scalars = count * tvm.DataType(str(dtype)).lanes
        self.variables[register] = array = tirx.decl_buffer((scalars,), element, "r", scope="global", layout=None)
        return [tirx.AllocBuffer(array)]

    def statement(self, s: Statement) -> list[Statement]:
        match s:
            case tirx.DeclBuffer():
                self.memory[s.buffer] = self.pointers[s.data]
                return []
            case tirx.Evaluate():  # a hint for LLVM
                return []
            case tirx.BufferStore():
                return self.store(s.buffer, s.indices[0], s.value)
            case tirx.For():
                return [tirx.For(s.loop_var, s.min, *self.lanes(s.extent, is_index=True), s.kind, self.block(s.body))]
            case tirx.While():
                return [tirx.While(*self.lanes(s.condition), self.block(s.body))]
            case tirx.IfThenElse():
                otherwise = None if s.else_case is None else self.block(s.else_case)
                return [tirx.IfThenElse(*self.lanes(s.condition), self.block(s.then_case), otherwise)]
        raise NotImplementedError(f"C has no form of {type(s).__name__}")

    def store(self, array: Array, index: Value, value: Value) -> list[Statement]:
        if array in self.memory and _is_call(value, "reinterpret") and _is_run(index):
            value = value.args[0]
        made: list[Statement] = []
        lanes = self.lanes(value)
        is_value = array not in self.memory and array not in self.variables
        if is_value or len(lanes) > 1:  # every lane is computed before any is written
            names = [x if isinstance(x, tirx.Var) else tirx.Var("t", x.ty) for x in lanes]
            made += [tirx.Bind(name, x) for name, x in zip(names, lanes, strict=True) if name is not x]
            lanes = names
        if is_value:
            self.values[array] = lanes
        elif array in self.variables:
            places = zip(lanes, self.places(array, index), strict=True)
            made += [tirx.BufferStore(self.variables[array], x, [place]) for x, place in places]
        else:
            dtype = element_of(value)
            for x, offset in zip(lanes, self.offsets(array, index, dtype, len(lanes)), strict=True):
                made.append(tirx.Evaluate(_helper("store", dtype, self.memory[array], offset, x, result="void")))
        return made

    # Expressions

    def places(self, register: Array, index: Value) -> list[Value]:
        width = tvm.DataType(str(register.dtype)).lanes
        return [first * width + lane for first in self.lanes(index, is_index=True) for lane in range(width)]

    def offsets(self, array: Array, index: Value, dtype: str, count: int) -> list[Value]:
        """In bytes, of `count` values. They may have another type than the array if they lie one after another."""
        size = _bits(str(array.dtype)) // 8
        if not _is_run(index):
            return [each * size for each in self.lanes(index, is_index=True)]
        (first,) = self.lanes(index.base if lanes_of(index) > 1 else index, is_index=True)
        return [first * size + place * _bits(dtype) // 8 for place in range(count)]

    def load(self, x: Value, dtype: str, count: int) -> list[Value]:
        offsets = self.offsets(x.source, x.indices[0], dtype, count)
        return [_helper("load", dtype, self.memory[x.source], offset) for offset in offsets]

    def lanes(self, x: Value, is_index: bool = False) -> list[Value]:
        """An index cannot overflow, so its arithmetic stays signed, which lets compilers step pointers."""
        dtype, kind = element_of(x), type(x)

        def each(*operands: Value) -> Iterator[tuple[Value, ...]]:
            return zip(*(self.lanes(operand, is_index) for operand in operands), strict=True)

        match x:
            case tirx.Var():
                return [x]
            case tirx.IntImm() | tirx.FloatImm():
                return [_constant(x.value, dtype)]
            case tvm.ir.TensorLoad() if x.source in self.values:
                return self.values[x.source]
            case tvm.ir.TensorLoad() if x.source in self.variables:
                return [self.variables[x.source][place] for place in self.places(x.source, x.indices[0])]
            case tvm.ir.TensorLoad():
                return self.load(x, dtype, lanes_of(x))
            case tirx.Broadcast():
                return self.lanes(x.value, is_index) * lanes_of(x)
            case tirx.Ramp():
                ((first, stride),) = each(x.base, x.stride)
                return [first + stride * lane for lane in range(lanes_of(x))]
            case tirx.Shuffle():
                joined = [lane for vector in x.vectors for lane in self.lanes(vector, is_index)]
                return [joined[int(place)] for place in x.indices]
            case tirx.Cast():
                return [_cast(lane, dtype) for lane in self.lanes(x.value)]
            case tirx.Select():
                return [tirx.Select(*operands) for operands in each(x.condition, x.true_value, x.false_value)]
            case tirx.Not():
                return [tirx.Not(lane) for lane in self.lanes(x.a)]
            case tirx.BitwiseNot():
                return [_operator(tirx.Sub, _cast(tirx.const(-1, "int32"), dtype), lane) for lane in self.lanes(x.a)]
            case tirx.Min() | tirx.Max():
                return [_helper(kind.__name__.lower(), dtype, *operands) for operands in each(x.a, x.b)]
            case _ if kind in _TESTS or (is_index and kind in (tirx.Add, tirx.Sub, tirx.Mul)):
                return [kind(*operands) for operands in each(x.a, x.b)]
            case _ if kind in _OPERATORS:
                return [_operator(kind, *operands) for operands in each(x.a, x.b)]
            case tvm.ir.Call():
                return self.call(x)
        raise NotImplementedError(f"C has no form of {kind.__name__}")

    def call(self, x: Value) -> list[Value]:
        dtype, (first, *others) = element_of(x), x.args

        def each(operands: Sequence[Value]) -> Iterator[tuple[Value, ...]]:
            return zip(*map(self.lanes, operands), strict=True)

        match x.op.name.partition(".")[2]:
            case "reinterpret":
                while _is_call(first, "reinterpret"):
                    (first,) = first.args
                if isinstance(first, tvm.ir.TensorLoad) and first.source in self.memory and _is_run(first.indices[0]):
                    return self.load(first, dtype, lanes_of(x))
                return _with_bits(self.lanes(first), dtype)
            case "isnan":
                return [tirx.NE(lane, lane) for lane in self.lanes(first)]
            case "if_then_else":  # C computes only the side that it takes
                return [tirx.Select(*operands) for operands in each(x.args)]
            case "call_pure_extern":
                return [_math(first.value, *operands) for operands in each(others)]
            case "call_llvm_pure_intrin":
                name = tvm.target.codegen.llvm_get_intrinsic_name(first.value).removeprefix("llvm.")
                if name == "vector.reduce.or":
                    return [reduce(tirx.Or, self.lanes(*others))]
                return [_intrinsic(name, dtype, *operands) for operands in each(others)]
        raise NotImplementedError(f"C has no form of {x.op.name}")


def _is_run(index: Value) -> bool:
    """Whether its elements lie one after another."""
    if isinstance(index, tirx.Ramp):
        return isinstance(index.stride, tirx.IntImm) and index.stride.value == 1
    return lanes_of(index) == 1
