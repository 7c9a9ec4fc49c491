"""Replace a Scan around one-step LSTM, GRU or RNN nodes with layers that take the whole sequence."""

from contextlib import suppress
from functools import cache
from typing import Any, NamedTuple

import numpy as np
import onnx_ir as ir

from deploykit.graph.bodies import Vmap, dependents
from deploykit.graph.build import BEFORE_START, Builder, make_names_unique, replace
from deploykit.graph.edit import (
    CarriedValue,
    attribute,
    find,
    is_used,
    operand,
    operands,
    operator,
    prune,
    scan_parts,
)
from deploykit.graph.facts import Facts, Unknown
from deploykit.graph.facts.rebuild import reshape
from deploykit.graph.known import known
from deploykit.graph.loops import time_to
from deploykit.graph.operators import RECURRENT, record_of
from deploykit.passes.base import graph_pass
from deploykit.passes.cells.masks import Mask, MaskedChoice, Packing, choice
from deploykit.passes.cells.views import size_of, source
from deploykit.passes.invariants import carries_only_what_changes, is_standardized
from deploykit.passes.opsets import has_usual_opset
from deploykit.symbolic.sizes import Shape


@graph_pass(needs=[is_standardized, has_usual_opset, carries_only_what_changes])
def fuse_scans(model: ir.Model) -> None:
    if scans := find(model.graph, "Scan"):
        b, facts = Builder(model.graph), Facts(model)
        for node in scans:
            _fuse_scan(b, node, facts)
        prune(model.graph)
        make_names_unique(model.graph)


def _fuse_scan(b: Builder, node: ir.Node, facts: Facts) -> None:
    """All of the body must be layers, masks or work on single steps. If not, the Scan stays."""
    parts = scan_parts(node)
    if not any(operator(inner) in RECURRENT for inner in parts.body):
        return
    with suppress(Unknown):
        lifter = _Lifter(b.before(node), node, facts)
        results = {each.last: lifter.last(each) for each in parts.carried if is_used(each.last)}
        for each in parts.outputs:
            rank = len(facts.shape(each.sequence))
            sequence = _reversed(lifter.b, lifter.sequence(each.step, None), each.backwards)
            results[each.sequence] = _transposed(lifter.b, sequence, time_to(each.axis % rank, rank))
        for old, new in results.items():
            facts[new] = facts[old]
            replace(old, new)


def _reversed(b: Builder, sequence: ir.Value, backwards: int) -> ir.Value:
    return b.Slice(sequence, [-1], [BEFORE_START], [0], [-1]) if backwards else sequence


def _transposed(b: Builder, value: ir.Value, order: list[int]) -> ir.Value:
    return value if order == sorted(order) else b.Transpose(value, perm=order)


class _Fused(NamedTuple):
    mask: Mask | None
    # Y as [time, batch, hidden], and the last states.
    sequence: ir.Value
    states: list[ir.Value]


