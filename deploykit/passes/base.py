"""Write an onnx-ir pass as a function."""

from collections.abc import Callable

import onnx_ir as ir

Rewrite = Callable[[ir.Model], ir.Model | None]


class Pass(ir.passes.InPlacePass):
    """A decorator. The function edits the model, or returns a new one, whose graph then replaces the model's."""

    def __init__(self, rewrite: Rewrite) -> None:
        self.rewrite, self.name, self.__doc__ = rewrite, rewrite.__name__, rewrite.__doc__

    def call(self, model: ir.Model) -> ir.passes.PassResult:
        if (result := self.rewrite(model)) is not None:
            model.graph, model.ir_version = result.graph, result.ir_version
        return ir.passes.PassResult(model, modified=True)
