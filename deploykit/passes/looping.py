"""The recipe's `loop`: repeat a step over a whole sequence."""

from typing import Any

import numpy as np
import onnx_ir as ir

from deploykit.errors import DeploykitError
from deploykit.graph.build import Builder, make_names_unique, new_model_like
from deploykit.graph.edit import by_name
from deploykit.graph.loops import make_scan_body
from deploykit.graph.metadata import Metadata
from deploykit.graph.reference import Reference, Run, first_state
from deploykit.graph.shapes import dims, size_names
from deploykit.samples import Arrays


def looped(step: ir.Model, size: str, streamed: bool) -> ir.Model:
    """Inputs and results gain a leading axis, `size`, just as the step's samples have. If `streamed`, states stay."""
    metadata = Metadata.of(step)
    if not metadata.state:
        raise DeploykitError("`loop` repeats a step, so it needs [state]: each state input = its next value.")
    if size in size_names(step):
        raise DeploykitError(f"`loop` adds the size {size}, which the step has already. Leave it out of [shape].")
    model = new_model_like(step)
    b, body = Builder(model.graph), step.graph.clone()
    inputs, outputs = by_name(body.inputs), by_name(body.outputs)
    states, updates = [inputs[name] for name in metadata.state], [outputs[name] for name in metadata.state.values()]
    frames = [value for value in body.inputs if value not in states]
    results = [value for value in body.outputs if value not in updates]

    sequences = [b.input(str(value.name), value.dtype, [size, *dims(value)]) for value in frames]
    firsts = [b.state(str(x.name), first_state(x)) if streamed else _first(b, x, sequences) for x in states]
    make_scan_body(body, states, frames, [*updates, *results])

    scanned = b.Scan(*firsts, *sequences, body=body, num_scan_inputs=len(frames), outputs=len(body.outputs))
    for outer, inner in zip(scanned, [*updates, *results], strict=True):
        outer.name, outer.type = inner.name, inner.type
        outer.shape = ir.Shape([size] * (inner in results) + dims(inner))
    b.finish(*scanned[len(states) :], *(scanned[: len(states)] if streamed else ()))
    make_names_unique(model.graph)
    metadata.model_copy(update={"stream": size} if streamed else {"state": {}}).store(model)
    return model


def stepped(step: ir.Model) -> Run:
    """What the looped model must give: the step's results, one call a frame."""
    reference, state = Reference(step), Metadata.of(step).state
    inputs = by_name(step.graph.inputs)

    def run(sample: Arrays) -> Arrays:
        sizes = {dim: n for name, x in sample.items() for dim, n in zip(dims(inputs[name]), x.shape[1:], strict=True)}
        shapes: dict[str, Any] = {name: [sizes.get(dim, dim) for dim in dims(inputs[name])] for name in state}
        calls = list(reference.interface.calls(sample))
        calls[0] |= {name: np.broadcast_to(first_state(inputs[name]), shapes[name]) for name in state}
        return reference.interface.join(reference.run_stream(calls))

    return run


def _first(b: Builder, state: ir.Value, sequences: list[ir.Value]) -> ir.Value:
    """A dynamic dimension, such as the batch, comes from an input that shares it."""
    shape: list[Any] = []
    for dim in dims(state):
        sharers = [(x, dims(x).index(dim)) for x in sequences if dim in dims(x)]
        if isinstance(dim, str) and not sharers:
            raise DeploykitError(f"no input shares the size {dim} of the state {state.name!r}. Make it a number.")
        shape.append([dim] if isinstance(dim, int) else b.Gather(b.Shape(sharers[0][0]), [sharers[0][1]]))
    first = b.constant(first_state(state), "first")
    return b.Expand(first, b.Concat(*shape, axis=0)) if shape else first
