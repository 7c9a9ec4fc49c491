"""Respell a graph so that the flow of time shows in it."""

from contextlib import suppress

import numpy as np
import onnx_ir as ir

from deploykit.graph.build import PAST_END, Builder, replace
from deploykit.graph.edit import attribute, operand, operands, operator, prune, set_operand
from deploykit.graph.facts import Facts, Unknown, fixed
from deploykit.graph.facts.rebuild import build_sizes, can_build, read_shapes_from_inputs
from deploykit.graph.operators import RECURRENT
from deploykit.graph.operators.sliding import pad_windows, slice_windows
from deploykit.symbolic.dims import Symbol, most
from deploykit.symbolic.sizes import symbols


def prepare(b: Builder, facts: Facts) -> None:
    read_shapes_from_inputs(b.graph, b, facts)
    for node in list(b.graph):
        _fold_sizes(b.before(node), node, facts)
        if operator(node) == "Concat":
            with suppress(Unknown):
                _concat_to_pad(b.before(node), node, facts)
        if operator(node) in RECURRENT:
            # Zeros are the default, and spelling them out takes the size of the batch, which may hold the frames.
            for index in (5, 6):
                if facts.fill(operand(node, index)) == 0:
                    node.replace_input_with(index, None)
    prune(b.graph)


def _fold_sizes(b: Builder, node: ir.Node, facts: Facts) -> None:
    """A number that comes from sizes, such as the difference of two lengths, might come out otherwise in a chunk."""
    output = node.outputs[0]
    if any(map(facts.holds_sizes, node.inputs)) and facts[output].data is not None and not facts.holds_sizes(output):
        replace(output, b.constant(facts.constant(output)))


def _concat_to_pad(b: Builder, node: ir.Node, facts: Facts) -> None:
    """`cat([zeros, x, zeros])` along a dynamic dimension is padding, and so is `cat([x[:1], x, x[-1:]])`."""
    parts, axis = operands(node), attribute(node, "axis") % len(facts.shape(node.outputs[0]))
    sequences = [part for part in parts if facts.fill(part) is None and symbols(facts.shape(part)[axis])]
    if len(sequences) != 1:
        return
    padded, place = sequences[0], parts.index(sequences[0])
    sides = [(0, part) for part in parts[:place][::-1]] + [(1, part) for part in parts[place + 1 :]]
    sides = [(side, part) for side, part in sides if 0 not in facts.shape(part)]
    edges = [(side, part) for side, part in sides if facts.fill(part) is None]
    # An edge is repeated first, so nothing else may lie between it and the sequence.
    in_order = sorted(sides, key=lambda each: (each[0], each not in edges)) == sides
    if not in_order or any(_repeated_end(part, padded, axis, facts) != side for side, part in edges):
        return
    if not can_build(facts, [facts.shape(part)[axis] for _, part in sides]):
        return
    for side, part in sides:
        pads = np.zeros((2, len(facts.shape(part))), object)
        pads[side, axis] = facts.shape(part)[axis]
        amounts, fill = build_sizes(b, facts, [*pads.flat]), facts.fill(part)
        if fill is None:
            padded = b.Pad(padded, amounts, mode="edge")
        else:
            padded = b.Pad(padded, amounts, np.array(fill, facts.dtype(part).numpy()))
    facts[padded] = facts[node.outputs[0]]
    replace(node.outputs[0], padded)


def _repeated_end(part: ir.Value, sequence: ir.Value, axis: int, facts: Facts) -> int | None:
    """0 if `part` holds only the sequence's first frame, and 1 if only its last."""
    while (node := part.producer()) and operator(node) in ("Tile", "Expand"):
        part = operands(node)[0]
    shape = facts.shape(sequence)
    if node is None or operator(node) != "Slice" or node.inputs[0] is not sequence:
        return None
    if facts.shape(part) != (*shape[:axis], 1, *shape[axis + 1 :]) or axis not in (cuts := slice_windows(node, facts)):
        return None
    return 0 if cuts[axis].before == 0 else 1 if cuts[axis].before == 1 - shape[axis] else None


def bound_slice(b: Builder, facts: Facts, length: Symbol) -> bool:
    """Respell the first slice that ends at the sequence's length, but takes from something that is no stream."""
    for node in [node for node in b.graph if operator(node) == "Slice" and facts[node.outputs[0]].data is None]:
        for respell in (_look_up_table, _pad_no_further):
            with suppress(Unknown):
                if respell(b.before(node), node, facts, length):
                    return True
    return False


def _look_up_table(b: Builder, node: ir.Node, facts: Facts, length: Symbol) -> bool:
    """`table[:, :T]`, as a position encoding is written, takes one entry for each frame."""
    starts, ends = facts.sizes(node.inputs[1]), facts.sizes(node.inputs[2])
    places = [index for index, end in enumerate(ends) if length in symbols(end)]
    if len(places) != 1 or length in symbols(*facts.shape(node.inputs[0])) or not can_build(facts, [*starts, *ends]):
        return False
    (place,) = places
    axis, window = list(slice_windows(node, facts).items())[place]
    if fixed(starts[place]) < 0 or not facts.is_nonnegative(ends[place]):
        return False
    positions = b.Range(starts[place], b.Squeeze(build_sizes(b, facts, [ends[place]]), [0]), window.step)
    starts[place], ends[place] = 0, PAST_END
    steps = [1 if other == axis else each.step for other, each in slice_windows(node, facts).items()]
    bounds = (build_sizes(b, facts, sizes) for sizes in (starts, ends))
    table = b.Slice(node.inputs[0], *bounds, list(slice_windows(node, facts)), steps)
    replace(node.outputs[0], b.Gather(table, positions, axis=axis))
    prune(b.graph)
    return True


def _pad_no_further(b: Builder, node: ir.Node, facts: Facts, length: Symbol) -> bool:
    """`pad(x, (0, n))[:n]` brings a signal to a length. No flush could hold all that padding, but little is read."""
    padded = operands(node)[0]
    pad = padded.producer()
    if pad is None or operator(pad) != "Pad" or len(padded.uses()) > 1 or padded.is_graph_output():
        return False
    pads, cuts, shape = pad_windows(pad, facts), slice_windows(node, facts), facts.shape(padded)
    trimmed = {
        axis: window._replace(after=most(window.after + cuts[axis].after, 0))
        for axis, window in pads.items()
        if axis in cuts and length in symbols(window.after) and facts.is_nonnegative(window.after)
    }
    if pads | trimmed == pads or attribute(pad, "mode", "constant") != "constant":
        return False
    befores, afters, _, _ = zip(*(pads | trimmed).values(), strict=True)
    starts, ends = [-cut.before for cut in cuts.values()], [shape[axis] + cut.after for axis, cut in cuts.items()]
    if not can_build(facts, [*befores, *afters, *starts, *ends]):
        return False
    set_operand(pad, 1, build_sizes(b.before(pad), facts, [*befores, *afters]))
    set_operand(node, 1, build_sizes(b, facts, starts))
    set_operand(node, 2, build_sizes(b, facts, ends))
    return True
