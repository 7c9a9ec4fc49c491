"""The plans of nodes that slide a window along time, and so may wait for frames or change their rate."""

from dataclasses import replace

import numpy as np
import onnx_ir as ir

from deploykit.graph.build import PAST_END
from deploykit.graph.edit import attribute, is_used, operand, operands, operator
from deploykit.graph.facts import Unknown, fixed
from deploykit.graph.known import known
from deploykit.graph.operators import RESHAPES, record_of
from deploykit.graph.operators.sliding import kernels
from deploykit.passes.streaming.framewise import framewise, summary
from deploykit.passes.streaming.timeline import CHUNK, MIXES, PICKS, ChunkPlan, Obstacle, Timeline, Track
from deploykit.symbolic.dims import Dim, ceil_div
from deploykit.symbolic.geometry import SlidingWindow
from deploykit.symbolic.sizes import exact_quotient

# Resize's modes -> the frames on each side that an output may take from.
_REACH = {"nearest": 1, "linear": 1, "cubic": 2}
_EVEN_GRIDS = ("half_pixel", "pytorch_half_pixel", "half_pixel_symmetric", "asymmetric")


def window(timeline: Timeline, node: ir.Node) -> ChunkPlan:
    """Convolutions, pools, STFTs, pads and slices."""
    source, windows = timeline.source(node), known(record_of(node).windows)(node, timeline.facts)
    if source.axis not in windows:
        return framewise(timeline, node)
    before, after, span, step = windows[source.axis]
    along = SlidingWindow(timeline.in_frames(before), timeline.in_frames(after), span, step)
    arguments = _arguments(timeline, node, windows | {source.axis: SlidingWindow(step=step)})
    if along == SlidingWindow():
        return ChunkPlan("framewise", source, {node.outputs[0]: source}, arguments=arguments)
    if node.op_type == "Slice":
        length = timeline.facts.shape(node.inputs[0])[source.axis]
        if timeline.in_frames(length + before) == 1 and along.after == 0:
            return summary(timeline, node, "last", arguments)
        if timeline.in_frames(length + after) == 1 and along.before == 0:
            return summary(timeline, node, "first", arguments)
    if any(map(is_used, node.outputs[1:])):
        raise Obstacle(node, "returns positions in the whole sequence")
    if node.op_type != "Slice" and not isinstance(along.before, int):
        raise Obstacle(node, "looks ahead: how much it pads in front depends on the sequence's length")
    read = timeline.read(node, source, along, *_padding(timeline, node, along))
    track = Track(source.axis, read.clock)
    return ChunkPlan("window", track, {node.outputs[0]: track}, {0: read}, arguments)


def _padding(timeline: Timeline, node: ir.Node, along: SlidingWindow) -> tuple[str, float]:
    if node.op_type == "MaxPool":
        dtype = timeline.facts.dtype(node.inputs[0])
        return "constant", -np.inf if dtype.is_floating_point() else int(dtype.min)
    if node.op_type == "AveragePool" and along[:2] != (0, 0) and max(attribute(node, "dilations", [1])) > 1:
        raise Obstacle(node, "has both padding and a dilation. Pad its input instead")
    if (mode := attribute(node, "mode", "constant")) == "wrap":
        raise Obstacle(node, "looks ahead: its 'wrap' padding copies the end to the start")
    return mode, timeline.facts.numbers(node.inputs[2])[0] if node.op_type == "Pad" and operand(node, 2) else 0


def _arguments(timeline: Timeline, node: ir.Node, windows: dict[int, SlidingWindow]) -> dict[int, list[Dim]]:
    """The inputs that give a Slice or a Pad these windows."""
    if node.op_type not in ("Slice", "Pad"):
        return {}
    befores, afters, _, steps = zip(*windows.values(), strict=True)
    if node.op_type == "Pad":
        return {1: [*befores, *afters]}
    shape = timeline.facts.shape(node.inputs[0])
    ends = [PAST_END if after == 0 else shape[axis] + after for axis, after in zip(windows, afters, strict=True)]
    return {1: [-before for before in befores], 2: ends, 3: list(windows), 4: list(steps)}


def concat(timeline: Timeline, node: ir.Node) -> ChunkPlan:
    """Frames that are put in front, such as a module's first cache. Constant ones have become a Pad by now."""
    sequence, shape = node.inputs[-1], timeline.facts.shape(node.outputs[0])
    source, axis = timeline.tracks.get(sequence), attribute(node, "axis") % len(shape)
    if source is None or source.axis != axis or len(node.inputs) != 2 or node.inputs[0] in timeline.tracks:
        return framewise(timeline, node)
    front = operands(node)[0]
    read = timeline.read(node, source, SlidingWindow(before=timeline.facts.shape(front)[axis]), fill=front)
    track = Track(axis, read.clock)
    return ChunkPlan("window", track, {node.outputs[0]: track}, {1: read})


