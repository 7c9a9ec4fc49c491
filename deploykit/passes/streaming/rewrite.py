"""Carry out a plan: rewrite a node in place, so that it takes a chunk and hands what it needs on to the next."""

from collections.abc import Callable

import numpy as np
import onnx_ir as ir

from deploykit.graph.build import PAST_END, Builder, replace
from deploykit.graph.edit import attribute, operand, operands, scan_parts, set_attributes, set_operand
from deploykit.graph.facts import fixed
from deploykit.graph.facts.rebuild import build_sizes
from deploykit.graph.operators import KERNELS
from deploykit.graph.operators.sliding import kernels
from deploykit.graph.sums import compensated_add
from deploykit.passes.streaming.chunks import Chunker
from deploykit.passes.streaming.mirrors import SYMMETRIC
from deploykit.passes.streaming.timeline import CHUNK, SUMMARIES, ChunkPlan, Kind
from deploykit.symbolic.dims import Dim
from deploykit.symbolic.sizes import symbols


def set_arguments(chunker: Chunker, b: Builder, node: ir.Node, plan: ChunkPlan) -> None:
    facts = chunker.facts
    for index, sizes in plan.arguments.items():
        if facts[operand(node, index)].shape == ():
            set_operand(node, index, b.constant(sizes[0]))
        else:
            given: dict[Dim, ir.Value] = {CHUNK: chunker.width(plan.track.clock)} if CHUNK in symbols(*sizes) else {}
            set_operand(node, index, build_sizes(b, facts, sizes, given))


def rewrite(chunker: Chunker, b: Builder, node: ir.Node, plan: ChunkPlan) -> None:
    """`b` inserts ahead of the node. Its outputs stay the same values."""
    facts, tracks = chunker.facts, chunker.timeline.tracks
    for index, read in plan.reads.items():
        whole = node.inputs[index]
        assert whole is not None
        frames = chunker.read(b, whole, read, facts.shape(whole), facts.dtype(whole))
        facts[frames], tracks[frames] = facts[whole], tracks[whole]
        node.replace_input_with(index, frames)
    REWRITES[plan.kind](chunker, b, node, plan)


def _follow_with(b: Builder, node: ir.Node, more: Callable[[ir.Value], ir.Value]) -> None:
    """Do `more` to the node's result. A copy takes over its work and its name, and it passes the outcome on."""
    name, node.name = node.name, b.names.fresh(f"{node.name}/result")
    result = getattr(b, node.op_type)(*node.inputs, **node.attributes)
    result.producer().name = name
    node.op_type = "Identity"
    node.attributes.clear()
    node.resize_inputs(1)
    node.replace_input_with(0, more(result))


def _window(chunker: Chunker, b: Builder, node: ir.Node, plan: ChunkPlan) -> None:
    """The frames that were read are padded already."""
    if node.op_type == "Concat":
        node.replace_input_with(0, node.inputs[1])
        node.resize_inputs(1)
    if node.op_type == "Pad" and plan.reads[0].mode == SYMMETRIC:
        set_attributes(node, mode="constant")
    if node.op_type not in KERNELS:
        return
    axis, shape = plan.track.axis, chunker.facts.shape(node.inputs[0])
    stated = {i: kernel.padded(shape[i]) for i, kernel in kernels(node, chunker.facts).items()}
    pads = [(0, 0) if i == axis else (fixed(each.before), fixed(each.after)) for i, each in stated.items()]
    set_attributes(node, auto_pad="NOTSET", pads=[pair[side] for side in (0, 1) for pair in pads])
    if node.op_type == "AveragePool":
        counted = plan.reads[0].window[:2] if stated[axis].is_automatic else (stated[axis].before, stated[axis].after)
        _leave_padding_out(chunker, b, node, plan, counted if attribute(node, "count_include_pad", 0) else (0, 0))


def _leave_padding_out(chunker: Chunker, b: Builder, node: ir.Node, plan: ChunkPlan, counted: tuple[Dim, ...]) -> None:
    """Rescale an average whose window passes the padding that it counts, before and after the sequence."""
    read, whole = plan.reads[0], chunker.facts[node.outputs[0]]
    before, after, span, step = read.window
    if counted == (before, after):
        return
    windows = b.Add(chunker.range(b, chunker.width(read.clock)), chunker.made(read.clock)[0])
    start = b.Sub(b.Mul(windows, step), before)
    length = b.Mul(b.Add(chunker.made(read.source.clock)[1], read.source.clock.lead), read.source.block)
    inside = b.Sub(b.Min(b.Add(start, span), b.Add(length, counted[1])), b.Max(start, -counted[0]))
    share = b.Div(b.Cast(b.Max(inside, 1), to=whole.dtype), b.Cast(span, to=whole.dtype))
    _follow_with(b, node, lambda y: b.Div(y, chunker.along(b, share, plan.track.axis, len(whole.shape or ()))))


