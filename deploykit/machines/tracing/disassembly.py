"""Machine code as operations on registers. capstone disassembles it, and a table for each architecture classes it."""

import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping
from typing import ClassVar, NamedTuple

import capstone

from deploykit.machines.cores.base import LOADS, STORES, Op

_ACCUMULATING = (Op.MULTIPLY, Op.PRODUCT, Op.LONG_PRODUCT, Op.DOT, Op.FMA, Op.SHIFT)


class MicroOp(NamedTuple):
    op: Op
    size: int  # bytes that it works on, or moves
    reads: tuple[str, ...] = ()
    writes: tuple[str, ...] = ()
    advances: tuple[str, ...] = ()  # the address register of a load or a store that steps it
    fused: bool = False  # whether it shares the slot of the one before

    @property
    def accumulator(self) -> str | None:
        return next((name for name in self.writes if name in self.reads and self.op in _ACCUMULATING), None)


class Instruction(NamedTuple):
    mnemonic: str
    operands: str
    reads: tuple[str, ...]
    writes: tuple[str, ...]


class Disassembler(ABC):
    """An instruction that no pattern matches is a simple one: `INTEGER`, or `LOGIC` if it has a vector operand."""

    architecture: ClassVar[int]
    mode: ClassVar[int]
    scalar: ClassVar[Mapping[Op, str]]  # patterns for the start of a mnemonic, of which the first that matches counts
    vector: ClassVar[Mapping[Op, str]]
    vector_register: ClassVar[str]
    stack_slot: ClassVar[str]  # an address that stays the same within a function, and so counts as a register

    def __init__(self) -> None:
        self._capstone = capstone.Cs(self.architecture, self.mode)
        self._capstone.detail = self._capstone.skipdata = True
        self._known: dict[tuple[str, str], list[MicroOp]] = {}

    def __call__(self, address: int, code: bytes) -> list[list[MicroOp]]:
        """Each instruction's operations."""
        return [self._decoded(found) for found in self._capstone.disasm(code, address)]

    def _decoded(self, found: capstone.CsInsn) -> list[MicroOp]:
        if (key := (found.mnemonic, found.op_str)) not in self._known:
            used = found.regs_access() if found.id else ((), ())
            reads, writes = (tuple(self._names(map(found.reg_name, each))) for each in used)
            self._known[key] = self.operations(Instruction(*key, reads, writes))
        return self._known[key]

    def _names(self, registers: Iterable[str]) -> Iterable[str]:
        return dict.fromkeys(name for register in registers for name in self.storage(register))

    def storage(self, register: str) -> Iterable[str]:
        """One name for all the views of a register, and none for those that nothing waits for."""
        return [register]

    @abstractmethod
    def size(self, instruction: Instruction, op: Op) -> int: ...

    def op(self, instruction: Instruction) -> Op:
        is_vector = re.search(self.vector_register, instruction.operands)
        table, simple = (self.vector, Op.LOGIC) if is_vector else (self.scalar, Op.INTEGER)
        return next((op for op, pattern in table.items() if re.match(pattern, instruction.mnemonic)), simple)

    def operations(self, instruction: Instruction) -> list[MicroOp]:
        """For an architecture in which only loads and stores touch memory."""
        op, (_, operands, reads, writes) = self.op(instruction), instruction
        size, slot = self.size(instruction, op), tuple(re.findall(self.stack_slot, operands))
        if op not in LOADS + STORES:
            return [MicroOp(op, size, reads, writes)]
        steps = re.search(r"!|\], ", operands) or "push" in instruction.mnemonic or "pop" in instruction.mnemonic
        base = tuple(name for name in writes if steps and name in reads and not re.match(self.vector_register, name))
        loaded = tuple(name for name in writes if name not in base)
        return [MicroOp(op, size, reads + slot, loaded, base) if op in LOADS else MicroOp(op, size, reads, slot, base)]


