"""Cut batches, stacked arrays and recorded streams into the samples that a model takes."""

import re
from collections.abc import Callable, Container, Iterator
from dataclasses import replace
from functools import lru_cache, partial
from itertools import product
from typing import TypeAlias

import numpy as np

from deploykit.errors import DeploykitError
from deploykit.samples.batch_axis import Axes, batch_axis, leads_with_batch, possible_axes, row_of, surplus_axis
from deploykit.samples.interface import Arrays, Interface
from deploykit.samples.layout import SampleLayout
from deploykit.samples.sources import SampleSource

# One way to cut a source's arrays: the number of pieces, and a function that gives any of them.
Cut: TypeAlias = tuple[int, Callable[[Arrays, int], Arrays]]
_WHOLE: Cut = 1, lambda arrays, index: arrays
_USUAL_INPUT = re.compile(r"x(_.*)?", re.IGNORECASE)
_USUAL_LABEL = re.compile(r"y(_.*)?|labels?|targets?", re.IGNORECASE)
_read_last = lru_cache(maxsize=1)(SampleSource.read)  # a batch's rows are mostly read one after another


def unbatched(source: SampleSource, interface: Interface) -> list[SampleSource]:
    """By the first cut whose pieces fit. If none does, reading the source tells what is wrong with it."""
    if (layout := source.layout) is None:
        return [source]
    try:
        arrays = source.read()
    except DeploykitError:
        return [source]
    if layout.stacked and (key := _lone_input(arrays, layout, interface)):
        whole, name = source.reader, interface.inputs[0].name
        source = replace(source, reader=lambda: _renamed(whole(), key, name))
        arrays = _renamed(arrays, key, name)
    if not (cuts := next(_fitting_cuts(arrays, layout, interface), None)):
        return [replace(source, advice=_advice(layout, interface))]
    (rows, row), (calls, call) = cuts
    if rows * calls == 1 and (pair := _two_samples(arrays, layout, interface)):
        return pair
    lacks_stream = interface.stacks_calls and not layout.stream
    if lacks_stream and not (call is _as_stream and _are_first_calls(arrays, rows, layout, interface)):
        source = replace(source, recorded=None)  # only a first call repeats the recorded one
    part, digits = ("row", len(str(rows * calls - 1))) if layout.stacked else ("part", 1)

    def piece(number: int) -> SampleSource:
        r, c = divmod(number, calls)
        name, place = source.name, source.place
        if rows * calls > 1:
            name, place = f"{name}_{number:0{digits}}", f"{place}, {part} {number}"
        recorded = source.recorded and replace(source.recorded, row=r, rows=rows, call=c if call is _call else None)
        return SampleSource(name, place, lambda: call(row(_read_last(source), r), c), recorded=recorded)

    return list(map(piece, range(rows * calls)))


def _fitting_cuts(arrays: Arrays, layout: SampleLayout, interface: Interface) -> Iterator[tuple[Cut, Cut]]:
    if not arrays.keys() >= {tensor.name for tensor in interface.inputs}:
        return
    by_row = _by_first_axis(arrays, interface) if layout.stacked else _by_row(arrays, layout, interface)
    cuts = list(product(by_row, _by_call(arrays, layout, interface)))
    if layout.recorded:  # the rows of one call would also fit as the calls of one stream
        cuts.sort(key=lambda cut: cut[1][1] is not _as_stream)
    for (rows, row), (calls, call) in cuts:
        if rows and calls and interface.takes_shapes_of(call(row(arrays, 0), 0)):
            yield (rows, row), (calls, call)


def _are_first_calls(arrays: Arrays, rows: int, layout: SampleLayout, interface: Interface) -> bool:
    """Whether the rows are those of a batch, which was fed no state."""
    batches = (x.shape[axis] for x, axis in zip(arrays.values(), layout.batch_axes, strict=False) if axis)
    return arrays.keys() <= {tensor.name for tensor in interface.inputs} and (rows == 1 or rows in batches)


def _two_samples(arrays: Arrays, layout: SampleLayout, interface: Interface) -> list[SampleSource]:
    """A pair is not `(X, y)` if each of its arrays is one whole sample."""
    name = interface.inputs[0].name
    if not (layout.stacked and layout.batch_axes and list(arrays) == [name, "label"]):
        return []
    parts = [{name: x} for x in arrays.values()]
    if arrays[name].dtype != arrays["label"].dtype or not all(map(interface.takes_shapes_of, parts)):
        return []
    return [SampleSource(f"{index:03}", f"sample {index}", part.copy) for index, part in enumerate(parts)]


def _lone_input(arrays: Arrays, layout: SampleLayout, interface: Interface) -> str | None:
    """Among arrays such as X and y, the one that can be the input, if none has its name."""
    if len(interface.inputs) != 1 or (name := interface.inputs[0].name) in arrays:
        return None
    fitting = [key for key, x in arrays.items() if any(_fitting_cuts({name: x}, layout, interface))]
    if len(fitting) > 1:
        fitting = [key for key in fitting if _USUAL_INPUT.fullmatch(key)]
    return fitting[0] if len(fitting) == 1 and not _USUAL_LABEL.fullmatch(fitting[0]) else None


