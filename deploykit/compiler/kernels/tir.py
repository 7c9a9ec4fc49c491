"""The few pieces of TVM's builder that the kernels are written in. No other file names the builder."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from contextvars import ContextVar
from functools import cache
from typing import Any

import numpy as np

from deploykit.compiler.kernels import inline_llvm
from deploykit.machines import Isa, Target
from deploykit.support.isolation import without_importing

with without_importing("torch"):  # which takes seconds
    import tvm
    import tvm_ffi
    from tvm.script.ir_builder import IRBuilder
    from tvm.tirx.script import builder as T

Value = Any  # a TIR expression, or a Python number where TVM converts one
Array = Any  # a TIR buffer
PrimFunc = Any
LlvmTarget = Any
# Loops are vectorised and unrolled as intended already. Beyond the shortest, LLVM's own attempts only add code.
_LLVM_OPTIONS = ["-vectorize-loops:bool=0", "-unroll-threshold-aggressive:uint=150"]
# Like TVM's builder, these belong to the function that is being built.
_INDEX_TYPE: ContextVar[str] = ContextVar("index_type")
_DEFINITIONS: ContextVar[dict[str, str]] = ContextVar("definitions")
_ISA: ContextVar[Isa] = ContextVar("isa")

# Lane by lane.
add, subtract, multiply, divide, remainder = T.Add, T.Sub, T.Mul, T.Div, T.Mod
minimum, maximum = T.min, T.max
less, at_most, equal, is_nan, select = T.LT, T.LE, T.EQ, T.isnan, T.Select
logical_and, logical_or, logical_not = T.And, T.Or, T.Not
bitwise_and, bitwise_or, bitwise_xor, bitwise_not = T.BitwiseAnd, T.BitwiseOr, T.BitwiseXor, T.BitwiseNot
shift_left, shift_right = T.LShift, T.RShift


def vector(dtype: str, lanes: int) -> str:
    return dtype if lanes == 1 else f"{dtype}x{lanes}"


def type_of(x: Value) -> str:
    return str(x.ty.dtype)


def element_of(x: Value) -> str:
    return type_of(x).partition("x")[0]


def lanes_of(x: Value) -> int:
    return x.ty.dtype.lanes


def splat(x: Value, lanes: int) -> Value:
    return x if lanes_of(x) == lanes else T.broadcast(x, lanes)


def constant(value: float, dtype: str, lanes: int = 1) -> Value:
    return splat(tvm.tirx.const(value, dtype), lanes)


def like(x: Value, value: Value) -> Value:
    """`value`, which may be a Python number, with the type of `x`."""
    return constant(value, element_of(x), lanes_of(x)) if isinstance(value, int | float) else value


def convert(x: Value, dtype: str) -> Value:
    return x if element_of(x) == dtype else T.Cast(vector(dtype, lanes_of(x)), x)


def reinterpret(x: Value, dtype: str) -> Value:
    lanes = lanes_of(x) * x.ty.dtype.bits // tvm.DataType(dtype).bits
    return x if element_of(x) == dtype else T.reinterpret(vector(dtype, lanes), x)


def shuffle(vectors: Sequence[Value], lanes: Sequence[int]) -> Value:
    if (total := sum(map(lanes_of, vectors))) == 1:
        return splat(vectors[0], len(lanes))
    return T.Shuffle(list(vectors) * -(-len(lanes) // total), list(lanes))  # TVM gives no more lanes than it takes


def joined(vectors: Sequence[Value]) -> Value:
    return vectors[0] if len(vectors) == 1 else shuffle(vectors, range(sum(map(lanes_of, vectors))))


def split(x: Value, lanes: int) -> list[Value]:
    """`x` in parts of `lanes` each."""
    x = once(x)
    return [shuffle([x], range(first, first + lanes)) for first in range(0, lanes_of(x), lanes)]


def padded(x: Value, lanes: int) -> Value:
    """With zeros in the lanes that are added."""
    own = lanes_of(x)
    return x if own == lanes else joined([x, constant(0, element_of(x), lanes - own)])


def fold(op: Callable[[Value, Value], Value], x: Value, lanes: int) -> Value:
    """Combine the two halves of `x` until `lanes` are left."""
    while lanes_of(x) > lanes:
        x = op(*split(x, lanes_of(x) // 2))
    return x


def across_lanes(op: Callable[[Value, Value], Value], x: Value) -> Value:
    """Fold a vector whose width is a power of two. Every lane gets the result."""
    lanes = lanes_of(x)
    for bit in reversed(range(lanes.bit_length() - 1)):
        x = once(x)
        x = op(x, once(shuffle([x], [lane ^ (1 << bit) for lane in range(lanes)])))
    return x


def intrinsic(name: str, *operands: Value, dtype: str | None = None) -> Value:
    """Its result has the first operand's type, unless stated."""
    return T.call_llvm_pure_intrin(dtype or type_of(operands[0]), f"llvm.{name}", *operands)


