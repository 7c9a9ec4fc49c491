"""An ONNX Loop, written as plain assignments."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

from deploykit.graph.build import Builder


class Loop:
    """`carry` each variable, build `body`, `update` each variable, then `close`."""

    def __init__(self, outer: Builder) -> None:
        self.outer = outer
        self.body = outer.subgraph("loop")
        self.index = self.body.input("index", np.int64, [])
        self._running = self.body.input("running", np.bool_, [])
        self._first: dict[ir.Value, ir.Value] = {}
        self._next: dict[ir.Value, ir.Value] = {}

    def carry(self, name: str, first: ir.Value, dtype: Any) -> ir.Value:
        variable = self.body.input(name, dtype)
        self._first[variable] = first
        return variable

    def update(self, variable: ir.Value, value: ir.Value) -> None:
        self._next[variable] = value

    def close(
        self, trips: int | ir.Value, proceed: ir.Value | None = None, collect: Sequence[ir.Value] = ()
    ) -> dict[ir.Value, ir.Value]:
        """Each variable's last value, and each collected value stacked over the trips."""
        running = self._running if proceed is None else proceed
        body = self.body.finish(running, *(self._next[variable] for variable in self._first), *collect)
        keys = [*self._first, *collect]
        results = self.outer.Loop(trips, True, *self._first.values(), body=body, outputs=len(keys))
        return dict(zip(keys, results if len(keys) > 1 else [results], strict=True))
