"""Made-up inputs that a model accepts: its tokens are in range, and its lengths fit its sequences."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from enum import Enum, auto
from typing import Self

import numpy as np
import onnx_ir as ir

from deploykit.graph.elements import uses_of_elements
from deploykit.graph.interface import model_interface
from deploykit.graph.metadata import Metadata
from deploykit.graph.operators import RECURRENT
from deploykit.samples.collection import Samples
from deploykit.samples.interface import Arrays, Interface, Tensor, stacked
from deploykit.symbolic.axes import is_batch

# Operators whose second input indexes an axis of their first.
INDEXES = {"Gather", "GatherElements", "GatherND", "ScatterElements", "ScatterND"}


class Style(Enum):
    """From the most searching inputs to the ones that a model is surest to take."""

    RAGGED = auto()  # random values; every length is short of the sequence
    SORTED = auto()  # and the lengths descend
    FULL = auto()  # and the first row is full
    TAME = auto()  # the example repeated, or else positive numbers and ones


@dataclass(frozen=True)
class Domain:
    """What is known of the values that an input takes."""

    example: np.ndarray | None = None  # real ones, at any sizes
    rows: int | None = None  # of the table that it indexes
    steps: int | None = None  # of the recurrent layer whose lengths it holds
    mean: float = 0
    spread: float = 0.5

    @classmethod
    def of(cls, value: ir.Value, sizes: Mapping[str, int]) -> Self:
        """From what a graph does with it."""
        rows, steps = [], []
        for node, slot in uses_of_elements(value):
            if node.op_type in INDEXES and slot == 1:
                rows.append(_extent(node.inputs[0], node.attributes.get_int("axis", 0), sizes) or 1)
            elif node.op_type in RECURRENT and slot == 4:
                steps.append(_extent(node.inputs[0], node.attributes.get_int("layout", 0), sizes))
        return cls(rows=min(rows, default=None), steps=min(filter(None, steps), default=None))


def shape_at(tensor: Tensor, sizes: Mapping[str, int]) -> tuple[int, ...]:
    return tuple(sizes[dim] if isinstance(dim, str) else dim for dim in tensor.shape)


def made_up(
    tensor: Tensor, sizes: Mapping[str, int], domain: Domain, style: Style, random: np.random.Generator
) -> np.ndarray:
    shape, kind, example = shape_at(tensor, sizes), np.dtype(tensor.dtype).kind, domain.example
    if example is not None and (example.ndim != len(shape) or not example.size):
        example = None

    if style is Style.TAME and example is not None:
        array = _repeated(example, shape)
    elif domain.rows and kind != "b":
        array = random.integers(0, domain.rows, shape)
    elif style is Style.TAME:
        array = random.uniform(0.1, 1, shape) if kind == "f" else np.ones(shape)
    elif kind == "f" and example is not None and example.std() > 0:
        array = _repeated(example, shape) + random.normal(0, example.std() / 4, shape)
    elif kind == "f":
        array = random.normal(domain.mean, domain.spread, shape)
    elif longest := longest_length(tensor, sizes, domain):
        array = _lengths(math.prod(shape), longest, style, random).reshape(shape)
    else:
        array = random.choice([0, 1] if example is None else example.ravel(), shape)
    return np.asarray(array, tensor.dtype, order="C")


def longest_length(tensor: Tensor, sizes: Mapping[str, int], domain: Domain) -> int | None:
    """An integer for each row may be a length. If it is not, the model refuses it or takes it all the same."""
    if np.dtype(tensor.dtype).kind not in "iu" or len(tensor.shape) > 1:
        return None
    others = [size for name, size in sizes.items() if name not in tensor.shape and not is_batch(name)]
    return domain.steps or min(others, default=None)


def random_samples(
    model: ir.Model,
    count: int = 4,
    length: int = 32,
    interface: Interface | None = None,
    style: Style = Style.FULL,
    levels: Mapping[str, tuple[float, float]] | None = None,
) -> Samples:
    """`length` is the value of each dynamic dimension but the batch, and the number of calls in a stream.

    `levels` has the mean and the standard deviation of any of the float inputs.
    """
    interface, random = interface or model_interface(model), np.random.default_rng(0)
    sizes = {
        size: min(1 if is_batch(size) else length, limit or length) for size, (_, limit) in interface.bounds.items()
    }
    if interface.stream:  # its limit is that of one call, and a stream that is too short gives nothing to compare
        sizes[interface.stream] = length + max(4 * Metadata.of(model).warm_up, interface.least_length)
    domains = {str(value.name): Domain.of(value, sizes) for value in model.graph.inputs}
    for name, (mean, spread) in (levels or {}).items():
        domains[name] = replace(domains[name], mean=mean, spread=spread)

    def call() -> Arrays:
        return {tensor.name: made_up(tensor, sizes, domains[tensor.name], style, random) for tensor in interface.inputs}

    made = (stacked([call() for _ in range(length)]) if interface.stacks_calls else call() for _ in range(count))
    return Samples(made, interface)


def _extent(value: ir.Value | None, axis: int, sizes: Mapping[str, int]) -> int | None:
    if value is None:
        return None
    shape = value.shape if value.const_value is None else value.const_value.shape
    if shape is None:
        producer = value.producer()
        return _extent(producer.inputs[0], axis, sizes) if producer and producer.op_type == "DequantizeLinear" else None
    dim = shape[axis]
    return dim if isinstance(dim, int) else sizes.get(str(dim.value))


def _repeated(example: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
    indices = [np.arange(new) % old for new, old in zip(shape, example.shape, strict=True)]
    return example[np.ix_(*indices)]


def _lengths(rows: int, longest: int, style: Style, random: np.random.Generator) -> np.ndarray:
    lengths = np.sort(random.integers(1, max(longest, 2), rows))
    if style is Style.FULL:
        lengths[-1] = longest
    return np.roll(lengths, rows // 3) if style is Style.RAGGED else lengths[::-1]
