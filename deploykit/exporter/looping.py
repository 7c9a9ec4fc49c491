"""The recipe's `loop`: repeat a step over a whole sequence."""

import onnx_ir as ir

from deploykit.errors import DeploykitError
from deploykit.exporter.shapes import dims, size_names
from deploykit.graph.build import Builder, make_names_unique, new_model
from deploykit.graph.reference import first_state
from deploykit.metadata import Metadata


def looped(step: ir.Model, size: str, streamed: bool) -> ir.Model:
    """Inputs and results gain a leading axis, `size`, just as the step's samples have. If `streamed`, states stay."""
    metadata = Metadata.of(step)
    if not metadata.state:
        raise DeploykitError("`loop` repeats a step, so it needs [state]: each state input = its next value.")
    if size in size_names(step):
        raise DeploykitError(f"`loop` adds the size {size}, which the step has already. Leave it out of [shape].")
    model = new_model(str(step.graph.name), step.opset_imports[""])
    model.ir_version = step.ir_version
    b, body = Builder(model.graph), step.graph.clone()
    inputs, outputs = ({value.name: value for value in values} for values in (body.inputs, body.outputs))
    states, updates = [inputs[name] for name in metadata.state], [outputs[name] for name in metadata.state.values()]
    frames = [value for value in body.inputs if value not in states]
    results = [value for value in body.outputs if value not in updates]

    sequences = [b.input(str(value.name), value.dtype, [size, *dims(value)]) for value in frames]
    firsts = [_state_input(b, value) if streamed else b.constant(first_state(value), "first") for value in states]
    for value in states:
        body.initializers.pop(str(value.name), None)
        value.const_value = None
    body.inputs[:] = [*states, *frames]
    body.outputs.clear()
    Builder(body).finish(*updates, *results)

    scanned = b.Scan(*firsts, *sequences, body=body, num_scan_inputs=len(frames), outputs=len(body.outputs))
    for outer, inner in zip(scanned, [*updates, *results], strict=True):
        outer.name, outer.type = inner.name, inner.type
        outer.shape = ir.Shape([size] * (inner in results) + dims(inner))
    b.finish(*scanned[len(states) :], *(scanned[: len(states)] if streamed else ()))
    make_names_unique(model.graph)
    metadata.model_copy(update={"stream": size} if streamed else {"state": {}}).store(model)
    return model


def _state_input(b: Builder, state: ir.Value) -> ir.Value:
    value = b.input(str(state.name), state.dtype, dims(state))
    if state.const_value is not None:
        value.const_value = ir.tensor(state.const_value.numpy(), name=value.name)
        b.graph.register_initializer(value)
    return value
