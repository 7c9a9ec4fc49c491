"""Loops, branches, calls and resource variables."""

from typing import Any

import onnx_ir as ir

from deploykit.frontends.tflite.operation import Operation, rule
from deploykit.graph.build import Builder
from deploykit.graph.facts import Facts


@rule("WHILE")
def _while(op: Operation) -> list[Any]:
    """What the body hands on unchanged, such as weights and input sequences, is read from outside."""
    walk, body, step = op.walk, op.b.subgraph("body"), op.walk.subgraphs[op.options.bodySubgraphIndex]

    def goes_on(b: Builder, values: list[Any]) -> ir.Value:
        (flag,) = walk.inline(b, condition := op.options.condSubgraphIndex, values)
        return _flag(b, flag, walk.subgraphs[condition].outputs[0].shape)

    body.input("iteration", ir.DataType.INT64, [])
    body.input("running", ir.DataType.BOOL, [])
    changing = [slot for slot, (old, new) in enumerate(zip(step.inputs, step.outputs, strict=True)) if old is not new]
    old = _with(op.inputs, {slot: body.input("carried", step.inputs[slot].dtype) for slot in changing})
    new = walk.inline(body, op.options.bodySubgraphIndex, old)
    graph = body.finish(goes_on(body, new), *(new[slot] for slot in changing))
    first = [op.inputs[slot] for slot in changing]
    last = op.b.Loop(None, goes_on(op.b, op.inputs), *first, body=graph, outputs=len(changing))
    return _with(op.inputs, dict(zip(changing, last, strict=True)))


@rule("IF")
def _if(op: Operation) -> list[ir.Value]:
    def branch(index: int) -> ir.Graph:
        b = op.b.subgraph("branch")
        return b.finish(*op.walk.inline(b, index, op.inputs[1:]))

    then, otherwise = branch(op.options.thenSubgraphIndex), branch(op.options.elseSubgraphIndex)
    flag = _flag(op.b, op.inputs[0], op.shape(0))
    return list(op.b.If(flag, then_branch=then, else_branch=otherwise, outputs=len(op.operator.outputs)))


def _flag(b: Builder, value: ir.Value, shape: list[int]) -> ir.Value:
    return b.Reshape(value, []) if shape else value


def _with(values: list[Any], changes: dict[int, ir.Value]) -> list[Any]:
    return [changes.get(slot, value) for slot, value in enumerate(values)]


@rule("STABLEHLO_COMPOSITE")
def _composite(op: Operation) -> list[Any]:
    return op.walk.inline(op.b, op.options.decompositionSubgraphIndex, op.inputs)


@rule("CALL_ONCE")
def _call_once(op: Operation) -> list[Any]:
    """It gives the variables their first values."""
    op.walk.inline(op.b, op.options.initSubgraphIndex, [])
    facts, variables = Facts(ir.Model(op.b.graph, ir_version=10)), op.walk.variables
    firsts = {value: data for value in variables.written if (data := facts[value].data) is not None}
    if firsts.keys() != set(variables.written):
        raise op.refusal("a variable's first value is not constant")
    variables.take_as_first(firsts)
    return []


@rule("VAR_HANDLE")
def _var_handle(op: Operation) -> str:
    return b"/".join(filter(None, [op.options.container, op.options.sharedName])).decode(errors="replace")


@rule("READ_VARIABLE")
def _read_variable(op: Operation) -> ir.Value:
    return op.walk.variables.read(op.inputs[0], op.result)


@rule("ASSIGN_VARIABLE")
def _assign_variable(op: Operation) -> list[Any]:
    op.walk.variables.write(op.b, *op.inputs)
    return []