def _transposed(chunker: Chunker, b: Builder, node: ir.Node, plan: ChunkPlan) -> None:
    """Its pads crop. They are set to leave out all the partial sums."""
    facts, axis = chunker.facts, plan.track.axis
    geometry = kernels(node, facts)
    span, stride = geometry[axis].span, geometry[axis].stride
    geometry[axis] = geometry[axis]._replace(
        before=(span - 1) // stride * stride, after=max(span - stride, 0), output_padding=max(stride - span, 0)
    )
    extra = [each.output_padding for each in geometry.values()]
    pads = [each.before for each in geometry.values()] + [each.after for each in geometry.values()]
    set_attributes(node, auto_pad="NOTSET", pads=pads, output_padding=extra)
    if crop := plan.crop:
        shape, dtype = facts.shape(node.outputs[0]), facts.dtype(node.outputs[0])
        _follow_with(b, node, lambda y: chunker.read(b, y, crop, shape, dtype))


def _resize(chunker: Chunker, b: Builder, node: ir.Node, plan: ChunkPlan) -> None:
    margin = plan.reads[0].window.before * plan.track.block
    _follow_with(b, node, lambda y: b.Slice(y, [margin], [-margin], [plan.track.axis]))


def _unfold(chunker: Chunker, b: Builder, node: ir.Node, plan: ChunkPlan) -> None:
    assert plan.taps is not None
    starts = b.Mul(chunker.range(b, chunker.width(plan.track.clock)), plan.reads[0].window.step)
    starts = chunker.along(b, starts, plan.track.axis, plan.taps.ndim)
    node.replace_input_with(1, b.Add(starts, plan.taps.astype(np.int64)))


def _positions(chunker: Chunker, b: Builder, node: ir.Node, plan: ChunkPlan) -> None:
    """A placeholder repeats the last position, since the next may be past the end of a table."""
    start, _, delta = operands(node)
    clock, (before, after) = plan.track.clock, chunker.made(plan.track.clock)
    places = b.Min(b.Add(chunker.range(b, chunker.width(clock)), before), b.Max(b.Sub(after, 1), 0))
    node.op_type = "Add"
    node.resize_inputs(2)
    node.replace_input_with(1, b.Mul(b.Cast(places, to=chunker.facts.dtype(start)), delta))


def _recurrent(chunker: Chunker, b: Builder, node: ir.Node, plan: ChunkPlan) -> None:
    shape = [*chunker.timeline.frames_shape(node.inputs[0], 1)[:2], attribute(node, "hidden_size")]
    zero = np.zeros((), chunker.facts.dtype(node.inputs[0]).numpy())
    names = ["hidden", "cell"] if node.op_type == "LSTM" else ["hidden"]
    node.resize_outputs(1 + len(names))
    set_operand(node, 4, None)
    for index, name in enumerate(names):
        old = chunker.carry(b, name, shape, operand(node, 5 + index) or zero, plan.track.clock)
        set_operand(node, 5 + index, old)
        last = node.outputs[1 + index]
        last.name = last.name or b.names.fresh(f"{node.name}:{1 + index}")
        _hand_on_last(chunker, b, plan, old, last)


def _scan(chunker: Chunker, b: Builder, node: ir.Node, plan: ChunkPlan) -> None:
    olds = []
    for index, carried in enumerate(scan_parts(node).carried):
        olds.append(chunker.carry(b, "state", chunker.facts.shape(carried.last), carried.first, plan.track.clock))
        node.replace_input_with(index, olds[-1])
        if plan.track.clock.is_slow:
            chunker.hand_on(olds[-1], carried.last)
        else:
            _hand_on_last(chunker, b, plan, olds[-1], carried.last)
    if plan.track.clock.is_slow:
        _skip_placeholder(chunker, b, node, plan, olds)


def _skip_placeholder(chunker: Chunker, b: Builder, node: ir.Node, plan: ChunkPlan, olds: list[ir.Value]) -> None:
    """The Scan becomes an If around a copy. Its body may be a whole model, for which most calls have no window."""
    facts, clock, busy, idle = chunker.facts, plan.track.clock, b.subgraph("busy"), b.subgraph("idle")
    blanks = []
    for value in node.outputs[len(olds) :]:
        shape = build_sizes(b, facts, chunker.timeline.frames_shape(value, CHUNK), {CHUNK: chunker.width(clock)})
        blanks.append(idle.Expand(np.zeros((), facts.dtype(value).numpy()), shape))
    name, node.name = node.name, b.names.fresh(f"{node.name}/unless_idle")
    attributes = {key: node.attributes.pop(key) for key in list(node.attributes)}
    results = busy.Scan(*node.inputs, outputs=len(node.outputs), **attributes)
    results[0].producer().name = name
    node.op_type = "If"
    node.resize_inputs(1)
    node.replace_input_with(0, b.Squeeze(b.Greater(chunker.count(clock), 0), [0]))
    set_attributes(node, then_branch=busy.finish(*results), else_branch=idle.finish(*olds, *blanks))


