"""What an operator's record holds, and the table of records.

A map of axes is written as in `einsum`: axes with equal labels are one axis, along which the operator treats each
position alone. An axis labelled None is mixed or consumed. An input without labels is a parameter.
"""

from collections.abc import Callable, Collection, Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import reduce
from typing import Any, NamedTuple, TypeAlias, TypeVar

import numpy as np
import onnx_ir as ir

from deploykit.graph.edit import attribute, operand, operator
from deploykit.graph.known import Known, known
from deploykit.symbolic.dims import Dim, least, low
from deploykit.symbolic.geometry import SlidingWindow
from deploykit.symbolic.sizes import Shape

T = TypeVar("T")
# A rule raises `Unknown` where the facts do not decide its answer.
Rule: TypeAlias = Callable[[ir.Node, Known], T]
Labels = Sequence[Hashable]
# The inputs' labels, and the outputs'. The last output's labels serve for any further ones.
Axes = tuple[Sequence[Labels], Sequence[Labels]]


class OperatorClass:
    """The names of the operators whose records have this class, or one of the narrower ones."""

    def __init__(self, *narrower: "OperatorClass") -> None:
        self._classes: set[OperatorClass | None] = {self, *(each for other in narrower for each in other._classes)}

    def __contains__(self, name: str) -> bool:
        return name in RECORDS and RECORDS[name].kind in self._classes

    def __iter__(self) -> Iterator[str]:
        return (name for name in RECORDS if name in self)


class AxisArgument(NamedTuple):
    """Where an operator that takes any rank is told its axes: in an attribute, or in the input at `slot`."""

    name: str = "axis"
    default: int | None = None
    slot: int | None = None
    # Whether they are axes of every input, and not only of the first.
    of_all_inputs: bool = False

    def input_of(self, node: ir.Node) -> ir.Value | None:
        return None if self.slot is None else operand(node, self.slot)

    def stated(self, node: ir.Node, facts: Known) -> np.ndarray:
        """A scalar or a vector, as the node has it. It is empty if the node names no axis."""
        if given := self.input_of(node):
            return facts.constant(given)
        return np.array(attribute(node, self.name, [] if self.default is None else self.default), np.int64)


def shape_from_axes(node: ir.Node, facts: Known) -> Shape:
    """ONNX's answer, with each size that it lost taken from a window, or from the axes of the same label."""
    record, shape = record_of(node), list(facts.shape(node.outputs[0]))
    inputs, (labels, *_) = known(record.axes)(node, facts)
    labelled = [(each, facts.shape(value)) for value, each in zip(node.inputs, inputs, strict=False) if value and each]
    for axis, label in enumerate(labels):
        sizes = [sizes[each.index(label)] for each, sizes in labelled if label is not None and label in each]
        if sizes and shape[axis] not in sizes and not isinstance(shape[axis], int):
            shape[axis] = shape[axis] if (size := agreed(sizes)) is None else size
    for axis, window in record.windows(node, facts).items() if record.windows else ():
        shape[axis] = window.length(facts.shape(node.inputs[0])[axis])
    return tuple(shape)


def agreed(sizes: Sequence[Dim]) -> Dim | None:
    """What sizes broadcast to. Those above 1 are equal wherever the model runs, though their formulas may differ."""
    stretched = list(dict.fromkeys(size for size in sizes if size != 1)) or [1]
    if len(stretched) > 1 and any(isinstance(size, int) or low(size) <= 1 for size in stretched):
        return None
    return reduce(least, stretched)


@dataclass(frozen=True)
class OperatorRecord:
    """Whatever is left out is taken to be unknown, which costs features and never gives a wrong result."""

    kind: OperatorClass | None = None
    axes: Rule[Axes] | None = None
    # For each axis of the first input along which it slides, how.
    windows: Rule[dict[int, SlidingWindow]] | None = None
    # Of the first output. It runs after ONNX's inference, which loses most symbolic sizes, and may build on that.
    shape: Rule[Shape] = shape_from_axes
    axis: AxisArgument | None = None
    # The sizes that must be at least 1 for it to run. Runtimes differ on the rest, and some crash.
    positive: Rule[Iterable[Dim]] = lambda node, facts: ()
    # Its outputs' data, from the node, the first output's shape and the inputs' data: numbers, or arrays of sizes.
    fold: Callable[..., Any] | None = None


RECORDS: dict[str, OperatorRecord] = {}
_UNKNOWN = OperatorRecord()


def define(names: str, kind: OperatorClass | None = None, **rules: Any) -> None:
    """Enter a record for each of the operators, whose names are apart by spaces."""
    RECORDS.update(dict.fromkeys(names.split(), OperatorRecord(kind, **rules)))


def record_of(node: ir.Node) -> OperatorRecord:
    return RECORDS.get(operator(node), _UNKNOWN)


def named_axes(node: ir.Node, facts: Known) -> list[int]:
    """Those in the record's `axis` argument. They may count from the back."""
    return known(record_of(node).axis).stated(node, facts).ravel().tolist()


def all_but(rank: int, mixed: Collection[int]) -> Labels:
    return [None if axis in mixed or axis - rank in mixed else axis for axis in range(rank)]


def across(mixed: Rule[Collection[int]] = named_axes) -> Rule[Axes]:
    """The map of an operator that keeps the rank of its first input, and mixes some of its axes."""

    def rule(node: ir.Node, facts: Known) -> Axes:
        labels, argument = all_but(facts.rank(node.inputs[0]), mixed(node, facts)), record_of(node).axis
        return [labels] * (len(node.inputs) if argument and argument.of_all_inputs else 1), [labels]

    return rule


def all_but_the_batch(node: ir.Node, facts: Known) -> range:
    return range(1, facts.rank(node.inputs[0]))


def right_aligned(value: ir.Value | None, facts: Known) -> Labels:
    return range(-facts.rank(value), 0)


def nothing_empty(node: ir.Node, facts: Known) -> Iterator[Dim]:
    yield from facts.shape(node.inputs[0])
    yield from facts.shape(node.outputs[0])