def transposed(timeline: Timeline, node: ir.Node) -> ChunkPlan:
    """Each frame completes `stride` outputs, to which some frames before it have added too: overlap-add."""
    source = timeline.source(node)
    if source.axis < 2:
        return framewise(timeline, node)
    kernel = kernels(node, timeline.facts)[source.axis]
    if kernel.is_automatic:
        raise Obstacle(node, "has `auto_pad` or `output_shape`. State its `pads` instead")
    # What no frames give is what the last frame leaves over.
    span, stride, (before, length) = kernel.span, kernel.stride, map(fixed, kernel.transposed(0))
    tail = before + length
    overlap, extra = (span - 1) // stride, fixed(ceil_div(tail, stride))
    read = timeline.read(node, source, SlidingWindow(overlap - before // stride, extra, overlap + 1))
    blocks = Track(source.axis, read.clock, block=stride)
    plan = ChunkPlan("transposed", blocks, {node.outputs[0]: blocks}, {0: read})
    if (rest := SlidingWindow(-(before % stride), tail - extra * stride)) == SlidingWindow():
        return plan
    crop = timeline.read(node, blocks, rest)
    return replace(plan, outputs={node.outputs[0]: Track(source.axis, crop.clock)}, crop=crop)


def resize(timeline: Timeline, node: ir.Node) -> ChunkPlan:
    """Upsampling by a whole factor. At both ends it repeats the outermost frame."""
    source, facts = timeline.source(node), timeline.facts
    old, new = facts.shape(node.inputs[0]), list(facts.shape(node.outputs[0]))
    factor, mode = exact_quotient(new[source.axis], old[source.axis]), attribute(node, "mode", "nearest")
    grid = attribute(node, "coordinate_transformation_mode", "half_pixel")
    is_even = grid in _EVEN_GRIDS and not attribute(node, "exclude_outside", 0)
    if not isinstance(factor, int) or not (is_even or (factor == 1 and grid == "align_corners")):
        raise Obstacle(node, "looks ahead: its grid depends on the length. Upsample by a whole factor, unaligned")
    rounding = attribute(node, "nearest_mode", "round_prefer_floor")
    repeats = mode == "nearest" and (rounding == "floor" if grid == "asymmetric" else rounding.startswith("round"))
    if factor == 1 or repeats:
        track, late = replace(source, block=source.block * factor), {}
        new[source.axis] = CHUNK * track.rows * track.block
    else:
        reach = _REACH[mode]
        late = {0: timeline.read(node, source, SlidingWindow(reach, reach, 2 * reach + 1), "edge")}
        track = Track(source.axis, late[0].clock, block=factor)
        new[source.axis] = (CHUNK + 2 * reach) * factor
    sizes = [new[axis] for axis in attribute(node, "axes", range(len(new)))]
    arguments = {3: sizes} if operand(node, 3) else {}
    return ChunkPlan("resize" if late else "framewise", track, {node.outputs[0]: track}, late, arguments)


def shuffle(timeline: Timeline, node: ir.Node) -> ChunkPlan:
    """DepthToSpace makes several frames of each, and SpaceToDepth one of several."""
    source, size = timeline.source(node), attribute(node, "blocksize")
    if source.axis < 2:
        return framewise(timeline, node)
    if node.op_type == "DepthToSpace":
        track, late = replace(source, block=source.block * size), {}
    else:
        late = {0: timeline.read(node, source, SlidingWindow(span=size, step=size))}
        track = Track(source.axis, late[0].clock)
    return ChunkPlan("framewise", track, {node.outputs[0]: track}, late)


def gather(timeline: Timeline, node: ir.Node) -> ChunkPlan:
    facts, (sequence, indices) = timeline.facts, operands(node)
    source, shape = timeline.tracks.get(sequence), facts.shape(sequence)
    if source is None or source.axis != attribute(node, "axis", 0) % len(shape):
        return framewise(timeline, node)
    if indices in timeline.tracks:
        return _unfold(timeline, node, source)
    if facts[indices].data is None or facts.shape(indices) not in ((), (1,)):
        raise Obstacle(node, PICKS)
    (index,) = facts.sizes(indices)
    if index == -1 or timeline.in_frames(shape[source.axis] - index) == 1:
        return summary(timeline, node, "last", {1: [0]})
    if index == 0:
        return summary(timeline, node, "first")
    raise Obstacle(node, PICKS)


def _unfold(timeline: Timeline, node: ir.Node, source: Track) -> ChunkPlan:
    """Indices that advance evenly take the same frames of each window, as `unfold` does."""
    indices = timeline.tracks[node.inputs[1]]
    try:
        taps, step = _progression(timeline, operands(node)[1])
    except Unknown:
        raise Obstacle(node, MIXES) from None
    if step < 1 or taps.min() < 0 or indices != Track(indices.axis, indices.clock):
        raise Obstacle(node, MIXES)
    first, last = int(taps.min()), int(taps.max())
    after = (indices.clock.length - 1) * step + last + 1 - timeline.frame_clock(node, source).length
    read = timeline.read(node, source, SlidingWindow(-first, after, last - first + 1, step))
    output = Track(source.axis + indices.axis, read.clock)
    return ChunkPlan("unfold", Track(indices.axis, read.clock), {node.outputs[0]: output}, {0: read}, taps=taps - first)


def _progression(timeline: Timeline, value: ir.Value) -> tuple[np.ndarray, int]:
    """A sequence of integers as its first frame, and what each later frame adds to the one before."""
    facts, node = timeline.facts, value.producer()
    if value not in timeline.tracks:
        return facts.constant(value), 0
    if node is None or not facts.dtype(value).is_integer():
        raise Unknown
    kind, shape = operator(node), [fixed(size) for size in timeline.frames_shape(value, 1)]
    if kind == "Range":
        return facts.constant(node.inputs[0]).reshape(shape), facts.numbers(node.inputs[2])[0]
    if kind in RESHAPES or kind == "Cast":
        first, step = _progression(timeline, operands(node)[0])
        if first.size == np.prod(shape):
            return first.reshape(shape), step
    if kind in ("Add", "Mul"):
        (a, a_step), (b, b_step) = (_progression(timeline, part) for part in operands(node))
        if kind == "Add":
            return a + b, a_step + b_step
        if a_step * b_step == 0 and (factor := b if a_step else a).size == 1:
            return a * b, (a_step + b_step) * int(factor.item())
    raise Unknown
