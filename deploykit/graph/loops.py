"""Build a Loop, or rebuild a Loop or a Scan from its parts."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

from deploykit.graph.build import Builder, replace
from deploykit.graph.edit import ScanParts, remove


class LoopBuilder:
    """A Loop as assignments: `carry` each variable, build `body`, `update` each variable, then `close`."""

    def __init__(self, outer: Builder) -> None:
        self.outer = outer
        self.body = outer.subgraph("loop")
        self.index = self.body.input("index", np.int64, [])
        self._running = self.body.input("running", np.bool_, [])
        self._first: dict[ir.Value, ir.Value] = {}
        self._next: dict[ir.Value, ir.Value] = {}

    def carry(self, name: str, first: ir.Value, dtype: Any, shape: Sequence[int] | None = None) -> ir.Value:
        variable = self.body.input(name, dtype, shape)
        self._first[variable] = first
        return variable

    def update(self, variable: ir.Value, value: ir.Value) -> None:
        self._next[variable] = value

    def close(
        self, iterations: int | ir.Value, proceed: ir.Value | None = None, collect: Sequence[ir.Value] = ()
    ) -> dict[ir.Value, ir.Value]:
        """Each variable's last value, and each collected value stacked over the iterations."""
        running = self._running if proceed is None else proceed
        body = self.body.finish(running, *(self._next[variable] for variable in self._first), *collect)
        keys = [*self._first, *collect]
        results = self.outer.Loop(iterations, True, *self._first.values(), body=body, outputs=len(keys))
        return dict(zip(keys, results, strict=True))


def make_scan_body(graph: ir.Graph, states: list[ir.Value], frames: list[ir.Value], outputs: list[ir.Value]) -> None:
    """Of a model's graph. The Scan gives the states their first values, and `outputs` start with their next ones."""
    for state in states:
        graph.initializers.pop(str(state.name), None)
        state.const_value = None
    graph.inputs[:] = [*states, *frames]
    graph.outputs.clear()
    Builder(graph).finish(*outputs)


def rebuild_loop(b: Builder, node: ir.Node, op_type: str, parts: ScanParts) -> None:
    """Put a new Loop or Scan around the same body."""
    body, is_loop = parts.body, op_type == "Loop"
    results = [*body.outputs[:is_loop], *(each.new for each in parts.carried), *(each.step for each in parts.outputs)]
    old = [*(each.last for each in parts.carried), *(each.sequence for each in parts.outputs)]
    if not old:
        return
    body.inputs[:] = [*body.inputs[: 2 * is_loop], *(c.old for c in parts.carried), *(s.step for s in parts.inputs)]
    body.outputs.clear()
    inner = b.subgraph("body")
    inner.graph = body
    attributes = {"body": inner.finish(*results)} | ({} if is_loop else _layout(parts))
    inputs = [*node.inputs[: 2 * is_loop], *(c.first for c in parts.carried), *(s.sequence for s in parts.inputs)]
    rebuilt = ir.node(op_type, inputs, attributes, outputs=[ir.Value(name=b.names.fresh(str(v.name))) for v in old])
    rebuilt.name, node.name = node.name, None
    node.attributes.clear()
    node.prepend(rebuilt)
    for value, new in zip(old, rebuilt.outputs, strict=True):
        replace(value, new)
    remove(node)


def _layout(parts: ScanParts) -> dict:
    layout: dict = {"num_scan_inputs": len(parts.inputs)}
    for side, sequences in (("input", parts.inputs), ("output", parts.outputs)):
        if sequences:
            layout[f"scan_{side}_axes"] = [scanned.axis for scanned in sequences]
            layout[f"scan_{side}_directions"] = [scanned.backwards for scanned in sequences]
    return layout


def time_to(axis: int, rank: int) -> list[int]:
    """The permutation that moves the first axis there."""
    return [*range(1, axis + 1), 0, *range(axis + 1, rank)]
