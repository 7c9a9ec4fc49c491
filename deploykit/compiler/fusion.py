"""Epilogue fusion: a bias, an activation or a residual is applied while a kernel's results are still in registers.

The walk meets those operators after the kernel is emitted, and cannot know who else will read its result. So each one
adds a store to the kernel, and in the end the stores that nothing reads are removed.
"""

from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field, replace

import numpy as np

from deploykit.compiler.ir.expr import Apply, Buffer, Const, Expr, Load, Lookup
from deploykit.compiler.ir.kernel import Kernel, LoopRange, Nest, Product, Products, Store, loads_in
from deploykit.compiler.ir.program import Block, DriverProgram, KernelCall, Require, blocks_of, statements
from deploykit.compiler.ir.tensor import LazyTensor, Shape, memory_order
from deploykit.symbolic import dims
from deploykit.symbolic.dims import Symbol, high, low

LARGEST_EPILOGUE = 96  # nodes in its expression
# The others are library calls or loops over the lanes, which would be repeated for each vector of a register tile.
_VECTOR_OPS = {"add", "sub", "mul", "div", "min", "max", "neg", "abs", "less", "at_most", "equal", "where", "sqrt"}
_VECTOR_OPS |= {"exp", "log", "tanh", "erf"}
Stores = tuple[Store, ...]


@dataclass
class Producer:
    """The calls in `block[start:stop]`, which together fill one result."""

    block: Block
    start: int
    stop: int
    result: LazyTensor  # dense. Its last axis is padded to whole vectors, which the kernels compute too
    shape: Shape  # without that padding
    points: list[Shape]  # for each of the calls' stores, the index in `result` that it writes
    fused: list[LazyTensor] = field(default_factory=list)  # what the calls store besides, each laid out like `result`

    def fuse(self, x: LazyTensor, block: Block) -> LazyTensor | None:
        """A view of `x`, which the calls then store too. None if they cannot."""
        # Only checks may have come since, so that all else that `x` reads is ready when the calls run.
        if block is not self.block or not all(isinstance(statement, Require) for statement in block[self.stop :]):
            return None
        own = {y.value.buffer: y for y in (self.result, *self.fused) if isinstance(y.value, Load)}
        read = next((each for each in x.value.loads() if each.buffer in own), None)
        if read is None or not _suits_an_epilogue(x) or x.size != dims.product(self.shape) or self.shape[-1] == 1:
            return None
        order = memory_order(replace(x, value=read))
        in_order = x.transpose(order)
        unpadded = in_order.reshape(self.shape)
        if any(e.buffer in own and e != own[e.buffer].at(unpadded.axes) for e in unpadded.value.loads()):
            return None
        fused = LazyTensor.over(Buffer("float32", self.result.size), self.result.shape)
        value = unpadded.at(fused.axes)
        operands: dict[Expr, Expr] = {}
        for each in value.loads():
            safe = own[each.buffer].at(fused.axes) if each.buffer in own else _readable(each, fused.axes[-1])
            if safe is None:
                return None
            operands[each] = safe
        value = _without_slow_division(_replaced(value, operands))
        if not self._add_stores(fused, replace(fused, value=value)):
            return None
        self.fused.append(fused)
        unpadded = fused.slice(fused.rank - 1, 0, self.shape[-1])
        return unpadded.reshape(in_order.shape).transpose(np.argsort(order).tolist())

    def _add_stores(self, target: LazyTensor, x: LazyTensor) -> bool:
        added: list[Store] = []

        def extended(stores: Stores) -> Stores:
            computed: dict[Expr, Expr] = {store.target: store.value for store in stores}
            mine = [point for place, point in places if place in computed]
            new = [Store(_place(target, point), _replaced(x.at(point), computed)) for point in mine]
            added.extend(new)
            return (*stores, *new)

        places = [(self.result.at(point), point) for point in self.points]
        calls = _calls(self.block, self.start, self.stop)
        changes = [(block, at, replace(call, kernel=_with_stores(call.kernel, extended))) for block, at, call in calls]
        if any(store.value.size > LARGEST_EPILOGUE for store in added):
            return False
        for block, at, call in changes:
            block[at] = call
        return True


def remove_unread_stores(program: DriverProgram) -> None:
    """A call whose stores are all unread stays whole, for `remove_dead_calls`."""
    uses = Counter(program.tensors)
    for statement in statements(program.body):
        if not blocks_of(statement):
            uses.update(read.buffer for read in loads_in(statement))
        if isinstance(statement, KernelCall):
            uses.subtract(store.target.buffer for store in _stores_of(statement.kernel))

    def needed(stores: Stores) -> Stores:
        return tuple(store for store in stores if uses[store.target.buffer] > 0) or stores

    for block, at, call in _calls(program.body, 0, len(program.body)):
        block[at] = replace(call, kernel=_with_stores(call.kernel, needed))


def _suits_an_epilogue(x: LazyTensor) -> bool:
    plain = (isinstance(n, Const | Load) or (isinstance(n, Apply) and n.op in _VECTOR_OPS) for n in x.value.nodes())
    return x.computes and x.dtype == "float32" and all(plain) and not any(isinstance(a, Lookup) for a in x.value.atoms)


def _readable(read: Load, lane: dims.Dim) -> Load | None:
    """`read`, if it loads whole vectors, and stays inside its buffer even in the padded lanes."""
    buffer, offset = read.buffer, read.offset
    if low(offset) < 0 or (isinstance(lane, Symbol) and dims.stride(offset, lane) not in (0, 1)):
        return None
    if low(buffer.size - 1 - offset) >= 0:
        return read
    missing = high(offset) + 1 - high(buffer.size)
    if buffer.data is None or not isinstance(lane, Symbol) or not 0 < missing <= lane.high:
        return None
    return Load(Buffer(buffer.dtype, buffer.size + missing, np.pad(buffer.data, (0, missing))), offset)


def _without_slow_division(x: Expr) -> Expr:
    """Hard-swish and hard-sigmoid divide a clipped value by 6. A multiplication differs by a rounding at most."""
    match x:
        case Apply(op="div", operands=(dividend, Const(value=6))):
            return dividend * (1 / 6)
    return x


def _replaced(x: Expr, parts: Mapping[Expr, Expr]) -> Expr:
    if isinstance(x, Load):
        return parts.get(x, x)
    return x.rebuilt([_replaced(operand, parts) for operand in x.operands], x.indices)


def _place(x: LazyTensor, index: Shape) -> Load:
    place = x.at(index)
    assert isinstance(place, Load)
    return place


def _calls(block: Block, start: int, stop: int) -> Iterator[tuple[Block, int, KernelCall]]:
    """Each call in `block[start:stop]`, nested ones too, and where it stands."""
    for at, statement in enumerate(block[start:stop], start):
        if isinstance(statement, KernelCall):
            yield block, at, statement
        for inner in blocks_of(statement):
            yield from _calls(inner, 0, len(inner))


def _stores_of(kernel: Kernel) -> Stores:
    match kernel:
        case Nest(stores=stores) | Products(steps=LoopRange(extent=1), phases=[Product(stores=stores)]):
            return stores
    return ()


def _with_stores(kernel: Kernel, change: Callable[[Stores], Stores]) -> Kernel:
    match kernel:
        case Nest():
            return replace(kernel, stores=change(kernel.stores))
        case Products(steps=LoopRange(extent=1), phases=[product]):
            return replace(kernel, phases=(replace(product, stores=change(product.stores)),))
    return kernel
