"""The compiler, from top to bottom."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from itertools import chain
from pathlib import Path
from typing import assert_never

import onnx_ir as ir

from deploykit.compiler.budget import fit_tiles, largest_tensor, unlimited_sizes, workspace_for
from deploykit.compiler.compiled import BufferInfo, Compiled, SiteInfo
from deploykit.compiler.driver import Driver, slot_size
from deploykit.compiler.ir.expr import Buffer
from deploykit.compiler.ir.kernel import Nest, Products, Steps, TopK
from deploykit.compiler.ir.program import (
    DriverProgram,
    KernelCall,
    Parallel,
    all_blocks,
    buffers_of,
    statements,
)
from deploykit.compiler.kernels.assembly import assemble
from deploykit.compiler.kernels.c_source import write_c
from deploykit.compiler.kernels.fixed_point import add_tables
from deploykit.compiler.kernels.functions import build
from deploykit.compiler.lowering import Lowering, capacity, lower
from deploykit.compiler.memory import ALIGNMENT, WorkspacePlan, plan_memory
from deploykit.compiler.recurrence import fuse_steps
from deploykit.errors import stage
from deploykit.formats import pack
from deploykit.graph.metadata import Metadata
from deploykit.machines import Isa, Target, find_target
from deploykit.passes.streaming import tile_time
from deploykit.support.files import atomic_file
from deploykit.symbolic.dims import Atom, Dim, high, round_up, substitute


def compile_graph(
    source: ir.Model,
    target: Target,
    name: str,
    threads: int = 1,
    dump: Path | None = None,
    max_memory: int | None = None,
) -> Compiled:
    """Tiles shrink until the workspace and the state fit in `max_memory` bytes, or for as long as that helps."""
    with stage("tiling time"):
        tile_time(model := source.clone())
    _keep(dump, "compile-1-tiled.txt", lambda: str(model))
    with stage("walking the graph"):
        walk = partial(lower, model, target.instructions.lanes, threads, fixed_point=target.instructions.fixed_point)
        lowering = fit_tiles(walk, target.system.workspace_goal, max_memory)
    if Metadata.of(model).compact_code:
        _one_row_at_a_time(lowering.program)
    compiled = compile_lowered(lowering, target, name, dump)
    if other := target.system.second_slice:
        return _with_slice(compiled, compile_graph(source, find_target(other), name, threads, max_memory=max_memory))
    return compiled


def _with_slice(first: Compiled, second: Compiled) -> Compiled:
    return replace(
        first,
        second_slice=second,
        workspace_limit=max(first.workspace_limit, second.workspace_limit),
        workspace_for=lambda sizes: max(first.workspace_for(sizes), second.workspace_for(sizes)),
        kernel_stack=max(first.kernel_stack, second.kernel_stack),
    )


def _one_row_at_a_time(program: DriverProgram) -> None:
    """Most of a product's code is its register tiles, which it has in several heights."""
    for block in all_blocks(program.body):
        for place, call in enumerate(block):
            if isinstance(call, KernelCall) and isinstance(call.kernel, Products):
                phases = tuple(replace(phase, chunk=1) for phase in call.kernel.phases)
                block[place] = replace(call, kernel=replace(call.kernel, phases=phases))