class Aarch64(Disassembler):
    architecture, mode = capstone.CS_ARCH_AARCH64, 0
    vector_register, stack_slot = r"\b[bhsdqv]\d+\b", r"\[sp(?:, #\w+)?\]$"
    scalar: ClassVar = {
        Op.LOAD: "ld|prf",
        Op.STORE: "st",
        Op.MULTIPLY: "[su]?m(ul|add|sub|neg)",
        Op.DIVIDE: "[su]div",
        Op.BRANCH: r"b$|b\.|bl|br|ret|[ct]bn?z",
    }
    vector: ClassVar = {
        Op.VECTOR_LOAD: "ld",
        Op.VECTOR_STORE: "st",
        Op.DOT: "[su]+dot",
        Op.FMA: "fn?m(l[as]|add|sub)|frecps|frsqrts",
        Op.FLOAT_MULTIPLY: "fn?mul",
        Op.FLOAT_DIVIDE: "fdiv|fsqrt",
        Op.CONVERT: "fcvt|[su]cvtf|frint|frecpe|frsqrte",
        Op.TRANSFER: r"[su]mov|\w+(add|max|min|maxnm|minnm)l?v$|addv",
        Op.FLOAT_ADD: "f(?!mov|abs|neg)",
        Op.LONG_PRODUCT: "(s|u|sqd)m(ul|l[as])l",
        Op.PRODUCT: "(s|u|sqr?d)?m(ul|l[as])",
        Op.SHIFT: "[su]?q?r?sh|[su]r?sra|[su]adalp|[su]xtl|s[lr]i",
        Op.SHUFFLE: "zip|uzp|trn|ext|tb[lx]|dup|ins|rev|xtn",
    }

    def storage(self, register: str) -> Iterable[str]:
        if register in ("xzr", "wzr", "fpcr"):
            return []
        return [re.sub(r"^[bhsdq](?=\d)", "v", re.sub(r"^w", "x", register))]

    def op(self, instruction: Instruction) -> Op:
        op = super().op(instruction)
        if op is Op.VECTOR_LOAD and re.match(r"[bhsd]\d+, \[", instruction.operands):
            return Op.NARROW_LOAD
        if op in (Op.LOGIC, Op.SHUFFLE) and re.search(r"\b[wx]\d", instruction.operands):
            return Op.INSERT if re.match(r"v\d+\.\w\[", instruction.operands) else Op.TRANSFER
        return op

    def size(self, instruction: Instruction, op: Op) -> int:
        mnemonic, operands = instruction[:2]
        if op in LOADS + STORES:
            data = operands.split(", [")[0]
            if "}[" in data or re.match(r"ld\dr", mnemonic):
                return 4
            return sum(map(self._bytes, data.split(",")))
        return self._bytes(operands.split(",")[0])

    @staticmethod
    def _bytes(operand: str) -> int:
        return 16 if re.search(r"\bq\d|\.(16b|8h|4s|2d)", operand) else 8 if re.search(r"\b[xdv]\d", operand) else 4


class Arm(Disassembler):
    architecture, mode = capstone.CS_ARCH_ARM, capstone.CS_MODE_ARM
    vector_register, stack_slot = r"\b[sdq]\d+\b", r"\[sp(?:, #\w+)?\]$"
    scalar: ClassVar = {
        Op.LOAD: "ld|pop|tb[bh]",
        Op.STORE: "st|push",
        Op.MULTIPLY: "[su]?m(ul|l[as]|u[as]d|ml|mul|aal)",
        Op.DIVIDE: "[su]div",
        Op.BRANCH: r"(b|bl|bl?x)(eq|ne|hs|lo|mi|pl|v[sc]|hi|ls|[gl][et])?(\.w)?$|cbn?z|le(tp)?$|wls",
    }
    vector: ClassVar = {
        Op.VECTOR_LOAD: "vld|vpop",
        Op.VECTOR_STORE: "vst|vpush",
        Op.DOT: "vml[as]l?(da)?v",
        Op.FMA: r"v(fn?m[as]|n?ml[as]\w*\.f|recps|rsqrts)",
        Op.FLOAT_MULTIPLY: r"vn?mul\w*\.f",
        Op.FLOAT_DIVIDE: "vdiv|vsqrt",
        Op.CONVERT: "vcvt|vrint|vrecpe|vrsqrte",
        Op.MOVE: "vmov(?![ln]($|[bt.]))",
        Op.FLOAT_ADD: r"v(?!abs|neg|ext|sel)\w+\.f",
        Op.LONG_PRODUCT: r"vm(ul|l[as])l\.",
        Op.PRODUCT: "v(qr?d)?m(ul|l[as])",
        Op.SHIFT: "vq?r?sh|vr?sra|vpadal|vq?mov",
        Op.SHUFFLE: "vzip|vuzp|vtrn|vext|vtb[lx]|vdup|vrev",
    }

    def storage(self, register: str) -> Iterable[str]:
        if register[0] == "q":
            return [f"d{2 * int(register[1:]) + half}" for half in (0, 1)]
        return [] if register in ("r15", "pc", "itstate", "fpscr") else [register]

    def op(self, instruction: Instruction) -> Op:
        op = super().op(instruction)
        return Op.TRANSFER if op is Op.MOVE and re.search(r"\b(r\d|lr)", instruction.operands) else op

    def size(self, instruction: Instruction, op: Op) -> int:
        operands = instruction.operands
        if op in LOADS + STORES:
            data = listed[1] if (listed := re.search("{(.*)}", operands)) else operands.split(", [")[0]
            return sum(map(self._bytes, data.split(",")))
        return max(map(self._bytes, operands.split(",")))

    @staticmethod
    def _bytes(operand: str) -> int:
        return {"q": 16, "d": 8}.get(operand.strip()[:1], 4) if "[" not in operand else 4