def _renamed(arrays: Arrays, old: str, new: str) -> Arrays:
    return {new if name == old else name: x for name, x in arrays.items()}


def first_calls(source: SampleSource, states: Container[str]) -> list[Arrays]:
    """With a batch of one, and with zeros for those of `states` that a recording left out.

    Where several axes of a recorded call could be its batch, there is one for each choice, the likeliest first.
    """
    arrays = source.read()
    if (layout := source.layout) is None:
        return [arrays]
    if layout.stacked:
        first_row = row_of(arrays, 0, tuple(-x.ndim if x.size else None for x in arrays.values()))
        return [first_row] if layout.batch_axes else [arrays, first_row]
    arrays = _call(arrays, 0) if layout.stream else arrays
    zeros = {name: np.zeros(state.shape, state.dtype) for name, state in layout.state.items() if name in states}
    if not (layout.recorded and any(layout.batch_axes)):
        return [row_of(arrays, 0, layout.batch_axes) | zeros]
    choices = possible_axes([x.shape for x in arrays.values()], layout.batch_axes)
    return [row_of(arrays, 0, axes) | zeros for axes in choices]


def _by_first_axis(arrays: Arrays, interface: Interface) -> Iterator[Cut]:
    """Arrays that fit as they are make one sample, unless the model takes their rows as a batch."""
    first = next((tensor for tensor in interface.inputs if arrays[tensor.name].ndim), None)
    if first is None:
        yield _WHOLE
        return
    shape = arrays[first.name].shape
    if interface.stacks_calls or len(shape) != len(first.shape) or not leads_with_batch(first.shape):
        yield _WHOLE
    # [50, 1, 8] for [1, T, 8] is no 50 rows: its axes are swapped.
    if len(shape) == len(first.shape) and first.shape[:1] == (1,) and not surplus_axis(first.shape, shape, False):
        return
    axes = tuple(-x.ndim if x.shape[:1] == shape[:1] else None for x in arrays.values())
    yield from _rows(shape[0], axes)
    yield _WHOLE


def _rows(count: int, axes: Axes) -> Iterator[Cut]:
    """Without its axis, a row fits wherever the model has its batch."""
    for keep_axis in (False, True):
        yield count, partial(row_of, axes=axes, keep_axis=keep_axis)


def _by_row(arrays: Arrays, layout: SampleLayout, interface: Interface) -> Iterator[Cut]:
    """A loader's rows are separate samples even if the model takes batches. Anything else is cut only if it must be."""
    from_loader = bool(layout.batch_axes) and not layout.recorded
    if not from_loader:
        yield _WHOLE
    axes = layout.batch_axes if from_loader else _surplus_axes(arrays, layout, interface)
    lengths = {x.shape[axis] for x, axis in zip(arrays.values(), axes, strict=False) if axis and -axis <= x.ndim}
    if len(lengths) == 1:
        yield from _rows(min(lengths), axes) if from_loader else [(min(lengths), partial(row_of, axes=axes))]
    if from_loader:
        yield _WHOLE


def _surplus_axes(arrays: Arrays, layout: SampleLayout, interface: Interface) -> Axes:
    """Labels have their batch where the first input has it."""
    axes = {x.name: surplus_axis(x.shape, arrays[x.name].shape, layout.recorded) for x in interface.inputs}
    if not (found := [(name, axis) for name, axis in axes.items() if axis]):
        return ()
    call, (name, axis) = _call(arrays, 0) if layout.stream else arrays, found[0]
    rows, usual = call[name].shape[axis], axis + call[name].ndim
    return tuple(axes[name] if name in axes else batch_axis(name, x.shape, rows, usual) for name, x in call.items())


def _by_call(arrays: Arrays, layout: SampleLayout, interface: Interface) -> Iterator[Cut]:
    yield _WHOLE
    if layout.stream and interface.stream:
        yield 1, lambda arrays, _: _joined(arrays, interface)
    elif layout.stream and not interface.states:  # the module wrote to an attribute, and never read it
        yield len(next(iter(arrays.values()))), _call
    elif not layout.stream and interface.stacks_calls and (layout.recorded or layout.batch_axes):
        yield 1, _as_stream


def _as_stream(arrays: Arrays, index: int) -> Arrays:
    """Of one call."""
    return {name: x[None] for name, x in arrays.items()}


def _call(arrays: Arrays, index: int) -> Arrays:
    return {name: x[index, ...] for name, x in arrays.items()}


def _joined(arrays: Arrays, interface: Interface) -> Arrays:
    """A stream's chunks as one sequence."""
    joined = _call(arrays, 0)
    for tensor in interface.inputs:
        if interface.stream in tensor.shape and arrays[tensor.name].ndim == len(tensor.shape) + 1:
            joined[tensor.name] = np.concatenate(arrays[tensor.name], tensor.shape.index(interface.stream))
    return joined


def _advice(layout: SampleLayout, interface: Interface) -> str:
    if not layout.state or interface.states:
        return ""
    pairs = ", ".join(f'{name} = "{state.output}"' for name, state in layout.state.items())
    return (
        f" It was recorded as a stream, without its state. Export with [state] {pairs}, or record with streams=False."
    )
