"""Bring loops to one plain form: a Scan that carries only what changes."""

import onnx_ir as ir

from deploykit.graph.build import Builder, replace
from deploykit.graph.edit import (
    Scanned,
    ScanParts,
    ancestors,
    attribute,
    is_used,
    operand,
    operands,
    operator,
    reads,
    remove,
    scan_parts,
)
from deploykit.graph.facts import Facts, Unknown
from deploykit.graph.facts.sizes import ENDLESS, Size, symbols, tidy
from deploykit.passes.cells.views import views


def drop_idle_values(b: Builder, node: ir.Node) -> None:
    """Stop carrying what never changes, as tf2onnx does with weights, and what nothing reads."""
    parts = scan_parts(node)
    condition = list(parts.body.outputs[: node.op_type == "Loop"])
    idle = [each for each in parts.carried if _unwrapped(each.new) is each.old and each.old not in condition]
    for each in idle:
        replace(each.last, each.first)
    parts = parts._replace(carried=[each for each in parts.carried if each not in idle])
    parts = _substituted(parts, {each.old: each.first for each in idle})
    _rebuild(b, node, node.op_type, _needed(parts, condition)[0])


def _unwrapped(value: ir.Value) -> ir.Value:
    while (node := value.producer()) is not None and operator(node) == "Identity":
        value = operands(node)[0]
    return value


def _needed(parts: ScanParts, roots: list[ir.Value]) -> tuple[ScanParts, set[ir.Value]]:
    """The parts that the node's readers and `roots` depend on, and the values that those read."""
    outputs, steps = [each for each in parts.outputs if is_used(each.sequence)], {each.step for each in parts.inputs}
    carried = [each for each in parts.carried if is_used(each.last)]
    while True:
        results = [*roots, *(each.step for each in outputs), *(each.new for each in carried)]
        nodes = ancestors(results, stop=lambda value: value in steps or value.graph is not parts.body)
        read = {*results, *(value for node in nodes for value in reads(node))}
        more = [each for each in parts.carried if each in carried or each.old in read]
        if more == carried:
            return parts._replace(carried=carried, outputs=outputs), read
        carried = more


def _rebuild(b: Builder, node: ir.Node, op_type: str, parts: ScanParts) -> None:
    """Put a new node around the same body."""
    body, is_loop = parts.body, op_type == "Loop"
    results = [*body.outputs[:is_loop], *(each.new for each in parts.carried), *(each.step for each in parts.outputs)]
    old = [*(each.last for each in parts.carried), *(each.sequence for each in parts.outputs)]
    if not old:
        return
    body.inputs[:] = [*body.inputs[: 2 * is_loop], *(c.old for c in parts.carried), *(s.step for s in parts.inputs)]
    body.outputs.clear()
    inner = b.subgraph("body")
    inner.graph = body
    attributes = {"body": inner.finish(*results)} | ({} if is_loop else _layout(parts))
    inputs = [*node.inputs[: 2 * is_loop], *(c.first for c in parts.carried), *(s.sequence for s in parts.inputs)]
    rebuilt = ir.node(op_type, inputs, attributes, outputs=[ir.Value(name=b.names.fresh(str(v.name))) for v in old])
    rebuilt.name, node.name = node.name, None
    node.attributes.clear()
    node.prepend(rebuilt)
    for value, new in zip(old, rebuilt.outputs, strict=True):
        replace(value, new)
    remove(node)


def _layout(parts: ScanParts) -> dict:
    layout: dict = {"num_scan_inputs": len(parts.inputs)}
    for side, sequences in (("input", parts.inputs), ("output", parts.outputs)):
        if sequences:
            layout[f"scan_{side}_axes"] = [scanned.axis for scanned in sequences]
            layout[f"scan_{side}_directions"] = [scanned.backwards for scanned in sequences]
    return layout


def stack_list(b: Builder, node: ir.Node, facts: Facts) -> bool:
    """TorchScript appends each step to a list and stacks that afterwards, which is what a scan output does."""
    parts = scan_parts(node)
    for each in parts.carried:
        append, readers = _unwrapped(each.new).producer(), each.last.consumers()
        uses = [operator(each.first.producer()), *map(operator, (*each.old.consumers(), *readers))]
        if uses != ["SequenceEmpty", "SequenceInsert", "ConcatFromSequence"] or append not in each.old.consumers():
            continue
        _, step, *position = operands(each.old.consumers()[0])
        shape, is_stacked = facts[step].shape, attribute(readers[0], "new_axis", 0)
        if position or shape is None:
            continue
        axis = attribute(readers[0], "axis") % (len(shape) + is_stacked)
        if is_stacked or shape[axis] == 1:
            after = b.before(readers[0])
            stacked = after.Transpose(each.last, perm=time_to(axis, len(shape) + 1))
            replace(readers[0].outputs[0], stacked if is_stacked else after.Squeeze(stacked, [axis + 1]))
            remove(readers[0])
            carried = [other for other in parts.carried if other is not each]
            _rebuild(b, node, "Loop", ScanParts(parts.body, carried, [], [*parts.outputs, Scanned(each.last, step)]))
            return True
    return False