class Thumb(Arm):
    mode = capstone.CS_MODE_THUMB | capstone.CS_MODE_MCLASS | capstone.CS_MODE_V8


class X86(Disassembler):
    architecture, mode = capstone.CS_ARCH_X86, capstone.CS_MODE_64
    vector_register, stack_slot = r"\b[xyz]mm\d", r"\[rsp(?: [-+] \w+)?\]"
    scalar: ClassVar = {Op.MULTIPLY: "i?mul", Op.DIVIDE: "i?div", Op.BRANCH: "j|call|ret"}
    vector: ClassVar = {
        Op.DOT: "vpdp",
        Op.PRODUCT: "v?p(mul|madd)",
        Op.FMA: "vfn?m",
        Op.FLOAT_MULTIPLY: "v?mul[ps]|v?rcp|v?rsqrt",
        Op.FLOAT_DIVIDE: "v?div|v?sqrt",
        Op.CONVERT: "v?cvt|v?round",
        Op.FLOAT_ADD: "v?(h?add|h?sub|min|max|cmp|u?comi)",
        Op.MOVE: "v?mov([au]p[sd]|dq[au])",
        Op.TRANSFER: "v?(mov[dq]$|p?movmsk|pextr|pinsr|p?test)",
        Op.SHIFT: "v?ps(ll|rl|ra)",
        Op.SHUFFLE: "v?p?(shuf|perm|broadcast|insert|extract|pack|alignr|mov[sz]x|mov[hl]|movs[hl]dup|movddup)",
    }
    # With a memory operand, these only load or store.
    _COPIES = re.compile(r"mov(abs|[sz]xd?)?$|v?mov([au]p[sd]|dq[au]|s[sd]$|[dq]$)|vp?broadcast(s[sd]|[dq]|[fi]128)")

    def storage(self, register: str) -> Iterable[str]:
        if register in ("rsp", "rip"):
            return []
        if re.match("[xyz]mm", register):
            return [f"xmm{register[3:]}"]
        return [re.sub(r"^[er]?([a-d])[xlh]$|^[er]?([sd]i|bp)l?$|^(r\d+)[dwb]$", r"\1\2\3", register)]

    def size(self, instruction: Instruction, op: Op) -> int:
        return 64 if "zmm" in instruction.operands else 32 if "ymm" in instruction.operands else 16

    def operations(self, instruction: Instruction) -> list[MicroOp]:
        op, (mnemonic, operands, reads, writes) = self.op(instruction), instruction
        size, parts = self.size(instruction, op), operands.split(", ")
        if (
            mnemonic[0] == "v" and "mm" in parts[0] and op not in (Op.FMA, Op.DOT)
        ):  # capstone has some read their result
            reads = tuple(self._names(re.findall(r"\b(?:[xyz]mm\d+|[er]\w+)", ", ".join(parts[1:]))))
        if "xor" in mnemonic and len(set(parts)) == 1:
            return [MicroOp(Op.MOVE, size, (), writes)]
        if mnemonic in ("push", "pop"):
            return [MicroOp(Op.STORE if mnemonic == "push" else Op.LOAD, size, reads, writes)]
        if not (memory := re.search(r"\[.*\]", operands)) or mnemonic in ("lea", "nop"):
            copies = mnemonic == "mov" and reads
            return [MicroOp(Op.MOVE if copies else op, size, reads, writes, fused=mnemonic[0] == "j")]
        load, store = (Op.VECTOR_LOAD, Op.VECTOR_STORE) if "mm" in operands else (Op.LOAD, Op.STORE)
        address, slot = tuple(self._names(re.findall(r"\br\w+", memory[0]))), re.findall(self.stack_slot, operands)
        if "[" in parts[0] and not re.match("cmp|test|bt|call|jmp|i?div|i?mul", mnemonic):
            return [MicroOp(store, size, reads, (*writes, *slot))]
        if self._COPIES.match(mnemonic):
            return [MicroOp(load, size, (*address, *slot), writes)]
        others = tuple(name for name in reads if name not in address or name in writes)
        loaded = MicroOp(load, size, (*address, *slot), ("loaded",))
        return [loaded, MicroOp(op, size, (*others, "loaded"), writes, fused=True)]


