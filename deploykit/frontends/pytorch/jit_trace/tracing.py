"""Trace a method to ONNX. This is the one place that calls PyTorch's exporter."""

import io
import re
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir
import torch

from deploykit.errors import DeploykitError, stage
from deploykit.frontends.probes import Probe
from deploykit.frontends.pytorch.calling import Call
from deploykit.frontends.pytorch.jit_trace.trace_patches import DOMAIN, standing_in
from deploykit.frontends.pytorch.jit_trace.watch import Watch
from deploykit.frontends.pytorch.layers import Recurrence, write_recurrence
from deploykit.frontends.pytorch.user_code import explained
from deploykit.graph.build import Builder, make_names_unique, replace
from deploykit.graph.edit import operand, prune, remove
from deploykit.passes.opsets import OPSET
from deploykit.passes.standardize import refuse_foreign_operators, standardize
from deploykit.quiet import muted
from deploykit.samples import Arrays, Tensor

Shapes = list[list[int]]  # of each tensor in a trace


def traced(call: Call, inputs: Sequence[Tensor], outputs: Sequence[str], probes: Sequence[Probe]) -> ir.Model:
    """Traced at the first probe. It is traced once more for each run-time size, to see that nothing depends on it."""
    first = probes[0]
    shapes: list[Shapes] = []
    with warnings.catch_warnings(action="ignore"), torch.no_grad(), standing_in() as layers:
        script = _trace(call, first.feeds, watch := Watch(), shapes)
        for size, usual in first.sizes.items():
            if others := [probe for probe in probes if probe.sizes[size] != usual]:
                largest = max(others, key=lambda probe: probe.sizes[size])
                _trace(call, largest.feeds, Watch(watch.readings, size), shapes)
        # The exporter knows more ranks when it traces by itself, but it cannot trace into TorchScript.
        holds_script = any(isinstance(module, torch.jit.ScriptModule) for module in call.modules())
        with _watched(call, Watch(), lambda values: _forget_varying_sizes(values, shapes)):
            model = _converted(script if holds_script else call, call.tensors(first.feeds), inputs)
    _name_like_the_source(model.graph, inputs, outputs)
    _write_layers(model, layers, {module: name for name, module in call.model.named_modules()})
    standardize(model)
    prune(model.graph)
    refuse_foreign_operators(model)
    return model


def _trace(call: Call, feeds: Arrays, watch: Watch, shapes: list[Shapes]) -> Any:
    try:
        with _watched(call, watch, lambda values: shapes.append([value.type().sizes() for value in values])):
            return torch.jit.trace(call, call.tensors(feeds), check_trace=False, strict=False)
    except DeploykitError:
        raise
    except Exception as cause:
        raise DeploykitError(f"it runs, but cannot be traced: {explained(cause)}. Rewrite that line.") from cause


@contextmanager
def _watched(call: Call, watch: Watch, finish: Callable[[list[Any]], None]) -> Iterator[None]:
    """`finish` sees the trace's tensors. Under a watch, attention keeps off its fused path, which has no ONNX form."""

    def start(module: Any, tensors: tuple[torch.Tensor, ...]) -> None:
        watch.start(tensors)

    def stop(*_: Any) -> None:
        watch.stop()
        finish(list(_traced_tensors(torch._C._get_tracing_state().graph())))

    with call.register_forward_pre_hook(start), call.register_forward_hook(stop, always_call=True):
        yield


def _traced_tensors(block: Any) -> Iterator[Any]:
    for node in block.nodes():
        for inner in node.blocks():
            yield from _traced_tensors(inner)
        if not node.kind().startswith("prim::"):
            yield from (value for value in node.outputs() if value.isCompleteTensor())


def _forget_varying_sizes(values: list[Any], traces: list[Shapes]) -> None:
    """Where its own inference fails, as in nn.MultiheadAttention, the exporter takes traced sizes for constants."""
    aligned = all(len(shapes) == len(values) for shapes in traces)
    for index, value in enumerate(values):
        seen = [value.type().sizes(), *(shapes[index] for shapes in traces if aligned)]
        fixed = [
            size if aligned and all(s[axis : axis + 1] == [size] for s in seen) else None
            for axis, size in enumerate(seen[0])
        ]
        if None in fixed:
            value.setType(value.type().with_sizes(fixed))


def _converted(module: Any, tensors: tuple[torch.Tensor, ...], inputs: Sequence[Tensor]) -> ir.Model:
    # The newer exporter (dynamo=True) bakes the traced length into recurrent models.
    axes = {
        f"input:{index}": {axis: dim for axis, dim in enumerate(tensor.shape) if isinstance(dim, str)}
        for index, tensor in enumerate(inputs)
    }
    file = io.BytesIO()
    with stage("converting the traced model to ONNX"), muted():
        try:
            torch.onnx.export(
                module,
                tensors,
                file,
                dynamo=False,
                opset_version=OPSET,
                custom_opsets={DOMAIN: 1},
                input_names=list(axes),
                dynamic_axes=axes,
            )
        except torch.onnx.errors.OnnxExporterError as cause:
            said = re.split(r"\.\s|\s+\[Caused|, got '%", str(cause))[0].rstrip(".")
            if said.startswith("Failed to export a node"):  # the rest is a dump of PyTorch's graph
                said = "a run-time size is used where ONNX needs a number, such as a window's length"
            advice = (
                "Export its Python class instead: net.py:Class, with the TorchScript file as `weights`."
                if isinstance(module, torch.jit.ScriptModule)
                else "Write it with other operators, or leave it to the app."
            )
            raise DeploykitError(f"PyTorch says: {said}. {advice}") from cause
    return ir.from_proto(onnx.ModelProto.FromString(file.getvalue()))


def _write_layers(model: ir.Model, layers: Sequence[torch.nn.Module], names: dict[torch.nn.Module, str]) -> None:
    """Replace each stand-in operator."""
    builder = Builder(model.graph)
    for node in [node for node in model.graph.all_nodes() if node.domain == DOMAIN]:
        module, b = layers[node.attributes.get_int("layer", 0)], builder.before(node)
        b.prefix, kind = f"{names.get(module) or type(module).__name__.lower()}/", Recurrence.of(module)
        weights = {name: getattr(module, name).detach().numpy() for name in kind.weight_names}
        x, lengths, h, c = (operand(node, index) for index in range(4))
        for old, new in zip(node.outputs, write_recurrence(b, kind, weights, x, lengths, [h, c]), strict=False):
            replace(old, new)
        remove(node)


def _name_like_the_source(graph: ir.Graph, inputs: Sequence[Tensor], outputs: Sequence[str]) -> None:
    """An input that nothing reads stays in the interface, and an output gets a node of its own."""
    for node in graph.all_nodes():
        node.name = (node.name or "").removeprefix("/").removeprefix("model/")
    for name, weight in list(graph.initializers.items()):
        if name.removeprefix("model.") not in graph.initializers:
            weight.name = name.removeprefix("model.")
    found = {value.name: value for value in graph.inputs}
    graph.inputs[:] = [found.get(f"input:{index}") or ir.Value() for index in range(len(inputs))]
    for value, tensor in zip(graph.inputs, inputs, strict=True):
        value.name, value.shape = tensor.name, ir.Shape(tensor.shape)
        value.dtype = ir.DataType.from_numpy(np.dtype(tensor.dtype))
    for index, (result, name) in enumerate(zip(list(graph.outputs), outputs, strict=True)):
        graph.outputs[index] = output = ir.Value(name=name, type=result.type, shape=result.shape)
        graph.append(ir.node("Identity", [result], outputs=[output]))
    make_names_unique(graph)
