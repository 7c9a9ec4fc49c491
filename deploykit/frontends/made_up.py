"""Made-up values for a model's inputs."""

from collections.abc import Mapping
from enum import Enum, auto

import numpy as np

from deploykit.samples import Tensor
from deploykit.symbolic.axes import is_batch


class Style(Enum):
    """From the most searching inputs to the ones that a model is surest to take."""

    RAGGED = auto()  # random values; every length is short of the sequence
    SORTED = auto()  # and the lengths descend
    FULL = auto()  # and the first row is full
    TAME = auto()  # the example repeated, or else positive numbers and ones


def shape_at(tensor: Tensor, sizes: Mapping[str, int]) -> tuple[int, ...]:
    return tuple(sizes[dim] if isinstance(dim, str) else dim for dim in tensor.shape)


def made_up(
    tensor: Tensor, sizes: Mapping[str, int], example: np.ndarray | None, style: Style, random: np.random.Generator
) -> np.ndarray:
    """`example` holds real values of this input, at any sizes."""
    shape, kind = shape_at(tensor, sizes), np.dtype(tensor.dtype).kind
    if example is not None and (example.ndim != len(shape) or not example.size):
        example = None
    other_sizes = [size for name, size in sizes.items() if name not in tensor.shape and not is_batch(name)]

    if style is Style.TAME and example is not None:
        array = _repeated(example, shape)
    elif style is Style.TAME:
        array = random.uniform(0.1, 1, shape) if kind == "f" else np.ones(shape)
    elif kind == "f" and example is not None and example.std() > 0:
        array = _repeated(example, shape) + random.normal(0, example.std() / 4, shape)
    elif kind == "f":
        array = random.normal(0, 0.5, shape)
    elif kind != "b" and len(shape) <= 1 and other_sizes:
        # An integer for each row may be a length. If it is not, the source refuses it or takes it all the same.
        array = _lengths(int(np.prod(shape)), min(other_sizes), style, random).reshape(shape)
    else:
        array = random.choice([0, 1] if example is None else example.ravel(), shape)
    return np.asarray(array, tensor.dtype, order="C")


def _repeated(example: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
    indices = [np.arange(new) % old for new, old in zip(shape, example.shape, strict=True)]
    return example[np.ix_(*indices)]


def _lengths(rows: int, longest: int, style: Style, random: np.random.Generator) -> np.ndarray:
    lengths = np.sort(random.integers(1, max(longest, 2), rows))
    if style is Style.FULL:
        lengths[-1] = longest
    return np.roll(lengths, rows // 3) if style is Style.RAGGED else lengths[::-1]
