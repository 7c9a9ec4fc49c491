"""Masked steps: how a loop's body spells them, and how a standard layer skips them."""

from typing import NamedTuple

import onnx_ir as ir

from deploykit.graph.build import Builder
from deploykit.graph.edit import operands, operator
from deploykit.graph.facts import Facts
from deploykit.passes.cells.views import is_view, rows_source, size_of
from deploykit.symbolic.dims import product


class Mask(NamedTuple):
    """One truth value for each row."""

    flags: ir.Value
    inverted: bool = False

    def opposite(self) -> "Mask":
        return Mask(self.flags, not self.inverted)


class MaskedChoice(NamedTuple):
    """Rows of `taken` where the mask holds, and elsewhere of `kept`, or zeros."""

    mask: Mask
    taken: ir.Value
    kept: ir.Value | None = None


def choice(value: ir.Value, facts: Facts) -> MaskedChoice | None:
    """Written with Where or, as tf2onnx does, as a sum of products with the mask and its opposite."""
    node = value.producer()
    if node is None or operator(node) not in ("Where", "Mul", "Add"):
        return None
    if node.op_type == "Add":
        one, other = (_product(part, value, facts) for part in operands(node))
        return one._replace(kept=other.taken) if one and other and one.mask == other.mask.opposite() else None
    if node.op_type == "Mul":
        return _product(value, value, facts)
    flags, taken, kept = operands(node)
    mask = _mask(flags, value, facts)
    return mask and MaskedChoice(mask, taken, kept)


def _product(value: ir.Value, result: ir.Value, facts: Facts) -> MaskedChoice | None:
    node = rows_source(value, facts).producer()
    if node is not None and operator(node) == "Mul" and facts.shape(node.outputs[0]) == facts.shape(result):
        for flags, taken in (operands(node), operands(node)[::-1]):
            if mask := _mask(flags, result, facts):
                return MaskedChoice(mask, taken)
    return None


def _mask(value: ir.Value, result: ir.Value, facts: Facts) -> Mask | None:
    rows = facts.shape(result)[:-1]
    if not rows or facts.shape(value)[:-1] != rows:
        return None
    found, inverted = None, False
    while True:
        is_column = size_of(value, facts) == product(rows)
        if is_column and facts.dtype(value) == ir.DataType.BOOL:
            found = Mask(value, inverted)
        if (node := value.producer()) is None:
            return found
        kind, inputs = operator(node), operands(node)
        if kind == "Not" or (kind == "Sub" and facts.fill(inputs[0]) == 1):
            value, inverted = inputs[-1], not inverted
            is_aligned = facts.shape(value) == facts.shape(node.outputs[0])
        else:
            repeats = kind in ("Expand", "Tile") and facts.shape(inputs[0]) == (*rows, 1)
            is_aligned = kind == "Cast" or repeats or (is_column and is_view(node, facts))
            value = inputs[0] if is_aligned else value
        if not is_aligned:
            return found


class Packing:
    """Moves each row's valid steps to the front, in order, where `sequence_lens` can tell a layer about them."""

    def __init__(self, b: Builder, valid: ir.Value) -> None:
        """`valid` is boolean, [time, batch]."""
        self._b = b
        self.so_far = b.CumSum(b.Cast(valid, to=ir.DataType.INT64), 0)
        self.counts = b.Gather(self.so_far, -1, axis=0)
        self._latest = b.Max(b.Sub(self.so_far, 1), 0)
        times = b.Range(0, b.Gather(b.Shape(valid), 0), 1)
        times = b.Expand(b.Unsqueeze(times, [1]), b.Shape(valid))
        # Skipped steps go behind the valid ones, so that no place is written twice.
        places = b.Where(valid, self._latest, b.Add(self.counts, b.Sub(times, self.so_far)))
        self._order = b.ScatterElements(times, places, times, axis=0)

    def pack(self, sequence: ir.Value) -> ir.Value:
        """Sequences are [time, batch, width]."""
        return self._gather(sequence, self._order)

    def unpack(self, sequence: ir.Value) -> ir.Value:
        """A skipped step gets the latest valid one, or the first if there has been none."""
        return self._gather(sequence, self._latest)

    def _gather(self, sequence: ir.Value, times: ir.Value) -> ir.Value:
        b = self._b
        return b.GatherElements(sequence, b.Expand(b.Unsqueeze(times, [2]), b.Shape(sequence)), axis=0)