def compile_lowered(lowering: Lowering, target: Target, name: str, dump: Path | None = None) -> Compiled:
    """The phases after the walk. The quantizer starts here, with a program that it has instrumented."""
    isa, keep = target.instructions, partial(_keep, dump)
    with stage("planning memory and packing the weights"):
        if isa.fixed_point:
            add_tables(lowering.program)
        fuse_steps(program := lowering.program)
        plan = plan_memory(program)
        weights, constants = pack_constants(program, isa)
    with stage("writing the driver"):
        driver = Driver(program, plan, constants, name, target)
        source = driver.source()
    keep("compile-2-driver.c", lambda: source)
    keep("compile-3-kernels.py", lambda: "\n\n".join(build(f, isa, n).script() for f, n in driver.functions.items()))
    with stage("generating the kernels with TVM"):
        kernels = (write_c if target.system.ships_source else assemble)(driver.functions, target)
        faster = {each.name: assemble(driver.functions_for(each), target, each) for each in driver.faster_isas}
    all_kernels = list(chain(kernels, *faster.values()))
    keep(f"compile-4-kernels.{'c' if target.system.ships_source else 's'}", lambda: "".join(all_kernels))

    workspace, buffers = _described(plan, lowering)
    return Compiled(
        signature=program.signature,
        driver=source,
        assembly="".join(kernels),
        faster_assembly={each: "".join(texts) for each, texts in faster.items()},
        weights=weights,
        workspace_formula=workspace,
        workspace_limit=plan.most_bytes,
        workspace_for=partial(workspace_for, plan, program),
        capacities_for=partial(_capacities_for, program),
        unlimited=unlimited_sizes(plan, lowering),
        largest_tensor=largest_tensor(plan, lowering),
        kernel_stack=max(map(isa.architecture.stack_bytes, all_kernels), default=0),
        threads=max((s.count for s in statements(program.body) if isinstance(s, Parallel)), default=1),
        sites=tuple(_site(call, constants) for call in driver.calls),
        buffers=buffers,
    )


def _keep(dump: Path | None, file: str, text: Callable[[], str]) -> None:
    if dump:
        with atomic_file(dump / file) as path:
            path.write_text(text(), encoding="utf-8")


def pack_constants(program: DriverProgram, isa: Isa) -> tuple[bytes, dict[Buffer, range]]:
    """All read-only data, in the order of its first use. Equal pieces are stored once."""
    packed = bytearray()
    pieces: dict[bytes, range] = {}
    places: dict[Buffer, range] = {}
    for buffer in dict.fromkeys(b for statement in statements(program.body) for b in buffers_of(statement)):
        if matrix := program.matrices.get(buffer):
            piece = pack(matrix, isa)
        elif buffer.data is not None:
            piece = buffer.data.tobytes()
        else:
            continue
        if piece not in pieces:
            pieces[piece] = range(len(packed), len(packed) + len(piece))
            packed += piece.ljust(round_up(len(piece), ALIGNMENT), b"\0")
        places[buffer] = pieces[piece]
    return bytes(packed), places


def _site(call: KernelCall, constants: dict[Buffer, range]) -> SiteInfo:
    held = sum(len(constants.get(buffer, ())) for buffer in buffers_of(call))
    match call.kernel:
        case Steps(products=products):
            return SiteInfo(call.node, "recurrence", products[0].layout.precision if products else "fp32", held)
        case Products(phases=phases):
            first = phases[0]
            return SiteInfo(call.node, "recurrence" if first.has_gates else "dense", first.layout.precision, held)
        case Nest(reduced=reduced):
            return SiteInfo(call.node, "reduction" if reduced else "map", "fp32", held)
        case TopK():
            return SiteInfo(call.node, "top-k", "fp32", held)
    assert_never(call.kernel)


def _capacities_for(program: DriverProgram, sizes: Sequence[int]) -> list[int]:
    values: dict[Atom, Dim] = dict(zip(program.sizes, sizes, strict=True))
    return [high(substitute(capacity(dim, program.sizes), values)) for dim in program.output_dims]


def _described(plan: WorkspacePlan, lowering: Lowering) -> tuple[str, tuple[BufferInfo, ...]]:
    """The workspace's size and its parts, in the names of the dynamic dimensions."""
    parts = [BufferInfo(f"fixed{i}", place.start, len(place)) for i, place in enumerate(plan.fixed.values())]
    sizes = [slot_size(slot, lambda symbol: str(lowering.spell(symbol))) for slot in plan.slots]
    parts += [BufferInfo(f"slot{i}", f"after slot{i - 1}" if i else plan.fixed_bytes, n) for i, n in enumerate(sizes)]
    return " + ".join([str(plan.fixed_bytes), *sizes]), tuple(parts)
