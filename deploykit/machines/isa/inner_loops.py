"""A product's loop along the depth, in a fixed order of instructions, for a core that issues them in order.

LLVM's schedulers neither split a load, nor gather loads into one, nor move them into the iteration before.
"""

import hashlib
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar, NamedTuple

from deploykit.machines.cores import Mix, Op
from deploykit.machines.isa.dots import Tir, Value


class LoopRegisters(NamedTuple):
    """As inline assembly names them. The loop may change all of them."""

    sums: list[list[str]]  # of each row and vector
    rows: list[str]  # each one's address
    weights: str


class LoopCode(NamedTuple):
    before: list[str]
    body: list[str]
    rounds: int
    after: list[str]
    temporaries: list[str]


@dataclass(frozen=True)
class InnerLoop(ABC):
    weights_mix: ClassVar[Mix]  # what makes one step's weights of one vector ready
    steps_together: ClassVar[int] = 1  # it takes a multiple of these

    @abstractmethod
    def takes(self, rows: int, vectors: int, steps: int) -> bool: ...

    @abstractmethod
    def code(self, registers: LoopRegisters, steps: int) -> LoopCode:
        """It reads nothing beyond its own steps."""

    def __call__(
        self, tir: Tir, sums: Sequence[Sequence[Value]], rows: Sequence[Value], weights: Value, steps: int
    ) -> list[list[Value]]:
        """Each row's and vector's sums after `steps` more steps, whose operands start at these addresses."""
        vectors, count = len(sums[0]), len(rows) * len(sums[0])
        names = [f"${number}" for number in range(count + len(rows) + 1)]
        by_row = [names[first : first + vectors] for first in range(0, count, vectors)]
        code = self.code(LoopRegisters(by_row, names[count:-1], names[-1]), steps)
        held = tir.registers(count, tir.type_of(sums[0][0]))
        for place, each in enumerate(each for line in sums for each in line):
            tir.store(held, place, each)
        name, definition = _in_llvm(code, count, tir.lanes_of(sums[0][0]), len(rows) + 1)
        tir.call_llvm(name, definition, "int32", tir.Pointer(held, 0).address, *rows, weights)
        return [[held[row * vectors + vector] for vector in range(vectors)] for row in range(len(rows))]


def _in_llvm(code: LoopCode, sums: int, lanes: int, pointers: int) -> tuple[str, str]:
    """A function of the sums' address and the pointers. Each operand is an output that is tied to its input."""
    kind, constraint = ("i32", "=r") if lanes == 1 else (f"<{lanes} x i32>", "=w")
    addresses = [f"ptr %p{number}" for number in range(pointers)]
    operands = [*(f"{kind} %old{number}" for number in range(sums)), *addresses, f"i32 {code.rounds}"]
    results = f"{{{', '.join([kind] * sums + ['ptr'] * pointers)}, i32}}"
    outputs = [constraint] * sums + ["=r"] * (pointers + 1)
    constraints = [*outputs, *map(str, range(len(outputs))), *(f"~{{{each}}}" for each in [*code.temporaries, "cc"])]
    counter = f"${len(outputs) - 1}" if lanes == 1 else f"${{{len(outputs) - 1}:w}}"
    loop = (
        ["1:", *code.body, f"subs {counter}, {counter}, #1", "bne 1b"] if code.rounds > 1 else code.body * code.rounds
    )
    text = r"\0A\09".join([*code.before, *loop, *code.after])
    loads, stores = (
        "\n".join(lines.format(i=number, kind=kind, results=results) for number in range(sums))
        for lines in (
            "%at{i} = getelementptr {kind}, ptr %sums, i32 {i}\n%old{i} = load {kind}, ptr %at{i}, align 4",
            "%new{i} = extractvalue {results} %all, {i}\nstore {kind} %new{i}, ptr %at{i}, align 4",
        )
    )
    body = f"""(ptr %sums, {", ".join(addresses)}) alwaysinline {{
        {loads}
        %all = call {results} asm "{text}", "{",".join(constraints)}"({", ".join(operands)})
            memory(argmem: read) nounwind willreturn
        {stores}
        ret i32 0
    }}"""
    name = f"inner_loop_{hashlib.sha256(body.encode()).hexdigest()[:16]}"
    return name, f"define i32 @{name}{body}"


class SmladLoop(InnerLoop):
    """For `Smlad` on one row. It takes 13 registers at most, which leaves one for a frame pointer."""

    weights_mix: ClassVar = {Op.LOAD: 1, Op.INTEGER: 1}

    def takes(self, rows: int, vectors: int, steps: int) -> bool:
        return rows == 1 and 3 <= vectors <= 4

    @staticmethod
    def _operands(registers: LoopRegisters) -> tuple[list[str], list[str]]:
        """The registers of a step's two words of activations, and of its weights."""
        return ["r0", "r1"], [f"r{2 + vector}" for vector in range(len(registers.sums[0]))]

    @staticmethod
    def _products(registers: LoopRegisters, weights: Sequence[str], x: str) -> list[str]:
        return [f"smlad {total}, {w}, {x}, {total}" for total, w in zip(registers.sums[0], weights, strict=True)]


