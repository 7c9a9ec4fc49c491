"""A capture as a whole ONNX model."""

from collections.abc import Sequence

import numpy as np
import onnx_ir as ir

from deploykit.frontends.pytorch.capture.exporting import Capture
from deploykit.frontends.pytorch.translation.aliases import refuse_lost_writes
from deploykit.frontends.pytorch.translation.numbers import evaluated
from deploykit.frontends.pytorch.translation.program import Program
from deploykit.frontends.pytorch.translation.rules import rule_name
from deploykit.frontends.pytorch.translation.scope import Scope, numpy_type, onnx_type
from deploykit.frontends.pytorch.translation.walk import Walk
from deploykit.graph.build import make_names_unique, new_model
from deploykit.graph.checks import checked
from deploykit.graph.corrections import OF_NAN, corrected
from deploykit.graph.edit import prune
from deploykit.passes.opsets import OPSET
from deploykit.passes.standardize import IR_VERSION
from deploykit.samples import Tensor

_NAN_TESTS = {"isnan", "isfinite", "nan_to_num", "nansum", "nanmean", "nanmedian", "nanquantile", "fmax", "fmin"}


def next_name(state: str) -> str:
    return f"{state}_next"


def translated(capture: Capture, inputs: Sequence[Tensor], outputs: Sequence[str]) -> ir.Model:
    """The states that its results depend on follow the inputs, and their next values follow the outputs."""
    model, program = new_model("main_graph", OPSET), Program(capture)
    model.ir_version = IR_VERSION
    refuse_lost_writes(program, capture)
    states = [state for state in capture.states if state.parameter in program.live]
    walk = Walk(program, g := Scope(model.graph, program.sizes, evaluated))
    for handle, tensor in zip(capture.inputs, inputs, strict=True):
        walk.handles[handle] = value = g.input(tensor.name, np.dtype(tensor.dtype), tensor.shape)
        for axis, size in enumerate(tensor.shape):
            if isinstance(size, str) and capture.sizes[size] not in g.vectors:
                g.vectors[capture.sizes[size]] = g.Shape(value, start=axis, end=axis + 1)
    for state in states:
        walk.handles[state.parameter] = g.input(
            state.name, onnx_type(program.sent[state.next].dtype), state.first.shape
        )
    walk.run(program.main)
    g.prefix = ""
    results = {**dict(zip(outputs, capture.outputs, strict=True)), **{next_name(x.name): x.next for x in states}}
    for name, handle in results.items():
        like, value = program.sent[handle], walk.handles[handle]
        if capture.failed and not model.graph.outputs:
            value = checked(g, value, numpy_type(like.dtype), walk.handles[capture.failed])
        output = g.Identity(value)
        output.name, output.dtype = name, onnx_type(like.dtype)
        output.shape = ir.Shape([size if isinstance(size, int) else None for size in like.shape])
        model.graph.outputs.append(output)
    prune(model.graph)
    # A weight that was transposed has left its own name free.
    for value in list(model.graph.initializers.values()):
        if (own := value.meta.get("weight")) and own not in model.graph.initializers:
            value.name = own
    make_names_unique(model.graph)
    # A model that expects NaN gets a file that passes it on in any runtime. The others keep their plain operators.
    return corrected(model, OF_NAN) if _tests_for_nan(program) else model


def _tests_for_nan(program: Program) -> bool:
    calls = ((rule_name(step.action), step.operands) for step in program.steps_in(program.main))
    return any(name in _NAN_TESTS or (name in ("eq", "ne") and given[:1] == given[1:]) for name, given in calls)
