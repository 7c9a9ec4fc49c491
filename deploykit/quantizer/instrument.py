"""Rewrite a program so that its caller chooses, on each call, every weight's bytes and the kernel that reads them."""

from collections.abc import Sequence
from dataclasses import replace

import onnx_ir as ir

from deploykit.compiler.ir.expr import Buffer, Load, Lookup
from deploykit.compiler.ir.kernel import Loop, Product, Products
from deploykit.compiler.ir.program import Block, Branch, Call, External, Program, Repeat, blocks_of, statements
from deploykit.graph.build import Builder
from deploykit.symbolic import dims
from deploykit.symbolic.dims import Symbol

# fp16 needs none of its own: the fp32 kernel gives the same bits from weights that were rounded to it.
KERNELS = ("int8", "int8x15", "fp32")
# What a program reports through `External`. Matrix i adds `EVENTS * i` to the region.
DECISION, PASS, ROW = range(EVENTS := 3)
# Operators that turn floats into integers, from the most telling down.
_DECIDING = ({"ArgMax", "ArgMin", "TopK"}, {"Greater", "GreaterOrEqual", "Less", "LessOrEqual"})


def report_decisions(model: ir.Model) -> None:
    """Report the scores behind the model's choices, as their dense elements and their count."""
    for operators in _DECIDING:
        nodes = [node for node in model.graph.all_nodes() if node.op_type in operators]
        builder = Builder(model.graph)
        for node in nodes:
            b = builder.before(node)
            scores = b.Cast(node.inputs[0], to=ir.DataType.FLOAT)
            b.op("External", scores, b.Size(scores), outputs=0, domain="deploykit", region=DECISION)
        if nodes:
            return


def add_switches(program: Program, buffers: Sequence[Buffer]) -> None:
    """The caller then passes `buffers` behind its tensors, and more numbers behind its sizes.

    The first says whether to report the rows that are multiplied. Each other is one buffer's place in `KERNELS`.
    """
    watching, switches = Symbol(0, 1), [Symbol(0, len(KERNELS) - 1) for _ in buffers]
    program.sizes += [watching, *switches]
    program.tensors += buffers

    def switched(product: Product, node: str) -> Block:
        number = buffers.index(product.weights.buffer)
        int8, wide, fp32 = (
            Call(Products(Loop.over(1), (replace(product, layout=replace(product.layout, precision=name)),)), node)
            for name in KERNELS
        )
        floats_or_wide = Branch(switches[number] - 1, [fp32], [wide])
        # A step that goes in turns has one row, however many turns it takes, and the opening sweep has none.
        turn = product.sweep
        reporting = (
            watching * dims.clamp(1 - turn.finished, 0, 1) * dims.clamp(turn.step + 1, 0, 1) if turn else watching
        )
        return [
            Branch(reporting, _reported(product, number, node), []),
            Branch(switches[number], [floats_or_wide], [int8]),
        ]

    for block in [program.body, *(inner for each in statements(program.body) for inner in blocks_of(each))]:
        for place, statement in enumerate(block):
            match statement:
                # A step at a time, since a recurrence overwrites the rows that it multiplies.
                case Call(Products(steps, phases), node) if phases[0].weights.buffer in buffers:
                    body = [each for phase in phases for each in switched(phase, node)]
                    block[place] = Repeat(steps.index, steps.extent, body)


def _reported(product: Product, number: int, node: str) -> Block:
    source, body = product.source, Block()
    if product.taps or any(
        isinstance(atom, Lookup) for atom in dims.atoms_of(source.offset)
    ):  # only a kernel can follow
        row = Buffer("float32", product.layout.depth)
        source, body = Load(row, 0), [Call(product.copy_of_row(row), node)]
    body.append(External(EVENTS * number + ROW, (source,), ()))
    return [
        External(EVENTS * number + PASS, (product.weights,), ()),
        Repeat(product.rows.index, product.rows.extent, body),
    ]
