"""Find where an artifact leaves its reference, by making each layer's result an output of both graphs."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from deploykit.graph.build import Builder, constant_of
from deploykit.graph.operators import CONTROL, NORMALIZATIONS, PRODUCTS, TRANSFORMS, OperatorClass

# A body runs many times or never, so what is inside one counts as the Loop, Scan or If that holds it.
LAYERS = OperatorClass(PRODUCTS, NORMALIZATIONS, TRANSFORMS, CONTROL)
MAX_PROBES = 256


@dataclass(frozen=True)
class LayerAccuracy:
    name: str
    operator: str
    snr: float  # dB, of its worst result, with all the error of the layers before it


def add_probes(reference: ir.Model, compiled: ir.Model) -> dict[str, ir.Node]:
    """Give both graphs the same extra outputs. Returns each one's layer, in the order in which they run."""
    twins = {value.name: value for node in compiled.graph for value in node.outputs}
    values = [
        value
        for node in reference.graph
        if _is_layer(node)
        for value in node.outputs
        if value.name in twins and value.dtype == ir.DataType.FLOAT and (value.uses() or value.is_graph_output())
    ]
    probes, builders = {}, [Builder(reference.graph), Builder(compiled.graph)]
    for index, value in enumerate(values[:: len(values) // MAX_PROBES + 1]):
        name = f"deploykit_probe_{index}"
        for builder, source in zip(builders, (value, twins[value.name]), strict=True):
            probe = builder.Identity(source)
            probe.name, probe.type, probe.shape = name, value.type, value.shape
            builder.graph.outputs.append(probe)
        probes[name] = value.producer()
    return {name: node for name, node in probes.items() if node is not None}


def pooled(calls: Sequence[dict[str, np.ndarray]], probes: Iterable[str]) -> dict[str, np.ndarray]:
    """Each probe's values in all of a stream's calls, by channel if it has a fixed number of them.

    Unlike a real output, a layer's result may change any of its sizes from call to call.
    """
    found = {}
    for name in probes:
        parts = [np.atleast_1d(call[name]) for call in calls if call[name].size] or [np.zeros(1, np.float32)]
        widths = {part.shape[-1] for part in parts}
        found[name] = np.concatenate([part.reshape(-1, min(widths) if len(widths) == 1 else 1) for part in parts])
    return found


def layers_of(probes: dict[str, ir.Node], snr: dict[str, float | None]) -> tuple[LayerAccuracy, ...]:
    found: dict[ir.Node, list[float]] = {}
    for name, node in probes.items():
        if (figure := snr[name]) is not None:
            found.setdefault(node, []).append(figure)
    return tuple(LayerAccuracy(str(node.name), node.op_type, min(figures)) for node, figures in found.items())


def _is_layer(node: ir.Node) -> bool:
    embedding = node.op_type == "Gather" and constant_of(node.inputs[0]) is not None
    return node.op_type in LAYERS or embedding