def time_to(axis: int, rank: int) -> list[int]:
    """The permutation that moves the first axis there."""
    return [*range(1, axis + 1), 0, *range(axis + 1, rank)]


def loop_to_scan(b: Builder, node: ir.Node, facts: Facts) -> bool:
    """Convert a Loop that counts through whole sequences, and uses the count only to take their elements."""
    parts = scan_parts(node)
    counter = _Counter(parts, facts)
    try:
        elements = counter.elements(counter.trips(node))
    except Unknown:
        return False
    parts, read = _needed(parts._replace(inputs=elements), [])
    if not elements or read & {*parts.body.inputs[:2], *counter.offsets}:
        return False
    steps = {each.step: ir.val(b.names.fresh(str(each.step.name)), facts.dtype(each.step)) for each in elements}
    _rebuild(b, node, "Scan", _substituted(parts, steps))
    return True


def _substituted(parts: ScanParts, values: dict[ir.Value, ir.Value]) -> ScanParts:
    """Swap values of the body, for their readers and in its interface."""
    for old, new in values.items():
        for reader, index in tuple(old.uses()):
            reader.replace_input_with(index, new)
    return ScanParts(
        parts.body,
        [each._replace(new=values.get(each.new, each.new)) for each in parts.carried],
        *([each._replace(step=values.get(each.step, each.step)) for each in side] for side in parts[2:]),
    )


class _Counter:
    """Reads values of a Loop's body in terms of the iteration's number."""

    def __init__(self, parts: ScanParts, facts: Facts) -> None:
        self._body, self._facts = parts.body, facts
        self.offsets: dict[ir.Value, float] = {parts.body.inputs[0]: 0}
        for carried in parts.carried:
            if (first := facts.fill(carried.first)) is not None and facts[carried.old].shape == ():
                self.offsets[carried.old] = first
                if self.offset(carried.new) != first + 1:
                    del self.offsets[carried.old]

    def offset(self, value: ir.Value) -> float | None:
        """How far the value is ahead of the iteration's number, if that never changes."""
        node, dtype = value.producer(), self._facts[value].dtype
        if node is None or dtype is None or dtype.bitwidth < 32:
            return self.offsets.get(value)
        if operator(node) in ("Cast", "Identity"):
            return self.offset(operands(node)[0])
        if operator(node) == "Add":
            for counted, added in (operands(node), operands(node)[::-1]):
                step = self._facts.fill(added)
                if isinstance(step, int) and (offset := self.offset(counted)) is not None:
                    return offset + step
        return None

    def elements(self, length: Size) -> list[Scanned]:
        """What the body takes, in turn, from outer sequences of that length."""
        found = []
        for node in (node for node in self._body if operator(node) == "Gather"):
            (whole, index), axis = operands(node), attribute(node, "axis", 0)
            shape = self._facts[whole].shape
            if shape and shape[axis] == length and self.offset(index) == 0 and self._facts[index].shape == ():
                same = (view for view in views(whole, self._facts) if self._facts[view].shape == shape)
                if sequence := next((view for view in same if view.graph is not self._body), None):
                    found.append(Scanned(sequence, node.outputs[0], axis % len(shape)))
        return found

    def trips(self, loop: ir.Node) -> Size:
        later = [bound - self._known_offset(count) + 1 for count, bound in self._tests(self._body.outputs[0])]
        bounds = later + (self._facts.sizes(loop.inputs[0]) if loop.inputs[0] else [])
        # Runtimes disagree on whether a condition that has no first value counts.
        if later and not operand(loop, 1):
            raise Unknown
        for count, bound in self._tests(operand(loop, 1)):
            if self._facts.fill(count) != 0:
                raise Unknown
            bounds.append(bound)
        finite = {tidy(bound) for bound in bounds if symbols(bound) or bound < ENDLESS - 1}
        for least in finite & {tidy(bound) for bound in bounds[: len(later) + bool(loop.inputs[0])]}:
            if all(self._facts.is_nonnegative(bound - least) for bound in finite):
                return least
        raise Unknown

    def _known_offset(self, value: ir.Value) -> int:
        if not isinstance(offset := self.offset(value), int):
            raise Unknown
        return offset

    def _tests(self, condition: ir.Value | None) -> list[tuple[ir.Value, Size]]:
        """A condition as (count, bound) pairs, for all of which count < bound."""
        if condition is None or _unwrapped(condition) is self._body.inputs[1] or self._facts.fill(condition) == 1:
            return []
        node = _unwrapped(condition).producer()
        if node and operator(node) == "And":
            return [test for part in operands(node) for test in self._tests(part)]
        bound = self._facts[node.inputs[1]].data if node and operator(node) == "Less" else None
        if node is None or bound is None or not (symbols(bound.item()) or float(bound.item()).is_integer()):
            raise Unknown
        return [(operands(node)[0], tidy(bound.item()))]