class RiscV64(Disassembler):
    architecture = capstone.CS_ARCH_RISCV
    mode = capstone.CS_MODE_RISCV64 | capstone.CS_MODE_RISCV_C | capstone.CS_MODE_RISCV_FD | capstone.CS_MODE_RISCV_V
    mode |= capstone.CS_MODE_RISCV_A
    vector_register, stack_slot = r"\b(f[ast]|v)\d+\b", r"\w+\(sp\)"
    scalar: ClassVar = {
        Op.LOAD: "l[bhwd]u?$",
        Op.STORE: "s[bhwd]$",
        Op.MULTIPLY: "mul",
        Op.DIVIDE: "div|rem",
        Op.BRANCH: "b(eq|ne|[lg][te])|j|ret",
    }
    vector: ClassVar = {
        Op.VECTOR_LOAD: "fl[hwd]$|vl",
        Op.VECTOR_STORE: r"fs[hwd]$|vs([su]?e|\dr|[ou]xei|seg|m\.)",
        Op.FMA: "v?fw?n?m(add|sub|acc|sac)",
        Op.FLOAT_MULTIPLY: "v?fw?mul",
        Op.FLOAT_DIVIDE: "v?f(r?div|sqrt)",
        Op.CONVERT: "v?f[wn]?cvt",
        Op.TRANSFER: r"v?f?mv\.[xf]\.|fmv\.[wd]\.x|vf?w?red",
        Op.FLOAT_ADD: "v?f|vmf",
        Op.PRODUCT: "vw?(mul|macc|madd)",
        Op.SHIFT: "vn?s(ll|rl|ra)|v[sz]ext",
        Op.SHUFFLE: "vslide|vrgather|vcompress",
    }
    _REGISTER_BYTES = 16  # the least that a core has

    def __init__(self) -> None:
        super().__init__()
        self._group = 1.0  # the registers that an instruction works on, as the last `vsetvli` that was decoded set it

    def _decoded(self, found: capstone.CsInsn) -> list[MicroOp]:
        if setting := re.search(r", m(f?)(\d),", found.op_str):
            self._group = 1 / int(setting[2]) if setting[1] else int(setting[2])
        if not found.mnemonic.startswith("v"):
            return super()._decoded(found)
        size = int(self._REGISTER_BYTES * self._group * (2 if re.match("vf?w", found.mnemonic) else 1))
        return [each._replace(size=size) for each in super()._decoded(found)]

    def storage(self, register: str) -> Iterable[str]:
        return [] if register in ("zero", "vl", "vtype", "frm") else [register]

    def size(self, instruction: Instruction, op: Op) -> int:
        return 4


class RiscV32(RiscV64):
    mode = RiscV64.mode & ~capstone.CS_MODE_RISCV64 | capstone.CS_MODE_RISCV32


_BY_ARCHITECTURE: Mapping[str, Callable[[], Disassembler]] = {
    "aarch64": Aarch64,
    "armv7l": Arm,
    "cortex-m": Thumb,
    "x86_64": X86,
    "riscv64": RiscV64,
    "riscv32": RiscV32,
}


def disassembler(architecture: str) -> Disassembler:
    return _BY_ARCHITECTURE[architecture]()
