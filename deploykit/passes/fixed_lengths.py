"""Refuse a dynamic dimension along which a file works at one length only, and would run at others without failing.

No check against the file can find that, since the file itself ignores the later frames.
"""

import math
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress

import onnx_ir as ir

from deploykit.errors import DeploykitError
from deploykit.graph.bodies import dependents
from deploykit.graph.edit import attribute, operand, operands, operator, subgraphs
from deploykit.graph.facts import Facts, Unknown
from deploykit.graph.operators import POOLS, RECURRENT
from deploykit.graph.shapes import dims
from deploykit.symbolic.dims import Dim
from deploykit.symbolic.sizes import evaluate, symbols

_ADVICE = "or give deploykit the model that the file was exported from, whose loops it keeps."


def freed_sizes(model: ir.Model, shapes: Mapping[str, Sequence[int | str]]) -> dict[str, int]:
    """Each name that the recipe's `shapes` put where the file declares a number -> that number."""
    pairs = (pair for x in model.graph.inputs for pair in zip(shapes.get(str(x.name), ()), dims(x), strict=False))
    return {name: size for name, size in pairs if isinstance(name, str) and isinstance(size, int) and size > 0}


def refuse_fixed_lengths(model: ir.Model, freed: Mapping[str, int]) -> None:
    if not any(isinstance(dim, str) for value in model.graph.inputs for dim in dims(value)):
        return
    facts = Facts(model)
    declared = {facts.named[name]: size for name, size in freed.items() if name in facts.named}
    for node in model.graph.all_nodes() if declared else ():
        with suppress(Unknown, IndexError):
            for size, length in _assumed_lengths(node, facts):
                if symbols(size) and symbols(size) <= declared.keys() and evaluate(size, declared) == length:
                    name = min(map(str, symbols(size)))
                    raise DeploykitError(
                        f"[shape] makes {name} dynamic, but the file was exported for {name} = {freed[name]}: node "
                        f"{node.name!r} ({node.op_type}) has that length built in, and would be wrong at any other. "
                        f"Put {freed[name]} in [shape], {_ADVICE}"
                    )
    for value in (*model.graph.inputs, *(value for node in model.graph for value in node.outputs)):
        with suppress(Unknown, IndexError):
            _refuse_unrolled(model.graph, value, facts)


def _assumed_lengths(node: ir.Node, facts: Facts) -> Iterator[tuple[Dim, float]]:
    """The size of an axis that the node works along, and a length that one of its constants may stand for."""
    kind = operator(node)
    if kind in ("Gather", "Slice"):
        for axis, start, stop in _cuts(node, facts):
            # The last of two frames is the second too. The only frame is the first, unless nothing reads the others.
            ends = [stop] if stop > 1 or _readers(node.inputs[0]) == [node] else []
            ends += [start + 1] if start > 1 else []
            yield from ((facts.shape(node.inputs[0])[axis], end) for end in ends)
    elif kind == "Split":
        sizes = attribute(node, "split") or facts.numbers(operand(node, 1))
        yield facts.shape(node.inputs[0])[attribute(node, "axis", 0)], sum(sizes)
    elif kind in POOLS and not any(attribute(node, "pads", ())):
        spans = zip(facts.shape(node.inputs[0])[2:], attribute(node, "kernel_shape"), strict=False)
        yield from ((size, span) for size, span in spans if span > 1)
    elif kind in RECURRENT:
        yield facts.shape(node.inputs[0])[0], facts.constant(operand(node, 4)).max(initial=0)
    elif kind == "ReverseSequence":
        yield facts.shape(node.inputs[0])[attribute(node, "time_axis", 0)], max(facts.numbers(node.inputs[1]))
    elif kind == "Loop":
        yield from _iteration_counts(node, facts)
    elif kind in ("Div", "Mul"):
        yield from _divisors(node, facts)


def _cuts(node: ir.Node, facts: Facts) -> list[tuple[int, int, int]]:
    """The axis, the first index and the end of what a Gather or a Slice takes, as its constants give them."""
    if operator(node) == "Gather":
        indices = facts.numbers(node.inputs[1])
        return [(attribute(node, "axis", 0), min(indices), max(indices) + 1)] if indices else []
    if operator(node) != "Slice":
        raise Unknown
    starts, ends, axes = (
        facts.numbers(node.inputs[slot]) if operand(node, slot) else attribute(node, name)
        for slot, name in enumerate(("starts", "ends", "axes"), 1)
    )
    return list(zip(axes or range(len(starts)), starts, ends, strict=False))


def _readers(value: ir.Value | None) -> list[ir.Node]:
    return [node for node in value.consumers() if operator(node) != "Shape"] if value else []


def _iteration_counts(loop: ir.Node, facts: Facts) -> Iterator[tuple[Dim, float]]:
    """A Loop that takes one frame after another, and counts up to a constant."""
    (body,) = subgraphs(loop)
    bounds = [loop.inputs[0], *(node.inputs[1] for node in body if operator(node) == "Less")]
    counts = [count for count in map(facts.fill, bounds) if count is not None]
    for node in body:
        if operator(node) == "Gather" and facts[node.inputs[1]].data is None and (shape := facts[node.inputs[0]].shape):
            yield from ((shape[attribute(node, "axis", 0)], count) for count in counts)


def _divisors(node: ir.Node, facts: Facts) -> Iterator[tuple[Dim, float]]:
    """A mean that is written as a sum and a constant."""
    for total, factor in (operands(node), operands(node)[::-1]):
        summing, number = total.producer(), facts.fill(factor)
        if summing is None or operator(summing) != "ReduceSum" or not number or not math.isfinite(number):
            continue
        divisor = number if node.op_type == "Div" else 1 / number
        if divisor > 1 and math.isclose(divisor, round(divisor), rel_tol=1e-6):
            summed = set(facts.shape(summing.inputs[0])) - set(facts.shape(total))
            yield from ((size, round(divisor)) for size in summed)


def _refuse_unrolled(graph: ir.Graph, sequence: ir.Value, facts: Facts) -> None:
    """A traced loop takes frames 0, 1, 2 and so on, and uses the same weights again for each."""
    readers = _readers(sequence)
    cuts = {cut for node in readers for cut in _cuts(node, facts) if symbols(facts.shape(sequence)[cut[0]])}
    steps = len(cuts)
    if steps < 2 or cuts != {(min(cuts)[0], step, step + 1) for step in range(steps)}:
        return
    later = dependents(graph, [sequence])
    given = [facts[x].data for node in graph if not later.isdisjoint(node.outputs) for x in operands(node)]
    weights = Counter(data.tobytes() for data in given if data is not None and data.dtype.kind == "f" and data.size > 1)
    if max(weights.values(), default=0) >= steps:
        size = facts.shape(sequence)[min(cuts)[0]]
        raise DeploykitError(
            f"the file was unrolled over {steps} steps: from node {readers[0].name!r} on, it takes the first {steps} "
            f"frames of {sequence.name!r} and ignores any others, though their number, {size}, is dynamic. "
            f"Put the length that it was exported for in [shape], {_ADVICE}"
        )