class GatheredLoads(SmladLoop):
    """On the Cortex-M4, each run of loads takes one more cycle. So a step has two: one from RAM, and one from flash."""

    def code(self, registers: LoopRegisters, steps: int) -> LoopCode:
        x, weights = self._operands(registers)
        step = [
            f"ldm {registers.rows[0]}!, {{{', '.join(x)}}}",
            f"ldm {registers.weights}!, {{{', '.join(weights)}}}",
            *self._products(registers, weights, x[0]),
            *(f"sxtb16 {w}, {w}" for w in weights),
            *self._products(registers, weights, x[1]),
        ]
        rounds, left = divmod(steps, 8)
        return LoopCode([], step * 8, rounds, step * left, x + weights)


class InterleavedLoads(SmladLoop):
    """The Cortex-M7 pairs each multiply with a load or an unpacking, if a load comes two cycles before its use.

    So a step loads the next one's operands as it frees their registers.
    """

    def code(self, registers: LoopRegisters, steps: int) -> LoopCode:
        (x, weights), row, panel = self._operands(registers), registers.rows[0], registers.weights
        size = 4 * len(weights)
        others = [f"ldr {w}, [{panel}, #{4 * vector - size}]" for vector, w in enumerate(weights)][1:]
        loads = [f"ldr {weights[0]}, [{panel}], #{size}", *others[:-2], f"ldr {x[0]}, [{row}], #8", *others[-2:]]
        unpacking = [f"ldr {x[1]}, [{row}, #-4]", *(f"sxtb16 {w}, {w}" for w in weights)]
        products = [each for word in x for each in self._products(registers, weights, word)]
        step = _alternating(unpacking + loads, products)
        rounds, left = divmod(steps - 1, 5)
        return LoopCode(loads, step * 5, rounds, step * left + _alternating(unpacking, products), x + weights)


def _alternating(first: Sequence[str], second: Sequence[str]) -> list[str]:
    pairs = list(zip(first, second, strict=False))
    return [*(each for pair in pairs for each in pair), *first[len(pairs) :], *second[len(pairs) :]]


@dataclass(frozen=True)
class SplitLoads(InnerLoop):
    """On the Cortex-A55 a load of 128 bits stops the multiplies for two cycles, and one of 64 bits pairs with them.

    So the upper half of a vector of weights comes through a general register, three vectors ahead of its use. A row
    has two registers of two steps each, of which one is loaded while the other is used.
    """

    multiply: str  # of `total`, `weights` and one `lane` of `x`

    weights_mix: ClassVar = {Op.NARROW_LOAD: 1, Op.LOAD: 1, Op.INSERT: 1}
    steps_together = 4
    AHEAD: ClassVar = 3

    def takes(self, rows: int, vectors: int, steps: int) -> bool:
        return rows <= 4 and rows * vectors >= 3 and steps >= 8

    def code(self, registers: LoopRegisters, steps: int) -> LoopCode:
        first, second, third = (self._halves(registers, number) for number in range(self.AHEAD))
        before = [*first[:2], *second[:2], *self._activations(registers, 0), first[2], *third[:2]]
        vectors = 4 * len(registers.sums[0])
        body = [*self._four_steps(registers, False), f"add {registers.weights}, {registers.weights}, #{16 * vectors}"]
        temporaries = [*(f"v{number}" for number in range(4 + 2 * len(registers.rows))), "x9", "x10"]
        return LoopCode(before, body, steps // 4 - 1, self._four_steps(registers, True), temporaries)

    def _four_steps(self, registers: LoopRegisters, is_last: bool) -> list[str]:
        rows, vectors, lines = len(registers.rows), len(registers.sums[0]), list[str]()
        for number in range(4 * vectors):
            (step, vector), ahead = divmod(number, vectors), number + self.AHEAD
            half, place = divmod(number, 2 * vectors)
            products = [
                self.multiply.format(
                    total=sums[vector], weights=f"v{number % 4}", x=f"v{4 + half * rows + row}", lane=step % 2
                )
                for row, sums in enumerate(registers.sums)
            ]
            lower, upper, _ = self._halves(registers, ahead) if ahead < 4 * vectors or not is_last else ("", "", "")
            joining = self._halves(registers, number + 1)[2] if number + 1 < 4 * vectors or not is_last else ""
            # The next two steps' activations are shared out over all but the last vector of these two.
            activations = [] if is_last and half else self._activations(registers, 1 - half)
            own = activations[place :: 2 * vectors - 1] if place < 2 * vectors - 1 else []
            paired = ["", "", *products][-3:] if rows < 3 else products
            lines += filter(None, _alternating([lower, joining, upper, *own], paired))
        return lines

    @staticmethod
    def _halves(registers: LoopRegisters, number: int) -> tuple[str, str, str]:
        """The two loads of a vector of weights, and what joins them."""
        vector, upper, offset = number % 4, f"x{9 + number % 2}", 16 * number
        return (
            f"ldr d{vector}, [{registers.weights}, #{offset}]",
            f"ldr {upper}, [{registers.weights}, #{offset + 8}]",
            f"mov v{vector}.d[1], {upper}",
        )

    @staticmethod
    def _activations(registers: LoopRegisters, half: int) -> list[str]:
        first = 4 + half * len(registers.rows)
        return [f"ldr d{first + number}, [{row}], #8" for number, row in enumerate(registers.rows)]
