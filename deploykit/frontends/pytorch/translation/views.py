"""Read a part of a tensor, and write to a tensor through a view of it."""

from typing import TYPE_CHECKING

import onnx_ir as ir
import torch

from deploykit.frontends.pytorch.events import Window
from deploykit.frontends.pytorch.translation.program import Value
from deploykit.frontends.pytorch.translation.rules import rule_name
from deploykit.frontends.pytorch.translation.rules.indexing import from_front
from deploykit.frontends.pytorch.translation.rules.shapes import END, RESHAPES
from deploykit.frontends.pytorch.translation.scope import Operand, Scope
from deploykit.symbolic import dims
from deploykit.symbolic.dims import Dim
from deploykit.symbolic.sizes import symbols

if TYPE_CHECKING:
    from deploykit.frontends.pytorch.translation.walk import Walk


def window(walk: "Walk", part: Window, x: Operand) -> ir.Value:
    g, size = walk.scope, x.shape[part.axis]
    for body, is_guarded in walk.loops:
        if (row := body.row(x, part, is_guarded)) is not None:
            return row
    if part.length is None or (part.length == 1 and not _is_plainly_inside(g, part.start, size)):
        is_from_end = not isinstance(part.start, int) and isinstance(part.start - size, int)
        row = g.Gather(x, g.size(part.start - size) if is_from_end else _position(g, part.start), axis=part.axis)
        return row if part.length is None else g.Unsqueeze(row, [part.axis])
    if part.written:
        start, stop = part.written
    else:
        start, stop = part.start, part.start + part.length * part.step
        stop = stop if part.step > 0 else stop - size
    return sliced(g, x, part.axis, start, stop, part.step)


def _is_plainly_inside(g: Scope, position: Dim, size: Dim) -> bool:
    """To the compiler too. It takes any other slice of one row for a dynamic one, which never broadcasts."""
    is_inside = min(dims.low(position), dims.low(size - 1 - position)) >= 0
    return is_inside and not any(symbol in g.scalars for symbol in symbols(position, size))


def _position(g: Scope, start: Dim) -> ir.Value:
    """One that is still negative lies before the front, and must not count from the end again."""
    position = Operand(g.size(start), (), torch.int64)
    return position.value if g.formulas.is_nonnegative(start) else from_front(g, position)


def sliced(g: Scope, x: Operand | ir.Value, axis: int, start: Dim | None, stop: Dim | None, step: int = 1) -> ir.Value:
    start = (0 if step > 0 else -1) if start is None else start
    stop = (END if step > 0 else -END) if stop is None else stop
    return g.Slice(x, g.sizes([start]), g.sizes([stop]), [axis], [step])


def spliced(g: Scope, whole: Operand, axis: int, start: Dim, length: Dim, new: ir.Value) -> ir.Value:
    """With `new` in place of those positions."""
    before = [] if start == 0 else [sliced(g, whole, axis, 0, start)]
    after = [] if start + length == whole.shape[axis] else [sliced(g, whole, axis, start + length, None)]
    return g.Concat(*before, new, *after, axis=axis) if before or after else new


def written_through(walk: "Walk", view: Value, new: ir.Value) -> ir.Value:
    """What the view's base holds once the view holds `new`."""
    assert view.base and view.step
    g, action, shape = walk.scope, view.step.action, view.base.shape
    if rule_name(action) in RESHAPES:
        return g.reshaped(new, shape)
    base = walk.read(view.base)
    if isinstance(action, Window):
        length = 1 if action.length is None else action.length
        new = g.Unsqueeze(new, [action.axis]) if action.length is None else new
        margins = [action.start, shape[action.axis] - 1 - action.start] if action.length is None else []
        is_within = all(map(g.formulas.is_nonnegative, margins))
        if action.step == 1 and is_within and not any(symbol in g.scalars for symbol in symbols(action.start, length)):
            return spliced(g, base, action.axis, action.start, length, new)
        places = g.Add(g.Mul(g.Range(0, g.size(length), 1), action.step), _position(g, action.start))
        column = g.Reshape(places, [-1 if axis == action.axis else 1 for axis in range(base.rank)])
        extent = [length if axis == action.axis else size for axis, size in enumerate(shape)]
        return g.ScatterElements(base, g.Expand(column, g.sizes(extent)), new, axis=action.axis)
    # Any other view, applied to the elements' numbers, says where each goes.
    numbers = g.reshaped(g.Range(0, g.size(dims.product(shape)), 1), shape)
    places = walk.replayed(view, Operand(numbers, shape, torch.int64))
    return g.reshaped(g.ScatterElements(*(g.Reshape(x, [-1]) for x in (base, places, new))), shape)
