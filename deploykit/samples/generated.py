"""Random samples that a model accepts: its tokens are in range, and its lengths fit its sequences."""

from collections.abc import Iterator

import numpy as np
import onnx_ir as ir

from deploykit.graph.edit import MOVES, RECURRENT
from deploykit.metadata import Metadata
from deploykit.samples.collection import Samples
from deploykit.samples.interface import Arrays, Interface, Tensor
from deploykit.symbolic.axes import is_batch

# Operators whose result holds values of their first input.
_PASS_VALUES_ON = {*MOVES, "Cast", "Pad"}
# Operators whose second input indexes an axis of their first.
INDEXES = {"Gather", "GatherElements", "GatherND", "ScatterElements", "ScatterND"}


def random_samples(
    model: ir.Model, count: int = 4, length: int = 32, seed: int = 0, interface: Interface | None = None
) -> Samples:
    """`length` is the value of each run-time size but the batch, and the number of calls in a stream."""
    interface, random = interface or Interface.of(model), np.random.default_rng(seed)
    values = {value.name: value for value in model.graph.inputs}
    sizes = {
        size: min(1 if is_batch(size) else length, limit or length) for size, (_, limit) in interface.bounds.items()
    }
    if interface.stream:  # its limit is that of one call, and a stream that is too short gives nothing to compare
        sizes[interface.stream] = length + max(4 * Metadata.of(model).warm_up, interface.least_length)

    def sample() -> Arrays:
        calls = (length,) * interface.stacks_calls
        return {t.name: _filled(t, values[t.name], calls, sizes, random).astype(t.dtype) for t in interface.inputs}

    return Samples((sample() for _ in range(count)), interface)


def _filled(
    tensor: Tensor, value: ir.Value, calls: tuple[int, ...], sizes: dict[str, int], random: np.random.Generator
) -> np.ndarray:
    shape = calls + tuple(sizes[dim] if isinstance(dim, str) else dim for dim in tensor.shape)
    kind, uses = np.dtype(tensor.dtype).kind, list(_uses(value))
    if kind == "b":
        return np.ones(shape)
    if tables := [node for node, slot in uses if node.op_type in INDEXES and slot == 1]:
        rows = min(_extent(node.inputs[0], node.attributes.get_int("axis", 0), sizes) or 1 for node in tables)
        return random.integers(0, rows, shape)
    if kind == "f":
        return random.standard_normal(shape)
    if len(tensor.shape) > 1:
        return random.integers(0, 2, shape)
    # An integer per row, which indexes nothing, is taken for a length.
    layers = [node for node, slot in uses if node.op_type in RECURRENT and slot == 4]
    steps = [n for node in layers if (n := _extent(node.inputs[0], node.attributes.get_int("layout", 0), sizes))]
    return np.full(shape, min(steps or [n for size, n in sizes.items() if size not in tensor.shape] or [1]))


def _uses(value: ir.Value) -> Iterator[tuple[ir.Node, int]]:
    """Each node and input slot that the elements of `value` reach unchanged."""
    pending, seen = [value], {value}
    while pending:
        for node, slot in pending.pop().uses():
            yield node, slot
            if node.op_type in ("Concat", "Where") or (node.op_type in _PASS_VALUES_ON and slot == 0):
                pending += [output for output in node.outputs if output not in seen]
                seen.update(node.outputs)


def _extent(value: ir.Value | None, axis: int, sizes: dict[str, int]) -> int | None:
    if value is None:
        return None
    shape = value.shape if value.const_value is None else value.const_value.shape
    if shape is None:
        producer = value.producer()
        return _extent(producer.inputs[0], axis, sizes) if producer and producer.op_type == "DequantizeLinear" else None
    dim = shape[axis]
    return dim if isinstance(dim, int) else sizes.get(str(dim.value))