def _hand_on_last(chunker: Chunker, b: Builder, plan: ChunkPlan, old: ir.Value, last: ir.Value) -> None:
    new = chunker.unless_empty(b, plan.track.clock, last, old)
    if new is not last and (layer := last.producer()) and (choice := new.producer()):
        layer.append(choice)
        replace(last, new)
    chunker.hand_on(old, new)


def _cumulative(chunker: Chunker, b: Builder, node: ir.Node, plan: ChunkPlan) -> None:
    """The chunk is summed on its own, and then added to the total so far."""
    chunk, axis = operands(node)[0], plan.track.axis
    total = _Total(chunker, b, "total", chunk, plan)
    start, end = (0, -1) if attribute(node, "exclusive", 0) else (1, PAST_END)
    node.replace_input_with(0, terms := b.Concat(total.residual, chunk, axis=axis))
    terms.dtype = chunker.facts.dtype(chunk)
    set_attributes(node, exclusive=0)

    def finish(sums: ir.Value) -> ir.Value:
        total.add(b.Slice(sums, [-1], [PAST_END], [axis]))
        return b.Add(total.old, b.Slice(sums, [start], [end], [axis]))

    _follow_with(b, node, finish)


class _Total:
    """A sum over an endless stream. Floats carry what rounding left out, or the total would stop growing."""

    def __init__(self, chunker: Chunker, b: Builder, name: str, chunk: ir.Value, plan: ChunkPlan) -> None:
        self._chunker, self._b, self._clock = chunker, b, plan.track.clock
        shape, self._zero = chunker.timeline.frames_shape(chunk, 1), np.zeros((), chunker.facts.dtype(chunk).numpy())
        self.old = chunker.carry(b, name, shape, self._zero, self._clock)
        self.residual = chunker.carry(b, "residual", shape, self._zero, self._clock)

    def add(self, term: ir.Value) -> ir.Value:
        """`term` includes the residual. Gives the new total."""
        b, chunker = self._b, self._chunker
        pairs = zip(compensated_add(b, self.old, term, self._zero.dtype), (self.old, self.residual), strict=True)
        total, residual = (chunker.unless_empty(b, self._clock, new, old) for new, old in pairs)
        chunker.hand_on(self.old, total)
        chunker.hand_on(self.residual, residual)
        return total


def _sum_or_mean(chunker: Chunker, b: Builder, node: ir.Node, plan: ChunkPlan) -> None:
    """As `_summary`."""
    chunk, clock = operands(node)[0], plan.track.clock
    dtype, total = chunker.facts.dtype(chunk), _Total(chunker, b, plan.kind.lower(), chunk, plan)
    change = b.ReduceSum(chunk, [plan.track.axis])
    if plan.kind == "Mean":
        count = b.Cast(b.Mul(chunker.count(clock), plan.track.block), to=dtype)
        so_far = b.Cast(b.Mul(b.Max(chunker.made(clock)[1], 1), plan.track.block), to=dtype)
        # An infinite mean stays so. Subtracting it from itself would give NaN.
        finite = b.Where(b.IsInf(total.old), np.zeros((), dtype.numpy()), total.old)
        change = b.Div(b.Sub(change, b.Mul(finite, count)), so_far)
    node.replace_input_with(0, total.add(b.Add(change, total.residual)))


def _summary(chunker: Chunker, b: Builder, node: ir.Node, plan: ChunkPlan) -> None:
    """Give the node one frame that stands for all so far."""
    chunk, axis, clock = operands(node)[0], plan.track.axis, plan.track.clock
    dtype = chunker.facts.dtype(chunk)
    neutral = np.array({"Max": -np.inf, "Min": np.inf}.get(plan.kind, 0), dtype.numpy())
    old = chunker.carry(b, plan.kind.lower(), chunker.timeline.frames_shape(chunk, 1), neutral, clock)
    match plan.kind:
        case "first":
            new = b.Where(b.Equal(chunker.made(clock)[0], 0), b.Slice(chunk, [0], [1], [axis]), old)
        case "last":
            new = b.Slice(chunk, [-1], [PAST_END], [axis])
        case "Max" | "Min":
            reduce = getattr(b, f"Reduce{plan.kind}")
            # The axes became an input in opset 18.
            new = b.op(
                plan.kind, old, reduce(chunk, [axis]) if chunker.facts.opset >= 18 else reduce(chunk, axes=[axis])
            )
        case _:
            raise ValueError(f"{plan.kind} is no summary")
    new = chunker.unless_empty(b, clock, new, old)
    chunker.hand_on(old, new)
    node.replace_input_with(0, new)


REWRITES: dict[Kind, Callable[[Chunker, Builder, ir.Node, ChunkPlan], None]] = {
    "framewise": lambda chunker, b, node, plan: None,
    "window": _window,
    "transposed": _transposed,
    "resize": _resize,
    "unfold": _unfold,
    "positions": _positions,
    "recurrent": _recurrent,
    "scan": _scan,
    "cumulative": _cumulative,
    "first": _summary,
    **dict.fromkeys(SUMMARIES, _summary),
    "Sum": _sum_or_mean,
    "Mean": _sum_or_mean,
}
