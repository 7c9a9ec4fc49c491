"""What a kernel computes, with no word of an instruction set. `compiler.kernels` turns these into TIR."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, TypeAlias, TypeVar

import numpy as np

from deploykit.compiler.ir.expr import Buffer, Const, Expr, Load, Lookup, Total
from deploykit.formats import PanelLayout
from deploykit.symbolic import dims
from deploykit.symbolic.dims import Atom, Dim, Formula, Symbol

Part = TypeVar("Part")
# No more terms than this are added to one float32 total without compensation. The error grows with their number.
LONGEST_PLAIN_SUM = 1024


@dataclass(frozen=True)
class LoopRange:
    index: Symbol
    extent: Dim

    @staticmethod
    def over(extent: Dim) -> LoopRange:
        return LoopRange(Symbol(0, extent - 1), extent)

    @property
    def position(self) -> Dim:
        """Its index, which is known if it runs once."""
        return 0 if self.extent == 1 else self.index


@dataclass(frozen=True)
class Store:
    target: Load
    value: Expr


@dataclass(frozen=True)
class Term:
    total: Total  # what it is folded into
    value: Expr


@dataclass(frozen=True)
class Nest:
    """For each index of `loops`: fold the `terms` by `reduction` over `reduced`, and then make the `stores`.

    A nest without terms is a map. The last loop of one of the two lists may run `width` lanes at a time.
    """

    loops: tuple[LoopRange, ...]
    stores: tuple[Store, ...]
    reduced: tuple[LoopRange, ...] = ()
    reduction: str | None = None
    terms: tuple[Term, ...] = ()
    width: int = 1
    lanes_reduce: bool = False
    table: Load | None = None  # of the functions that a core with no FPU computes in fixed point


def neutral(reduction: str, dtype: str) -> Const:
    """What a reduction over nothing gives."""
    if reduction in ("add", "mul"):
        return Const(reduction == "mul", dtype)
    kind = np.dtype(dtype).kind
    ends = (-np.inf, np.inf) if kind == "f" else (0, 1) if kind == "b" else (np.iinfo(dtype).min, np.iinfo(dtype).max)
    return Const(ends[reduction == "min"], dtype)


@dataclass(frozen=True)
class Taps:
    """The rows of a convolution. Block `tap` of a row is the pixel `corner + offset`, which many rows share."""

    pixels: LoopRange
    tap: Symbol
    corner: Dim  # in terms of the row
    offset: Dim  # in terms of the tap


@dataclass(frozen=True)
class TwoStepSweep:
    """One block of units, in a recurrence that loads each weight for two steps at once. See `ops/two_step.py`."""

    step: Dim  # -1 is the opening sweep, which stores no state and only fills `pending`
    finished: Dim  # how many blocks this step has done already
    block: Dim
    next_source: Load  # the state that this step makes, which is the next step's input
    pending: Load  # for each unit, the part of its sum that the last step computed ahead
    # The block of state that was finished last. It has yet to be prepared as the input of `fresh_step`.
    fresh_source: Load
    fresh_block: Dim
    fresh_step: Dim


@dataclass(frozen=True)
class Product:
    """Multiply each row by a constant matrix, and compute `stores` from the totals while they are in registers."""

    layout: PanelLayout
    weights: Load
    scratch: Load
    rows: LoopRange
    source: Load  # the first of a row's adjacent values or, with `taps`, of a pixel's
    unit: Symbol
    stores: tuple[Store, ...]
    first_panel: Dim
    panels: Dim
    chunk: int  # the rows that one panel serves before the next is fetched
    has_gates: bool = True  # whether its stores are a recurrent cell's
    backwards: Dim = 0  # 1 to sweep the panels from last to first
    sweep: TwoStepSweep | None = None
    taps: Taps | None = None
    biases: tuple[Expr, ...] = ()  # that stand in for the matrix's own in the first gates, and depend on the row
    table: Load | None = None  # as a nest's

    @property
    def symbols(self) -> list[Symbol]:
        """Those that it loops over."""
        return [self.rows.index, self.unit, *((self.taps.pixels.index, self.taps.tap) if self.taps else ())]

    def copy_of_row(self, target: Buffer) -> Nest:
        """A kernel that gathers the `depth` values of the row `rows.index`."""
        taps, source = self.taps, self.source
        column = LoopRange.over(self.layout.block_depth if taps else self.layout.depth)
        if taps is None:
            copy = Store(Load(target, column.index), Load(source.buffer, source.offset + column.index))
            return Nest((column,), (copy,))
        pixel = dims.substitute(source.offset, {taps.pixels.index: taps.corner + taps.offset})
        copy = Store(Load(target, taps.tap * column.extent + column.index), Load(source.buffer, pixel + column.index))
        return Nest((LoopRange(taps.tap, self.layout.blocks), column), (copy,))


@dataclass(frozen=True)
class Products:
    """A dense layer is one step of one product. A recurrence is many steps, each reading what the last one stored."""

    steps: LoopRange
    phases: tuple[Product, ...]


@dataclass(frozen=True)
class Steps:
    """A recurrence: `kernels` one after another for each step, each reading what the last ones stored."""

    loop: LoopRange
    kernels: tuple[Nest | Products, ...]

    @property
    def products(self) -> list[Product]:
        return [phase for kernel in self.kernels if isinstance(kernel, Products) for phase in kernel.phases]


@dataclass(frozen=True)
class TopK:
    """Of each dense row, the `k` best values in order and their positions. Ties go to the earlier position."""

    source: Load
    values: Load
    positions: Load
    rows: Dim
    length: Dim
    k: Dim
    largest: bool


Kernel: TypeAlias = Nest | Products | Steps | TopK


def leaves(part: Any, whole: tuple[type, ...] = ()) -> Iterator[Any]:
    """Every expression, formula and plain value in a kernel or a statement, and each part of a type in `whole`."""
    if dataclasses.is_dataclass(part) and not isinstance(part, whole):
        part = tuple(getattr(part, field.name) for field in dataclasses.fields(part))
    if isinstance(part, tuple | list):
        for item in part:
            yield from leaves(item, whole)
    else:
        yield part


def transform(part: Part, change: Callable[[Any], Any]) -> Part:
    """A copy with `change` applied to each expression and formula."""
    if dataclasses.is_dataclass(part) and not isinstance(part, type):
        fields = {f.name: transform(getattr(part, f.name), change) for f in dataclasses.fields(part)}
        return dataclasses.replace(part, **fields)
    if isinstance(part, tuple):
        return tuple(transform(item, change) for item in part)  # type: ignore[return-value]
    return change(part) if isinstance(part, Expr | Formula) else part


def loads_in(part: Any) -> list[Load]:
    return [read for leaf in leaves(part) if isinstance(leaf, Expr) for read in leaf.loads()]


def atoms_in(part: Any) -> frozenset[Atom]:
    return frozenset().union(*(leaf.atoms for leaf in leaves(part) if isinstance(leaf, Expr | Formula)))


def written_by(kernel: Kernel) -> set[Buffer]:
    match kernel:
        case Nest():
            return {store.target.buffer for store in kernel.stores}
        case Products():
            return {store.target.buffer for phase in kernel.phases for store in phase.stores}
        case Steps():
            return set().union(*map(written_by, kernel.kernels))
    return {kernel.values.buffer, kernel.positions.buffer}


def _own_symbols(kernel: Kernel) -> list[Symbol]:
    match kernel:
        case Nest():
            return [loop.index for loop in (*kernel.loops, *kernel.reduced)]
        case Products():
            return [kernel.steps.index, *(symbol for phase in kernel.phases for symbol in phase.symbols)]
        case Steps():
            return [kernel.loop.index, *(symbol for inner in kernel.kernels for symbol in _own_symbols(inner))]
        case TopK():
            return []


@dataclass(frozen=True)
class Function:
    """A kernel in terms of parameters. Kernels that differ only in their arguments give equal functions."""

    kernel: Kernel
    pointers: tuple[Buffer, ...]
    scalars: tuple[Symbol, ...]


def as_function(kernel: Kernel) -> tuple[Function, list[Load], list[Symbol]]:
    """The function, and the pointers and scalars to call it with. No buffer is passed twice, so none aliases."""
    starts: dict[Buffer, int] = {}
    for read in loads_in(kernel):
        start = max(dims.terms_of(read.offset).get((), 0), 0)
        starts[read.buffer] = min(start, starts.get(read.buffer, start))
    pointers = {b: Buffer(b.dtype, 0, name=f"p{i}_{b.dtype}") for i, b in enumerate(starts)}
    own = list(dict.fromkeys(_own_symbols(kernel)))
    free = sorted((a for a in atoms_in(kernel) if isinstance(a, Symbol) and a not in own), key=repr)
    symbols = {s: Symbol(s.low, s.high, f"n{i:03}[{s.low},{s.high}]") for i, s in enumerate([*free, *own])}

    def rename(x: Any) -> Any:
        if isinstance(x, Load):
            return Load(pointers[x.buffer], rename(x.offset - starts[x.buffer]))
        if isinstance(x, Expr):
            return x.rebuilt([rename(part) for part in x.operands], [rename(index) for index in x.indices])
        lookups = {a: Lookup(rename(a.value), a.count) for a in dims.atoms_of(x) if isinstance(a, Lookup)}
        return dims.substitute(x, {**symbols, **lookups})  # type: ignore[dict-item]

    function = Function(transform(kernel, rename), tuple(pointers.values()), tuple(symbols[s] for s in free))
    return function, [Load(buffer, start) for buffer, start in starts.items()], free
