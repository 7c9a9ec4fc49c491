"""From a call to its ONNX graph."""

from collections.abc import Sequence

import onnx_ir as ir

from deploykit.errors import CheckFailed, DeploykitError, stage
from deploykit.frontends.check import check_results
from deploykit.frontends.probes import Probe, Sizes
from deploykit.frontends.pytorch.calling import Call
from deploykit.frontends.pytorch.capture.exporting import captured
from deploykit.frontends.pytorch.capture.recording import Choices, Refused
from deploykit.frontends.pytorch.translation import translated
from deploykit.graph.edit import ancestors, prune, reads
from deploykit.samples import Tensor


def next_name(state: str) -> str:
    return f"{state}_next"


def graph_of(call: Call, inputs: Sequence[Tensor], outputs: Sequence[str], probes: Sequence[Probe]) -> ir.Model:
    """`call.state` ends up with just the states that the graph has."""
    model = _exported(call, inputs, outputs, probes)
    _drop_unread_states(model, call, outputs)
    return model


def _exported(call: Call, inputs: Sequence[Tensor], outputs: Sequence[str], probes: Sequence[Probe]) -> ir.Model:
    # At the largest sizes, no length inside the model is 0 or 1, which PyTorch would take for granted.
    sizes, choices = {name: max(probe.sizes[name] for probe in probes) for name in probes[0].sizes}, Choices()
    try:
        return _attempt(call, inputs, outputs, probes, sizes, choices)
    except DeploykitError:
        if not choices.has_rolled_fixed_length:
            raise
    return _attempt(call, inputs, outputs, probes, sizes, Choices(rolls_fixed_lengths=False))


def _attempt(
    call: Call,
    inputs: Sequence[Tensor],
    outputs: Sequence[str],
    probes: Sequence[Probe],
    sizes: Sizes,
    choices: Choices,
) -> ir.Model:
    try:
        while True:
            tensors, names = _interface(call, inputs, outputs)
            capture = captured(call, tensors, sizes, choices)
            if not (missed := call.state.missed(capture.changed)):
                break
            call.state.add(missed, [*call.names, *outputs])
        with stage("writing the captured program as ONNX"):
            model = translated(capture, tensors, names)
    except Refused as refusal:
        raise DeploykitError(str(refusal)) from refusal
    _check(model, call, outputs, probes)
    return model


def _interface(call: Call, inputs: Sequence[Tensor], outputs: Sequence[str]) -> tuple[list[Tensor], list[str]]:
    states = [Tensor(name, first.dtype.name, first.shape) for name, first in call.state.first_values().items()]
    return [*inputs, *states], [*outputs, *(next_name(state.name) for state in states)]


def _check(model: ir.Model, call: Call, outputs: Sequence[str], probes: Sequence[Probe]) -> None:
    """So that a fault here leaves the other route to try. The export is checked again once it is simplified."""
    firsts = call.state.first_values()
    try:
        check_results(
            model,
            [Probe(x.sizes, x.feeds | firsts, dict(zip(outputs, x.results.values(), strict=True))) for x in probes],
        )
    except CheckFailed as failure:
        cause = str(failure).partition(" Try `simplify")[0]
        raise CheckFailed(f"{cause} Try fixed sizes in [shape].") from failure


def _drop_unread_states(model: ir.Model, call: Call, outputs: Sequence[str]) -> None:
    """Such as an attribute that only keeps the last attention weights, for a plot."""
    graph, needed = model.graph, set(outputs)
    while True:
        nodes = ancestors([value for value in graph.outputs if value.name in needed], stop=lambda value: False)
        read = {value.name for node in nodes for value in reads(node) if value.is_graph_input()}
        if (more := {next_name(name) for name in call.state.first_values() if name in read}) <= needed:
            break
        needed |= more
    unread = call.state.first_values().keys() - read
    call.state.drop(unread)
    graph.outputs[:] = [value for value in graph.outputs if value.name in needed]
    prune(graph)
    graph.inputs[:] = [value for value in graph.inputs if value.name not in unread]