def call_extern(name: str, *operands: Value) -> Value:
    """A C function of scalars, whose result has their type."""
    return T.call_pure_extern(element_of(operands[0]), name, *operands)


def in_any_lane(condition: Value) -> Value:
    return condition if lanes_of(condition) == 1 else intrinsic("vector.reduce.or", condition, dtype="bool")


def call_llvm(name: str, definition: str, dtype: str, *operands: Value) -> Value:
    """For what TIR cannot say. `definition` defines the function `name` in LLVM's own language, and is inlined."""
    _DEFINITIONS.get()[name] = definition
    return once(T.call_extern(dtype, name, *operands))


def pinned(x: Value, value: float) -> Value:
    """`like`, for a float that should stay in its register. LLVM might otherwise build it again in each iteration."""
    if not _ISA.get().pins_constants or lanes_of(x) % 4:
        return like(x, value)
    return joined([once(intrinsic("arithmetic.fence", constant(value, element_of(x), 4)))] * (lanes_of(x) // 4))


def addend(x: Value, value: float) -> Value:
    """`like`, for a constant that an instruction will overwrite with a sum. Its copy may be loaded for each use."""
    if not _ISA.get().reloads_addends or lanes_of(x) % 4:
        return pinned(x, value)
    load = inline_llvm.constant_load(np.array(value, element_of(x)).view(np.uint32).item())
    return reinterpret(joined([call_llvm(*load, "int32x4") for _ in range(lanes_of(x) // 4)]), element_of(x))


def keep_rolled() -> None:
    """Of the loop at hand. LLVM may otherwise unroll it with branches for the rest, which a short loop never repays."""
    call_llvm(*inline_llvm.UNROLLING_BARRIER, "int32")


def and_then(first: Value, second: Value) -> Value:
    """`second` is computed only if `first` holds."""
    return T.if_then_else(first, second, False)


def fma(a: Value, b: Value, c: Value) -> Value:
    """Where no instruction does it, `llvm.fma` would be a slow call."""
    return intrinsic("fma" if _ISA.get().fused_multiply_add else "fmuladd", a, like(a, b), like(a, c))


def fused(a: Value, b: Value, c: Value) -> Value:
    """`fma`, where every instruction set must round alike. float64 holds the product exactly."""
    if _ISA.get().fused_multiply_add or not _ISA.get().has_doubles:  # with neither, it is a call to libm.c
        return intrinsic("fma", a, like(a, b), like(a, c))
    a, b, c = (convert(like(a, each), "float64") for each in (a, b, c))
    return convert(a * b + c, "float32")


def build_function(name: str, emit: Callable[[], None], index_type: str, isa: Isa) -> PrimFunc:
    """`emit` declares its arguments, and then writes its body."""
    definitions: dict[str, str] = {}
    indices, instructions, defined = _INDEX_TYPE.set(index_type), _ISA.set(isa), _DEFINITIONS.set(definitions)
    try:
        with IRBuilder() as builder, T.prim_func(s_tir=True):
            T.func_attr({"global_symbol": name, "tirx.noalias": True})
            emit()
            if definitions:
                with T.attr(0, "pragma_import_llvm", "\n".join(definitions.values())):
                    T.evaluate(0)
        return builder.get()
    finally:
        _INDEX_TYPE.reset(indices)
        _ISA.reset(instructions)
        _DEFINITIONS.reset(defined)


def index_type() -> str:
    """Of loop counters and offsets, on the architecture at hand."""
    return _INDEX_TYPE.get()


def index(x: Value) -> Value:
    return constant(x, index_type()) if isinstance(x, int) else x


def run(start: Value, lanes: int, stride: Value = 1) -> Value:
    """The indices of `lanes` elements."""
    return index(start) if lanes == 1 else T.ramp(index(start), index(stride), lanes)


def store(array: Array, at: Value, value: Value) -> None:
    T.buffer_store(array, value, [index(at)])


def registers(count: int, dtype: str) -> Array:
    """LLVM keeps these in registers for as long as every index is constant."""
    return T.alloc_buffer((count,), dtype, scope="local")


def once(x: Value) -> Value:
    """Compute `x` here, however often it is used.

    `T.Bind` would hand it to the code generator's analyser, which is slow and fails on comparisons of vectors.
    """
    held = registers(1, type_of(x).replace("bool", "uint8"))
    store(held, 0, convert(x, "uint8") if element_of(x) == "bool" else x)
    return convert(held[0], element_of(x))


def lane_by_lane(function: Callable[[Value], Value], x: Value) -> Value:
    """As a loop, so that the code of a rare case stays short."""
    lanes = lanes_of(x)
    held = registers(lanes, element_of(x))
    store(held, run(0, lanes), x)
    with loop(lanes) as lane:
        store(held, lane, function(held[index(lane)]))
    return held[run(0, lanes)]


def in_order(x: Value) -> Value:
    """Keep LLVM from regrouping a long sum, which would hold all its terms in registers at once."""
    T.evaluate(T.call_llvm_intrin("void", "llvm.fake.use", x := once(x)))
    return x


class Variable:
    """A register that can be assigned to."""

    def __init__(self, first: Value) -> None:
        self._held = registers(1, type_of(first))
        self.value = first

    @property
    def value(self) -> Value:
        return self._held[0]

    @value.setter
    def value(self, new: Value) -> None:
        store(self._held, 0, new)


def _constant_last(offset: Value) -> Value:
    """As a sum that ends in its constant part, so that unrolled loads share one pointer."""

    def split(x: Value) -> tuple[Value, int]:
        if isinstance(x, int | tvm.tirx.IntImm):
            return 0, int(x)
        if isinstance(x, tvm.tirx.Add):
            (a, first), (b, second) = split(x.a), split(x.b)
            return a + b, first + second
        if isinstance(x, tvm.tirx.Mul) and isinstance(x.b, tvm.tirx.IntImm):
            rest, known = split(x.a)
            return rest * x.b, known * int(x.b)
        return x, 0

    rest, known = split(offset)
    return index(rest) + known


class Pointer:
    """An array, from some offset on. It is read and written in any type, whatever the array's own."""

    def __init__(self, array: Array, start: Value) -> None:
        self.array, self.start, self._dtype = array, start, str(array.dtype)

    def __add__(self, offset: Value) -> "Pointer":
        return Pointer(self.array, self.start + offset)

    @property
    def address(self) -> Value:
        return T.address_of(self.array[index(self.start)])

    def assume_words(self) -> None:
        """Promise that it starts on a multiple of 4 bytes. Some cores load floats and word pairs only from those."""
        address = T.reinterpret("uint64", self.address)
        T.evaluate(T.call_llvm_intrin("void", "llvm.assume", T.EQ(address & T.uint64(3), T.uint64(0))))

    def prefetch(self) -> None:
        """Into the first cache. The address need not be valid."""
        T.evaluate(T.call_llvm_intrin("void", "llvm.prefetch", self.address, 0, 3, 1))

    def read(self, count: int, dtype: str) -> Value:
        elements = count * tvm.DataType(dtype).bits // tvm.DataType(self._dtype).bits
        return reinterpret(self.array[run(_constant_last(self.start), elements)], dtype)

    def write(self, value: Value) -> None:
        value = reinterpret(value, self._dtype)
        store(self.array, run(self.start, lanes_of(value)), value)


def pointer_argument(name: str, dtype: str) -> Value:
    return T.arg(name, tvm.tirx.Var(name, tvm.ir.PointerType(tvm.ir.PrimType(dtype))))


def scalar_argument(name: str) -> Value:
    return T.arg(name, tvm.tirx.Var(name, index_type()))


def array_at(pointer: Value, dtype: str) -> Array:
    return T.decl_buffer((index(1 << (tvm.DataType(index_type()).bits - 2)),), dtype, data=pointer)


@contextmanager
def loop(count: Value) -> Iterator[Value]:
    if isinstance(count, int) and count == 1:
        yield 0
        return
    with T.serial(index(0), index(count)) as counter:
        yield counter


def pieces(total: int, size: int) -> Iterator[tuple[Value, int]]:
    """Yields a piece's number and length: once inside a loop over the whole pieces, and once for what is left."""
    whole, left = divmod(total, size)
    if whole:
        with loop(whole) as number:
            yield number, size
    if left:
        yield whole, left


@contextmanager
def when(condition: Value) -> Iterator[None]:
    with T.If(condition), T.Then():
        yield


@contextmanager
def branches(condition: Value) -> Iterator[tuple[Callable[[], AbstractContextManager[Any]], ...]]:
    """Gives what opens the branch for when it holds, and then the other."""
    with T.If(condition):
        yield T.Then, T.Else


def either(condition: Value, then: Callable[[], list[Value]], otherwise: Callable[[], list[Value]]) -> list[Value]:
    """The int32 values of one side. Scalars take one branch, where LLVM would take one for each `select`."""
    if lanes_of(condition) > 1:
        return [once(select(condition, a, b)) for a, b in zip(then(), otherwise(), strict=True)]
    held = registers(2, "int32")
    with branches(condition) as (first, second):
        for branch, side in ((first, then), (second, otherwise)):
            with branch():
                for place, value in enumerate(values := side()):
                    store(held, place, value)
                if side is then:  # or LLVM would merge the two
                    in_order(held[0])
    return [once(held[place]) for place in range(len(values))]


@contextmanager
def loop_while(condition: Value) -> Iterator[None]:
    with T.While(condition):
        yield


def llvm_target(target: Target) -> LlvmTarget:
    isa, port = target.instructions, target.port
    options: dict[str, Any] = {
        "mtriple": port.llvm_triple,
        "mcpu": target.cpu,
        "cl-opt": [*_LLVM_OPTIONS, *isa.llvm_options, *port.llvm_options],
    }
    options["vector-width"] = 32 * max(isa.lanes, 4)  # TVM logs a warning where it has to guess
    if port.float_abi:
        options["mfloat-abi"] = port.float_abi
    if port.abi:
        options["mabi"] = port.abi
    # The target's `cpu` only schedules, so what it has beyond the instruction set is turned off.
    beyond = _features(port.llvm_triple, target.cpu, ()) - _features(port.llvm_triple, isa.cpu, isa.features)
    turned_off = [f"-{name}" for name in sorted(beyond) if not isa.architecture.only_tunes(name)]
    turned_on = [*isa.features, *isa.architecture.core_features.get(target.cpu, ())]
    return tvm.target.Target({"kind": "llvm", **options, "mattr": [*turned_off, *turned_on]})


@cache
def _features(triple: str, cpu: str, added: tuple[str, ...]) -> frozenset[str]:
    core = tvm.target.Target(
        {"kind": "llvm", "mtriple": triple, "mcpu": cpu, "mattr": list(added), "vector-width": 128}
    )
    return frozenset(tvm.target.codegen.llvm_get_cpu_features(core))


def fingerprint(function: PrimFunc, llvm: LlvmTarget) -> str:
    """Differs whenever `to_assembly` could. The script may round a constant, and the hash alone is short."""
    return f"{tvm.__version__} {llvm} {tvm_ffi.structural_hash(function)} {function.script()}"


def to_assembly(function: PrimFunc, llvm: LlvmTarget) -> str:
    """No pass runs, `MakePackedAPI` least of all, so the result is a plain C function that needs no runtime."""
    module = tvm.IRModule({function.attrs["global_symbol"]: function.with_attr("target", llvm)})
    return tvm.get_global_func("target.build.llvm")(module, llvm).inspect_source("asm")
