"""Write an onnx-ir pass as a function, with what it needs of a model and what it ensures."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, ClassVar

import onnx_ir as ir

from deploykit.graph.build import all_values
from deploykit.passes.invariants import Invariant, has_unique_names, is_sorted

Rewrite = Callable[[ir.Model], ir.Model | None]
# Every pass needs these, and ensures them.
ALWAYS = (is_sorted, has_unique_names)


class Pass(ir.passes.InPlacePass):
    """The function edits the model, or returns a new one, whose graph then replaces the model's."""

    # The tests set this, and so check the invariants around every pass that they run.
    checks_invariants: ClassVar[bool] = False

    def __init__(self, rewrite: Rewrite, needs: Sequence[Invariant] = (), ensures: Sequence[Invariant] = ()) -> None:
        self.rewrite, self.name, self.__doc__ = rewrite, rewrite.__name__, rewrite.__doc__
        self.preconditions, self.postconditions = (*ALWAYS, *needs), (*ALWAYS, *ensures)

    def call(self, model: ir.Model) -> ir.passes.PassResult:
        before = _outline(model)
        if (result := self.rewrite(model)) is not None:
            model.graph, model.ir_version = result.graph, result.ir_version
        return ir.passes.PassResult(model, modified=_outline(model) != before)

    def requires(self, model: ir.Model) -> None:
        if broken := self._broken(self.preconditions, model):
            raise ir.passes.PreconditionError(f"{self.name} needs {broken}")

    def ensures(self, model: ir.Model) -> None:
        if broken := self._broken(self.postconditions, model):
            raise ir.passes.PostconditionError(f"{self.name} does not ensure {broken}")

    def _broken(self, invariants: Sequence[Invariant], model: ir.Model) -> str:
        return ", ".join(holds.__name__ for holds in invariants if self.checks_invariants and not holds(model))


def graph_pass(needs: Sequence[Invariant] = (), ensures: Sequence[Invariant] = ()) -> Callable[[Rewrite], Pass]:
    return partial(Pass, needs=needs, ensures=ensures)


def _outline(model: ir.Model) -> list[Any]:
    """All of a model but its tensors' data, which no pass changes under the same name and for the same nodes."""
    graph = model.graph
    nodes = [
        (
            node.name,
            node.op_identifier(),
            [value and value.name for value in node.inputs],
            {name: str(given.value) for name, given in node.attributes.items() if not _is_bulky(given)},
        )
        for node in graph.all_nodes()
    ]
    values = {value.name: (value.dtype, str(value.shape)) for value in all_values(graph)}
    edges = [[value.name for value in (*each.inputs, *each.outputs)] for each in (graph, *graph.subgraphs())]
    return [nodes, values, edges, dict(model.opset_imports), dict(model.metadata_props)]


def _is_bulky(given: ir.Attr) -> bool:
    return given.type in (ir.AttributeType.GRAPH, ir.AttributeType.TENSOR)
