"""A stage: an exported graph, and the source that it was held to."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass

import onnx_ir as ir

from deploykit.frontends.check import ExportCheck
from deploykit.frontends.source import Source
from deploykit.graph.build import Builder
from deploykit.graph.edit import by_name
from deploykit.graph.metadata import Metadata
from deploykit.graph.reference import Run
from deploykit.graph.shapes import dims
from deploykit.samples import Arrays
from deploykit.support.units import shape_text


@dataclass(frozen=True)
class Stage:
    model: ir.Model
    source: Source
    input: str  # which the stage before feeds
    output: str  # which feeds the next stage
    seen: Arrays  # the inputs and results of one call, as examples for the stages that follow
    check: ExportCheck | None = None  # once this very graph has been held to its source
    copy_of: str | None = None  # a bare cell's `output` is a copy of this state, which is all that its source gives
    keeps_name: bool = False  # whether its result takes the name of the output that feeds it

    @property
    def state(self) -> dict[str, str]:
        return Metadata.of(self.model).state

    @property
    def values(self) -> dict[str, ir.Value]:
        """The inputs and outputs that are no state."""
        graph, states = self.model.graph, {*self.state, *self.state.values()}
        return by_name(value for value in (*graph.inputs, *graph.outputs) if value.name not in states)

    def start(self, precise: bool = False) -> Run:
        """The source, as it is before a stream's first call."""
        source = self.source
        start = (source.precise if precise else None) or source.streams
        run = start() if start else source.run
        return lambda feeds: self.completed(run(feeds))

    def completed(self, results: Arrays) -> Arrays:
        return results | {self.output: results[self.copy_of]} if self.copy_of else results


def runs(start: Callable[[bool], Run], *parts: Stage) -> dict:
    """The fields of a `Source` that runs its parts' sources."""
    has_precise = any(part.source.precise for part in parts)

    def run(feeds: Arrays) -> Arrays:
        try:
            return start(False)(feeds)
        finally:
            start(False)  # which leaves a live module as it was

    return {"run": run, "streams": lambda: start(False), "precise": (lambda: start(True)) if has_precise else None}


def data_inputs(source: Source) -> dict[str, ir.Value]:
    return by_name(value for value in source.model.graph.inputs if value.name not in source.recipe.state)


def inline(b: Builder, graph: ir.Graph, given: Mapping[ir.Value, ir.Value]) -> list[ir.Value]:
    """Move a graph's work to the end of the builder's, with `given` for some inputs. The others become its own."""
    inputs, nodes, weights = list(graph.inputs), list(graph), list(graph.initializers.values())
    results = [given.get(value, value) for value in graph.outputs]
    for collection in (graph.outputs, graph.inputs, graph.initializers):
        collection.clear()
    for old, new in given.items():
        old.replace_all_uses_with(new)
    graph.remove(nodes)
    for weight in weights:
        weight.name = weight.name if weight in inputs else b.names.fresh(str(weight.name))
        b.graph.register_initializer(weight)
    b.graph.inputs.extend(value for value in inputs if value not in given)
    b.graph.extend(nodes)
    return results


def describe(value: ir.Value) -> str:
    dtype = value.dtype.numpy().name if value.dtype else ""
    return f"{dtype}{shape_text(dims(value))}"