class _Lifter:
    """Builds, outside the Scan, each value of its body for all steps at once, with time as a new first axis."""

    def __init__(self, b: Builder, scan: ir.Node, facts: Facts) -> None:
        self.b, self.facts, self.parts = b, facts, scan_parts(scan)
        self.carried = {each.old: each for each in self.parts.carried}
        body = self.parts.body
        self.varying = dependents(body, body.inputs, unless=lambda value: facts[value].data is not None)
        self.unshaped: dict[ir.Value, ir.Value] = {}
        self.step_shapes: dict[ir.Value, Shape] = {}
        self.sequence, self.layer, self.packing = cache(self._sequence), cache(self._layer), cache(self._packing)

    def last(self, carried: CarriedValue) -> ir.Value:
        b, shape = self.b, self.facts.shape(carried.old)
        mask, result = self._update(carried)
        node = result.producer()
        if node is None or operator(node) not in RECURRENT or self.layer(node).mask != mask:
            return b.Gather(self.sequence(carried.new, None), -1, axis=0)
        state = reshape(b, self.facts, self.layer(node).states[result.index() == 2], shape)
        if mask is None:
            return state
        # ONNX Runtime gives zeros for a row of no steps.
        started = reshape(b, self.facts, b.Greater(self.packing(mask).counts, 0), (*shape[:-1], 1))
        return b.Where(started, state, carried.first)

    def _sequence(self, value: ir.Value, guard: Mask | None) -> ir.Value:
        """Right for every step, or only for those where `guard` holds."""
        sequence = self._lift(value, guard)
        self.step_shapes[sequence] = self.facts.shape(value)
        return sequence

    def _lift(self, value: ir.Value, guard: Mask | None) -> ir.Value:
        shape, origin = self.facts.shape(value), source(value, self.facts)
        node = origin.producer()
        if origin not in self.varying or origin in self.carried:
            raise Unknown
        if node is not None and operator(node) in RECURRENT:
            if origin.index() == 2 or self.layer(node).mask not in (None, guard):
                raise Unknown
            return self._shaped(self.layer(node).sequence, shape)
        if origin is not value:
            return self._shaped(self.sequence(origin, guard), shape)
        if node is None:
            scanned = next(each for each in self.parts.inputs if each.step is value)
            axis = scanned.axis % (len(shape) + 1)
            order = [axis, *(other for other in range(len(shape) + 1) if other != axis)]
            return _reversed(self.b, _transposed(self.b, scanned.sequence, order), scanned.backwards)
        if chosen := self._choice(value):
            return self._chosen(chosen, shape, guard)
        return self._stepwise(node, guard)

    def _choice(self, value: ir.Value) -> MaskedChoice | None:
        """With a fresh value as the one taken."""
        chosen = choice(source(value, self.facts), self.facts)
        if chosen and chosen.kept and source(chosen.taken, self.facts) not in self.varying - self.carried.keys():
            chosen = MaskedChoice(chosen.mask.opposite(), chosen.kept, chosen.taken)
        is_whole = chosen and size_of(chosen.taken, self.facts) == size_of(value, self.facts)
        return chosen if chosen and is_whole and chosen.mask.flags in self.varying else None

    def _update(self, carried: CarriedValue) -> tuple[Mask | None, ir.Value]:
        """The value that replaces a carried one, and on which steps."""
        chosen = self._choice(carried.new)
        if chosen and chosen.kept and source(chosen.kept, self.facts) is carried.old:
            return chosen.mask, source(chosen.taken, self.facts)
        return None, source(carried.new, self.facts)

    def _chosen(self, chosen: MaskedChoice, shape: Shape, guard: Mask | None) -> ir.Value:
        b, column = self.b, (*shape[:-1], 1)
        taken = self._shaped(self.sequence(chosen.taken, chosen.mask), shape)
        held = self.carried.get(source(chosen.kept, self.facts)) if chosen.kept else None
        if held is None:
            kept: Any = np.zeros((), self.facts.dtype(chosen.taken).numpy())
            if chosen.kept and self.facts.fill(chosen.kept) != 0:
                kept = self._operand(chosen.kept, len(shape), guard)
            return b.Where(self._shaped(self._flags(chosen.mask), column), taken, kept)
        # A skipped step repeats the latest output, as an unpacked layer's sequence does by itself.
        result = source(chosen.taken, self.facts)
        node = result.producer()
        is_layer = node is not None and operator(node) in RECURRENT and self.layer(node).mask == chosen.mask
        if not is_layer or self._update(held) != (chosen.mask, result):
            raise Unknown
        started = self._shaped(b.Greater(self.packing(chosen.mask).so_far, 0), column)
        return b.Where(started, taken, reshape(b, self.facts, held.first, shape))

    def _stepwise(self, node: ir.Node, guard: Mask | None) -> ir.Value:
        b, inputs = self.b, operands(node)
        if len(node.outputs) > 1 or (guard and not self._keeps_rows(node)):
            raise Unknown
        if operator(node) == "Gemm" and not attribute(node, "transA"):  # which takes no further axis
            weights = self.facts.constant(inputs[1]) * attribute(node, "alpha", 1.0)
            result = b.MatMul(self.sequence(inputs[0], guard), weights.T if attribute(node, "transB") else weights)
            return (
                b.Add(result, self.facts.constant(inputs[2]) * attribute(node, "beta", 1.0)) if inputs[2:] else result
            )
        for index, value in enumerate(node.inputs):
            if value not in self.varying:
                node.replace_input_with(index, self._outer(value))
        sequences = {value: self.sequence(value, guard) for value in inputs if value in self.varying}
        return Vmap(b, self.facts, sequences).apply(node)[0]

    def _keeps_rows(self, node: ir.Node) -> bool:
        """Under a mask only some rows are right, so they must stay apart, and stay rows."""
        inputs, (result, *_) = known(record_of(node).axes)(node, self.facts)
        rows = [
            label
            for value, labels in zip(node.inputs, inputs, strict=False)
            if value in self.varying
            for label, size in zip(labels[:-1], self.facts.shape(value), strict=False)
            if size != 1
        ]
        return None not in rows and all(label in result[:-1] for label in rows)

    def _layer(self, node: ir.Node) -> _Fused:
        b, facts = self.b, self.facts
        steps, batch, _ = facts.shape(node.inputs[0])
        is_plain = attribute(node, "direction", "forward") == "forward" and not attribute(node, "layout", 0)
        if steps != 1 or operand(node, 4) or not is_plain:
            raise Unknown
        masks, firsts = set(), []
        for index in range(1, 3 if node.op_type == "LSTM" else 2):
            given = operand(node, 4 + index)
            carried = self.carried.get(source(given, facts)) if given else None
            if given is None or carried is None:
                raise Unknown
            mask, result = self._update(carried)
            if result.producer() is not node or (result.index() == 2) != (index == 2):
                raise Unknown
            masks.add(mask)
            is_zero = facts.fill(carried.first) == 0
            firsts.append(None if is_zero else reshape(b, self.facts, carried.first, facts.shape(given)))
        if len(masks) > 1 or (mask and size_of(mask.flags, facts) != batch):
            raise Unknown
        inputs = operands(node)[0]
        x = self._shaped(self.sequence(inputs, mask), facts.shape(inputs)[1:])
        y, *states = b.op(
            node.op_type,
            self.packing(mask).pack(x) if mask else x,
            *(self._outer(operand(node, index)) for index in (1, 2, 3)),
            b.Cast(self.packing(mask).counts, to=ir.DataType.INT32) if mask else None,
            *firsts,
            *map(self._outer, node.inputs[7:]),
            outputs=1 + len(firsts),
            **{name: given.value for name, given in node.attributes.items()},
        )
        y = b.Squeeze(y, [1])
        y = self.packing(mask).unpack(y) if mask else y
        self.step_shapes[y] = facts.shape(node.outputs[0])[2:]
        return _Fused(mask, y, states)

    def _flags(self, mask: Mask) -> ir.Value:
        flags = self.sequence(mask.flags, None)
        return self.b.Not(flags) if mask.inverted else flags

    def _packing(self, mask: Mask) -> Packing:
        return Packing(self.b, self._shaped(self._flags(mask), (size_of(mask.flags, self.facts),)))

    def _operand(self, value: ir.Value, rank: int, guard: Mask | None) -> ir.Value | None:
        """Ready to broadcast against a sequence of steps of that rank."""
        if value not in self.varying:
            return self._outer(value)
        shape, sequence = self.facts.shape(value), self.sequence(value, guard)
        return sequence if len(shape) == rank else self._shaped(sequence, (1,) * (rank - len(shape)) + shape)

    def _outer(self, value: ir.Value | None) -> ir.Value | None:
        if value is None or value.graph is not self.parts.body:
            return value
        return self.b.constant(self.facts.constant(value), str(value.name).rpartition("/")[2])

    def _shaped(self, sequence: ir.Value, shape: Shape) -> ir.Value:
        """Reshape each step, at most once."""
        sequence = self.unshaped.get(sequence, sequence)
        if self.step_shapes.get(sequence) == shape:
            return sequence
        shaped = reshape(self.b, self.facts, sequence, (0, *shape))
        self.unshaped[shaped] = sequence
        return shaped
