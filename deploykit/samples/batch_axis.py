"""Which axis of an array is its batch. Axes are counted from the end, so that a stream's calls may come before them."""

import re
from collections.abc import Iterator, Mapping, Sequence
from itertools import islice, product

import numpy as np

from deploykit.errors import DeploykitError
from deploykit.symbolic.axes import is_batch

Shape = tuple[int, ...]
Axes = tuple[int | None, ...]  # one for each array of a sample; None for an array that all rows share
_MOST_CHOICES = 16
_COUNT = re.compile(r"n|(n|num)?_?(samples|windows|examples|sequences|rows)", re.IGNORECASE)


def axes_of_length(shape: Shape, rows: int) -> list[int]:
    return [axis - len(shape) for axis, length in enumerate(shape) if length == rows]


def batch_axis(name: str, shape: Shape, rows: int, usual: int | None = None) -> int | None:
    """The axis that is as long as the batch. Only `usual`, which comes from other knowledge, decides among several."""
    axes = axes_of_length(shape, rows)
    if len(axes) < 2 or rows == 1:
        return next(iter(axes), None)
    if usual is not None and (axis := usual - len(shape) * (usual >= 0)) in axes:
        return axis
    if len(_leading_axes(shape, rows)) == 1:
        return axes[0]
    raise DeploykitError(
        f"{name!r} has shape {list(shape)} in a batch of {rows}, so either of two axes could be the batch. "
        "Use another batch size, or give the rows one by one."
    )


def grown_axis(of_two: Shape, of_three: Shape) -> int | None:
    """From an array's shapes in a batch of two rows and in one of three."""
    return next((axis for axis in axes_of_length(of_two, 2) if axis in axes_of_length(of_three, 3)), None)


def surplus_axis(wanted: Sequence[int | str], shape: Shape, in_models_order: bool) -> int | None:
    """The axis on which the model takes a batch of 1, and the array holds more."""
    pairs = {-n: pair for n, pair in enumerate(zip(wanted[::-1], shape[::-1], strict=False), 1)}
    axes = [axis for axis, (size, length) in pairs.items() if size == 1 < length]
    # [50, 1, 8] for [1, T, 8] is no batch: its axes are swapped.
    swapped = any(isinstance(size, str) and length == 1 for size, length in pairs.values())
    return axes[-1] if axes and (in_models_order or (axes == [-len(shape)] and not swapped)) else None


def leads_with_batch(wanted: Sequence[int | str]) -> bool:
    """Whether a model's input has a dynamic batch as its first axis. An `N` may also count frames."""
    could_be_frames = len(wanted) < 3 or wanted[1] == 1 or is_batch(wanted[1])
    return bool(wanted) and (is_batch(wanted[0]) or bool(_COUNT.fullmatch(str(wanted[0])) and not could_be_frames))


def likeliest_axis(shape: Shape, rows: int, time_first: bool) -> int | None:
    """Of a recorded input, from what the model's first recurrent layer was given."""
    axes = _leading_axes(shape, rows) or [None]
    return axes[-1] if time_first and len(shape) > 2 else axes[0]


def _leading_axes(shape: Shape, rows: int) -> list[int | None]:
    """A batch comes first, or right after time or the layers."""
    return [axis for axis in axes_of_length(shape, rows) if axis + len(shape) < 2]


def possible_axes(shapes: Sequence[Shape], guess: Axes) -> Iterator[Axes]:
    """Of a recorded call whose batch is as long as it is wide. Only a run of the model tells which choice is right."""
    rows = next(shape[axis] for shape, axis in zip(shapes, guess, strict=False) if axis)
    choices = [_leading_axes(shape, rows) or [None] for shape in shapes]
    alike = [tuple(axes[index] for axes in choices) for index in (0, -1)]
    return iter(dict.fromkeys([guess, *alike, *islice(product(*choices), _MOST_CHOICES)]))


def row_of(arrays: Mapping[str, np.ndarray], index: int, axes: Axes, keep_axis: bool = True) -> dict[str, np.ndarray]:
    cut = {
        name: np.asarray(x.take([index] if keep_axis else index, axis))
        for (name, x), axis in zip(arrays.items(), axes, strict=False)
        if axis and -axis <= x.ndim
    }
    return {**arrays, **cut}


def with_batch_axis(array: np.ndarray, wanted: Sequence[int | str]) -> np.ndarray:
    """With an axis of 1 added, if that is all that it lacks."""
    axes = [axis for axis, dim in enumerate(wanted) if is_batch(dim)] + [a for a, dim in enumerate(wanted) if dim == 1]
    varying = [axis for axis, dim in enumerate(wanted) if isinstance(dim, str)]
    if leads_with_batch(wanted) or (len(wanted) > 2 and varying == [0] and wanted[0] != "calls"):
        axes.append(0)  # a batch whose name does not say so
    fitting = (axis for axis in axes if fits([*wanted[:axis], *wanted[axis + 1 :]], array.shape))
    return next((np.expand_dims(array, axis) for axis in fitting), array)


def fits(wanted: Sequence[int | str], shape: Shape) -> bool:
    return len(shape) == len(wanted) and all(w == n for w, n in zip(wanted, shape, strict=True) if type(w) is int)
