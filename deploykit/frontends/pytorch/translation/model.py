"""A capture as a whole ONNX model."""

from collections.abc import Sequence

import numpy as np
import onnx_ir as ir

from deploykit.frontends.pytorch.capture.exporting import Capture
from deploykit.frontends.pytorch.translation.program import Program
from deploykit.frontends.pytorch.translation.scope import Scope, onnx_type
from deploykit.frontends.pytorch.translation.walk import Walk
from deploykit.graph.build import make_names_unique, new_model
from deploykit.graph.edit import prune
from deploykit.passes.opsets import OPSET
from deploykit.passes.standardize import IR_VERSION
from deploykit.samples import Tensor


def translated(capture: Capture, inputs: Sequence[Tensor], outputs: Sequence[str]) -> ir.Model:
    model, program = new_model("main_graph", OPSET), Program(capture)
    model.ir_version = IR_VERSION
    walk = Walk(program, g := Scope(model.graph, program.sizes))
    for handle, tensor in zip(capture.inputs, inputs, strict=True):
        walk.handles[handle] = value = g.input(tensor.name, np.dtype(tensor.dtype), tensor.shape)
        for axis, size in enumerate(tensor.shape):
            if isinstance(size, str) and capture.sizes[size] not in g.vectors:
                g.vectors[capture.sizes[size]] = g.Shape(value, start=axis, end=axis + 1)
    walk.run(program.main)
    g.prefix = ""
    for handle, name in zip(capture.outputs, outputs, strict=True):
        like, output = program.sent[handle], g.Identity(walk.handles[handle])
        output.name, output.dtype = name, onnx_type(like.example.dtype)
        output.shape = ir.Shape([size if isinstance(size, int) else None for size in like.shape])
        model.graph.outputs.append(output)
    prune(model.graph)
    # A weight that was transposed has left its own name free.
    for value in list(model.graph.initializers.values()):
        if (own := value.meta.get("weight")) and own not in model.graph.initializers:
            value.name = own
    make_names_unique(model.graph)
    return model
