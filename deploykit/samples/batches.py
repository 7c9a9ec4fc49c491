"""Cut the batches and the recorded streams that came from Python into the samples that a model takes."""

from collections.abc import Callable, Container, Iterator, Sequence
from dataclasses import replace
from functools import lru_cache, partial
from itertools import product
from typing import TypeAlias

import numpy as np

from deploykit.errors import DeploykitError
from deploykit.samples.interface import Arrays, Interface
from deploykit.samples.items import axes_of_length
from deploykit.samples.layout import Layout
from deploykit.samples.sources import Source

# One way to cut a source's arrays: the number of pieces, and a function that gives any of them.
Cut: TypeAlias = tuple[int, Callable[[Arrays, int], Arrays]]
_WHOLE: Cut = 1, lambda arrays, index: arrays
_read_last = lru_cache(maxsize=1)(Source.read)  # a batch's rows are mostly read one after another


def unbatched(source: Source, interface: Interface) -> list[Source]:
    """By the first cut whose pieces fit. If none does, reading the source tells what is wrong with it."""
    if (layout := source.layout) is None:
        return [source]
    try:
        arrays = source.read()
    except DeploykitError:
        return [source]
    if not arrays.keys() >= {tensor.name for tensor in interface.inputs}:
        return [replace(source, advice=_advice(layout, interface))]
    for (rows, row), (calls, call) in product(_by_row(arrays, layout, interface), _by_call(arrays, layout, interface)):
        if not (rows and calls and interface.takes_shapes_of(call(row(arrays, 0), 0))):
            continue

        def read(r: int, c: int, row: Callable = row, call: Callable = call) -> Arrays:
            return call(row(_read_last(source), r), c)

        pieces = list(product(range(rows), range(calls)))
        if len(pieces) == 1:
            return [Source(source.name, source.place, partial(read, 0, 0))]
        return [
            Source(f"{source.name}_{index}", f"{source.place}, part {index}", partial(read, *piece))
            for index, piece in enumerate(pieces)
        ]
    return [replace(source, advice=_advice(layout, interface))]


def first_call(source: Source, states: Container[str]) -> Arrays:
    """With a batch of one, and with zeros for those of `states` that a recording left out."""
    arrays = source.read()
    if (layout := source.layout) is None:
        return arrays
    arrays = _row(layout.batch_axes, True, arrays, 0)
    zeros = {name: np.zeros(state.shape, state.dtype) for name, state in layout.state.items() if name in states}
    return (_call(arrays, 0) if layout.stream else arrays) | zeros


def _by_row(arrays: Arrays, layout: Layout, interface: Interface) -> Iterator[Cut]:
    """A loader's rows are separate samples even if the model takes batches. Anything else is cut only if it must be."""
    from_loader = bool(layout.batch_axes) and not layout.recorded
    if not from_loader:
        yield _WHOLE
    axes = layout.batch_axes if from_loader else _surplus_axes(arrays, layout, interface)
    lengths = {x.shape[axis] for x, axis in zip(arrays.values(), axes, strict=False) if axis and -axis <= x.ndim}
    if len(lengths) == 1:
        # Without its axis, a row fits wherever the model has its batch.
        yield from ((min(lengths), partial(_row, axes, keep)) for keep in (False, True)[not from_loader :])
    if from_loader:
        yield _WHOLE


def _surplus_axes(arrays: Arrays, layout: Layout, interface: Interface) -> tuple[int | None, ...]:
    """Those on which the model takes a batch of 1 and the arrays hold more."""
    surplus: dict[str, int] = {}
    for tensor in interface.inputs:
        shape = arrays[tensor.name].shape
        pairs = {-n: pair for n, pair in enumerate(zip(tensor.shape[::-1], shape[::-1], strict=False), 1)}
        axes = [axis for axis, (wanted, length) in pairs.items() if wanted == 1 < length]
        # [50, 1, 8] for [1, T, 8] is no batch: its axes are swapped.
        swapped = any(isinstance(wanted, str) and length == 1 for wanted, length in pairs.values())
        if axes and (layout.recorded or (axes == [-len(shape)] and not swapped)):
            surplus[tensor.name] = axes[-1]
    if not surplus:
        return ()
    name, axis = next(iter(surplus.items()))
    labels = axes_of_length(_call(arrays, 0) if layout.stream else arrays, arrays[name].shape[axis])
    inputs = {tensor.name for tensor in interface.inputs}
    return tuple(surplus.get(name) if name in inputs else axis for name, axis in zip(arrays, labels, strict=True))


def _row(axes: Sequence[int | None], keep_axis: bool, arrays: Arrays, index: int) -> Arrays:
    cut = {
        name: np.asarray(x.take([index] if keep_axis else index, axis))
        for (name, x), axis in zip(arrays.items(), axes, strict=False)
        if axis and -axis <= x.ndim
    }
    return arrays | cut


def _by_call(arrays: Arrays, layout: Layout, interface: Interface) -> Iterator[Cut]:
    yield _WHOLE
    if layout.stream and interface.stream:
        yield 1, lambda arrays, _: _joined(arrays, interface)
    elif layout.stream and not interface.states:  # the module wrote to an attribute, and never read it
        yield len(next(iter(arrays.values()))), _call
    elif not layout.stream and interface.stacks_calls and (layout.recorded or layout.batch_axes):
        yield 1, lambda arrays, _: {name: x[None] for name, x in arrays.items()}


def _call(arrays: Arrays, index: int) -> Arrays:
    return {name: x[index, ...] for name, x in arrays.items()}


def _joined(arrays: Arrays, interface: Interface) -> Arrays:
    """A stream's chunks as one sequence."""
    joined = _call(arrays, 0)
    for tensor in interface.inputs:
        if interface.stream in tensor.shape and arrays[tensor.name].ndim == len(tensor.shape) + 1:
            joined[tensor.name] = np.concatenate(arrays[tensor.name], tensor.shape.index(interface.stream))
    return joined


def _advice(layout: Layout, interface: Interface) -> str:
    if not layout.state or interface.states:
        return ""
    pairs = ", ".join(f'{name} = "{state.output}"' for name, state in layout.state.items())
    return (
        f" It was recorded as a stream, without its state. Export with [state] {pairs}, or record with streams=False."
    )
