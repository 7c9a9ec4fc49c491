"""Lay a table's rows, or a text's tokens, along the time axis of a model's inputs."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from itertools import pairwise
from typing import Self

import numpy as np

from deploykit.errors import DeploykitError
from deploykit.samples.interface import Arrays, Interface, Tensor, stacked
from deploykit.samples.tables import column_names, numbers, texts
from deploykit.samples.text import TEXT
from deploykit.support.units import shape_text
from deploykit.symbolic.axes import is_batch

FUTURE = "future"  # starts the name of an input that takes the rows after the others'
STRETCH = 256  # rows, for a dynamic dimension that has no limit
_LONGEST_STRETCH = 1 << 16  # a compiled model has a limit even where its recipe gave none


@dataclass(frozen=True)
class RowLayout:
    """Where an input has its time and its features. Every other axis is 1."""

    tensor: Tensor
    time: int | None  # None if it takes one row
    features: int | None  # None if a row is one number

    @classmethod
    def of(cls, tensor: Tensor, width: int, stream: str | None) -> Self | None:
        """For rows of `width` numbers, if they fit."""
        shape = tensor.shape
        features = max((axis for axis, dim in enumerate(shape) if dim == width > 1), default=None)
        fixed = [axis for axis, dim in enumerate(shape) if isinstance(dim, int) and dim > 1 and axis != features]
        free = [axis for axis, dim in enumerate(shape) if isinstance(dim, str) and not is_batch(dim)]
        if stream in shape:
            free = [shape.index(stream)]
        elif fixed and free == [0]:  # a batch whose name does not say so
            free = []
        times = fixed + free[-1:]
        if times[1:] or (width > 1 and features is None):
            return None
        return cls(tensor, next(iter(times), None), features)

    @property
    def length(self) -> int | str:
        return 1 if self.time is None else self.tensor.shape[self.time]

    def laid_out(self, rows: np.ndarray) -> np.ndarray:
        """From [rows, features]."""
        sizes = {self.time: len(rows), self.features: rows.shape[1]}
        features_first = self.time is not None and self.features is not None and self.features < self.time
        return (rows.T if features_first else rows).reshape([sizes.get(a, 1) for a in range(len(self.tensor.shape))])


def column_layouts(model: Interface) -> list[RowLayout]:
    layouts = []
    for tensor in model.inputs:
        if names := model.columns.get(tensor.name):
            if not (layout := RowLayout.of(tensor, len(names), model.stream)):
                raise DeploykitError(
                    f"rows of the {len(names)} column(s) {list(names)} do not fit the input {tensor.name!r} "
                    f"{shape_text(tensor.shape)}. Name a column for each of its features."
                )
            layouts.append(layout)
    return layouts


def cut_table(table: Arrays, model: Interface) -> Iterator[tuple[range, Callable[[], Arrays]]]:
    """Each sample's rows, and a function that gives its arrays."""
    if not model.columns:
        raise DeploykitError(
            f"it is a table, with the columns {column_names(table)}. Name those that the model reads, in its order, "
            "with `columns` in the recipe or --columns, and export again."
        )
    if tokenizer := model.text.tokenizer:
        for row, text in enumerate(texts(table, model.columns[tokenizer.input][0])):
            yield range(row, row + 1), partial(dict, {TEXT: np.array(text)})
        return
    layouts = column_layouts(model)
    values = {x: numbers(table, model.columns[x.tensor.name], x.tensor) for x in layouts}
    future = [x for x in layouts if x.tensor.name.lower().startswith(FUTURE) and isinstance(x.length, int)]
    past = [x for x in layouts if x not in future] or layouts
    ahead = max((int(x.length) for x in layouts if x not in past), default=0)
    count = len(values[past[0]])
    if not (spans := _spans(count - ahead, past, model)):
        raise DeploykitError(f"its {count} row(s) are too few for one sample. Give a longer table.")

    def call(span: range) -> Arrays:
        arrays = {}
        for layout, rows in values.items():
            length = layout.length if isinstance(layout.length, int) else len(span)
            start = span.stop - length if layout in past else span.stop
            arrays[layout.tensor.name] = layout.laid_out(rows[start : start + length])
        return arrays

    if model.stacks_calls:
        yield range(spans[-1].stop), lambda: stacked(list(map(call, spans)))
    else:
        yield from ((span, partial(call, span)) for span in spans)


def _spans(count: int, layouts: list[RowLayout], model: Interface) -> list[range]:
    """The rows of each call. Rows that do not fill a last window are left out."""
    if count < 1:
        return []
    if (size := next((x.length for x in layouts if isinstance(x.length, str)), None)) is None:
        window = max(int(x.length) for x in layouts)
        return [range(start, start + window) for start in range(0, count - window + 1, window)]
    if size == model.stream:
        return [range(count)]
    least, limit = model.bounds.get(size, (1, None))
    longest = limit if limit and limit < _LONGEST_STRETCH else max(STRETCH, 2 * least)
    if model.stacks_calls:  # its calls are stacked, and so have one length
        return [range(start, stop) for start, stop in pairwise(range(0, count + 1, min(longest, count)))]
    parts = math.ceil(count / longest)
    return [range(start, stop) for start, stop in pairwise(count * part // parts for part in range(parts + 1))]
