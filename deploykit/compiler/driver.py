"""The driver's C: it lays out the workspace, makes the checks and calls the kernels. `compiled` has its API."""

import json
from collections.abc import Callable, Iterator, Mapping
from functools import partial, reduce
from typing import assert_never

import jinja2
import numpy as np

from deploykit.compiler.compiled import c_type
from deploykit.compiler.ir.expr import Buffer, Load
from deploykit.compiler.ir.kernel import Function, as_function
from deploykit.compiler.ir.program import (
    Assign,
    Block,
    DriverProgram,
    External,
    IfElse,
    KernelCall,
    Parallel,
    Repeat,
    Require,
    Statement,
)
from deploykit.compiler.kernels.assembly import gains_from
from deploykit.compiler.kernels.functions import index_type
from deploykit.compiler.lowering import capacity
from deploykit.compiler.memory import WorkspacePlan, WorkspaceSlot
from deploykit.compiler.work import work_of
from deploykit.machines import Isa, Target
from deploykit.symbolic import dims
from deploykit.symbolic.dims import Dim, Symbol

_TEMPLATES = jinja2.Environment(
    loader=jinja2.PackageLoader("deploykit.compiler", ""),
    undefined=jinja2.StrictUndefined,
    trim_blocks=True,
    keep_trailing_newline=True,
)


def slot_size(slot: WorkspaceSlot, name: Callable[[Symbol], str]) -> str:
    return "aligned({})".format(reduce("max({}, {})".format, (dims.spell(size, name) for size in slot.candidates)))


class Driver:
    """All run-time values live in one struct, so that a task for another thread needs only a pointer to it."""

    def __init__(
        self, program: DriverProgram, plan: WorkspacePlan, constants: Mapping[Buffer, range], name: str, target: Target
    ) -> None:
        self.isa, *self.faster_isas = target.all_instructions
        self.architecture, self.index_type = target.architecture, partial(index_type, isa=self.isa)
        self.program, self.plan, self.name = program, plan, name
        self.variables = {symbol: f"n{i}" for i, symbol in enumerate(program.sizes)}
        self.homes = {buffer: (f"{name}_weights", place.start) for buffer, place in constants.items()}
        self.homes |= {buffer: (f"f.tensors[{i}]", 0) for i, buffer in enumerate(program.tensors)}
        self.homes |= {buffer: ("f.workspace", place.start) for buffer, place in plan.fixed.items()}
        self.homes |= {buffer: (f"f.slots[{i}]", 0) for i, slot in enumerate(plan.slots) for buffer in slot.sizes}
        self.constants = constants
        self.functions: dict[Function, str] = {}
        self.calls: list[KernelCall] = []
        self.tasks: list[list[str]] = []

    def source(self) -> str:
        program = self.program
        return _TEMPLATES.get_template("driver.c.j2").render(
            body=list(self.block(program.body)),
            output_dims=[self.formula(dim) for dim in program.output_dims],
            capacities=[self.formula(capacity(dim, program.sizes)) for dim in program.output_dims],
            slots=[slot_size(slot, self.variable) for slot in self.plan.slots],
            driver=self,
        )

    def variable(self, symbol: Symbol) -> str:
        return "f." + self.variables.setdefault(symbol, f"n{len(self.variables)}")

    def formula(self, dim: Dim) -> str:
        return dims.spell(dim, self.variable)

    def pointer(self, place: Load) -> str:
        base, start = self.homes[place.buffer]
        offset = start + place.offset * np.dtype(place.dtype).itemsize
        return f"at({base}, {self.formula(offset)})"

    def invocation(self, call: KernelCall) -> str:
        function, pointers, scalars = as_function(call.kernel)
        symbol = self.functions.setdefault(function, f"{self.name}_kernel{len(self.functions)}")
        callee = f"best_{symbol}(f.host)" if self.variants(function) else symbol
        return f"{callee}({', '.join([*map(self.pointer, pointers), *map(self.variable, scalars)])})"

    def variants(self, function: Function) -> dict[Isa, str]:
        """A kernel's symbols for the faster instruction sets that it gains from."""
        gaining = (faster for faster in self.faster_isas if gains_from(function, self.isa, faster))
        return {faster: f"{self.functions[function]}_{faster.identifier}" for faster in gaining}

    def functions_for(self, faster: Isa) -> dict[Function, str]:
        return {function: symbol for function in self.functions if (symbol := self.variants(function).get(faster))}

    def block(self, block: Block) -> Iterator[str]:
        """Lines, indented by one level."""
        return (f"    {line}" for statement in block for line in self._lines(statement))

    def _lines(self, statement: Statement) -> Iterator[str]:
        match statement:
            case KernelCall():
                # JSON leaves only printable ASCII, and without "*" or "?" nothing can end the comment.
                yield f"/* {json.dumps(statement.node).translate({ord('*'): '_', ord('?'): '_'})} */"
                work = ", ".join(map(self.formula, work_of(statement.kernel, self.constants)))
                yield f"DK_KERNEL({len(self.calls)}, {work}, {self.invocation(statement)});"
                self.calls.append(statement)
            case Assign(symbol, Load() as place):
                yield f"{{ {c_type(place.dtype)} value; memcpy(&value, {self.pointer(place)}, sizeof value);"
                yield f"  {self.variable(symbol)} = min(max(value, {symbol.low}), {symbol.high}); }}"
            case Assign(symbol, value):
                yield f"{self.variable(symbol)} = {self.formula(value)};"  # type: ignore[arg-type]
            case Require(margin, fault):
                yield f"if ({self.formula(margin)} < 0) return {fault.value}; /* {fault.name} */"
            case Repeat(index, count, body, going):
                counter, also = self.variable(index), "" if going == 1 else f" && {self.formula(going)}"
                yield f"for ({counter} = 0; {counter} < {self.formula(count)}{also}; {counter}++) {{"
                yield from (*self.block(body), "}")
            case IfElse(condition, then, otherwise):
                yield f"if ({self.formula(condition)} != 0) {{"
                yield from (*self.block(then), "} else {", *self.block(otherwise), "}")
            case Parallel(index, count, body):
                yield f"share(&f, {count}, task{len(self.tasks)});"
                self.tasks.append([f"    {self.variable(index)} = index;", *self.block(body)])
            case External(region, inputs, outputs):
                pointers = ", ".join(map(self.pointer, (*inputs, *outputs)))
                yield f"{{ void *const tensors[] = {{{pointers}}};"
                yield f"  const int status = f.host->external(f.host->device, {region}, tensors);"
                yield "  if (status != 0) return status; }"
            case _:
                assert_never(statement)
