"""Where a graph's behaviour changes: at which sizes, after how many calls, and at which values."""

import math
from collections.abc import Collection, Iterable, Iterator, Mapping
from itertools import product
from typing import Any

import numpy as np
import onnx_ir as ir

from deploykit.frontends.probes import Sizes
from deploykit.graph.build import all_values, constant_of
from deploykit.graph.edit import attribute, find, operand, operands, operator, subgraphs
from deploykit.graph.elements import uses_of_elements
from deploykit.graph.facts import Facts
from deploykit.graph.metadata import Metadata
from deploykit.symbolic.axes import is_batch
from deploykit.symbolic.dims import Dim, Least, Symbol, atoms_of
from deploykit.symbolic.sizes import evaluate, symbols

_COMPARISONS = ("Equal", "Less", "LessOrEqual", "Greater", "GreaterOrEqual")
_THRESHOLDS = (*_COMPARISONS, "Min", "Max", "Clip", "Mod")
_STEPS = ("Add", "Sub")
# A counter stays one through these.
_COUNTING = (*_STEPS, "Min", "Max", "Clip", "Mod", "Where", "Cast", "Identity", "Reshape", "Squeeze", "Unsqueeze")
# Operator -> the operand that says how much it makes.
_AMOUNTS = {"Range": 1, "Expand": 1, "Tile": 1, "ConstantOfShape": 0, "Pad": 1, "Loop": 0}

# What keeps the check quick. A loop in the graph is most often one in Python, which takes long for each iteration.
LARGEST_SIZE, LARGEST_LOOPED_SIZE, LARGEST_BATCH = 65_540, 4100, 70
LONGEST_COUNT = 4100
_MOST_ELEMENTS, _MOST_MULTIPLY_ADDS = 1 << 24, 1 << 31
_CHANGES_OF_ONE_THRESHOLD = 3


class Thresholds:
    def __init__(self, model: ir.Model) -> None:
        self._model, self.facts = model, Facts(model)
        self._nodes = find(model.graph, *_THRESHOLDS)[::-1]
        self._shapes = {shape for value in all_values(model.graph) if (shape := self.facts[value].shape)}

    def sizes_around(self, usual: Sizes, limits: Mapping[str, int]) -> list[tuple[str, int]]:
        """Values of one dynamic dimension, on both sides of each constant that it is compared with."""
        found: list[tuple[str, int]] = []
        pairs = list(dict.fromkeys(self._compared_sizes()))
        for name in usual.keys() & self.facts.named.keys():
            values = np.arange(1, min(self._largest(name, usual), limits.get(name, LARGEST_SIZE)) + 1)
            given = self._symbols(usual) | {(symbol := self.facts.named[name]): values}
            for a, b in pairs:
                if symbol in (used := symbols(a, b)) and used <= given.keys():
                    changes = np.flatnonzero(np.diff(np.sign(evaluate(a, given) - evaluate(b, given))))
                    found += [
                        (name, int(values[n + side])) for n in changes[:_CHANGES_OF_ONE_THRESHOLD] for side in (0, 1)
                    ]
            if not is_batch(name) and (counts := [n for n in self._counts_in_loops() if n + 2 <= values[-1]]):
                found.append((name, max(counts) + 2))
        return sorted(set(found), key=lambda pair: pair[::-1])

    def is_affordable(self, sizes: Sizes) -> bool:
        given = self._symbols(sizes)
        known = (shape for shape in self._shapes if (used := symbols(*shape)) and used <= given.keys())
        return all(math.prod(int(evaluate(size, given)) for size in shape) <= _MOST_ELEMENTS for shape in known)

    def longest_count(self, kept: Collection[str]) -> int:
        """The most calls that a counter or a timer among the states takes to reach a constant, or a window to fill."""
        graph, state = self._model.graph, Metadata.of(self._model).state
        weights = sum(value.const_value.size for value in graph.initializers.values() if value.const_value)
        counts = [0]
        for value in (value for value in graph.inputs if value.name in state):
            following = next(output for output in graph.outputs if output.name == state[str(value.name)])
            counts += self._counts([value, following])
            counts += self._window_lengths(value) if value.name in kept else []
        return max(count for count in counts if count <= min(LONGEST_COUNT, _MOST_MULTIPLY_ADDS // (weights + 1)))

    def compared_with(self, value: ir.Value) -> list[float]:
        """The constants that an input's own elements meet."""
        nodes = [node for node, _ in uses_of_elements(value) if operator(node) in _THRESHOLDS]
        return sorted({number for node in nodes for number in _numbers(operands(node))})

    def largest_level(self) -> float:
        """Of the constants that any float is compared with."""
        compared = [x for node in self._nodes if operator(node) in _COMPARISONS for x in operands(node)]
        floats = [x for x in compared if (dtype := self.facts[x].dtype) and dtype.is_floating_point()]
        return max((abs(number) for number in _numbers(floats) if abs(number) < 1e6), default=0)

    def may_never_end(self) -> bool:
        """Whether a loop runs until the data stops it, which silence may never do."""
        counts = (operand(node, 0) for node in find(self._model.graph, "Loop"))
        return any(count is None or max(_numbers([count]), default=0) >= 1 << 20 for count in counts)

    def work_grows_with_values(self) -> bool:
        """As in a model that repeats each frame by a duration which it predicts."""
        amounts = (operand(node, _AMOUNTS[node.op_type]) for node in find(self._model.graph, *_AMOUNTS))
        is_open = any(amount is not None and self.facts[amount].data is None for amount in amounts)
        return is_open and any(self._gives_a_count(value) for value in all_values(self._model.graph))

    def _gives_a_count(self, value: ir.Value) -> bool:
        """Whether a signal becomes an integer here. What only counts calls, as a window that fills does, is bounded."""
        node, dtype = value.producer(), self.facts[value].dtype
        if dtype is None or not dtype.is_integer() or self.facts[value].data is not None:
            return False
        if node is None:
            return value in self._model.graph.inputs and value.name not in Metadata.of(self._model).state
        source = operand(node, 0) if node.op_type == "Cast" else None
        return source is not None and (self.facts[source].dtype or ir.DataType.FLOAT).is_floating_point()

    def _symbols(self, sizes: Sizes) -> dict[Symbol, Any]:
        return {symbol: sizes[name] for name, symbol in self.facts.named.items() if name in sizes}

    def _largest(self, name: str, usual: Sizes) -> int:
        if is_batch(name):
            return LARGEST_BATCH
        return max(LARGEST_LOOPED_SIZE, 4 * usual[name]) if find(self._model.graph, "Loop", "Scan") else LARGEST_SIZE

    def _compared_sizes(self) -> Iterator[tuple[Dim, ...]]:
        """By an operator, or by a minimum in a shape such as that of `x[:100]`."""
        for node in self._nodes:
            known = [data for value in operands(node) if (data := self.facts[value].data) is not None]
            if len(known) > 1 and any(data.dtype == object for data in known):
                first, *others = ([_as_size(x) for x in data.flat[:8] if _is_finite(x)] for data in known)
                yield from product(first, [x for other in others for x in other])
        sizes: set[Dim] = {size for shape in self._shapes for size in shape}
        yield from (atom.parts for size in sizes for atom in atoms_of(size) if isinstance(atom, Least))

    def _counts_in_loops(self) -> list[int]:
        """A size may decide how far they get."""
        bodies = [attribute(node, "body") for node in find(self._model.graph, "Loop", "Scan")]
        return self._counts(value for body in bodies for value in (*body.inputs, *body.outputs))

    def _counts(self, values: Iterable[ir.Value]) -> list[int]:
        """Each constant that the counters among `values` meet, as a number of steps."""
        pending = [value for value in values if self._may_count(value)]
        seen, limits, steps = set(pending), set[float](), {1.0}
        while pending:
            value = pending.pop()
            limits.update(_numbers([value]) or _first_values(value))
            for kind, others in _neighbours(value):
                (steps if kind in _STEPS else limits).update(_numbers(others))
                linked = [x for x in others if x not in seen and constant_of(x) is None and self._may_count(x)]
                if kind not in _COMPARISONS:
                    pending += linked
                    seen.update(linked)
        return [math.ceil(abs(limit / step)) for limit, step in product(limits, steps) if step]

    def _may_count(self, value: ir.Value) -> bool:
        fact = self.facts[value]
        if fact.dtype is None or fact.dtype == ir.DataType.BOOL or self.facts.holds_sizes(value):
            return False
        return fact.dtype.is_integer() or (fact.shape is not None and all(size == 1 for size in fact.shape))

    def _window_lengths(self, state: ir.Value) -> list[int]:
        shape = self.facts[state].shape or ()
        axes = {attribute(node, "axis") for node, _ in uses_of_elements(state) if operator(node) == "Concat"}
        return [size for axis in axes if -len(shape) <= axis < len(shape) and isinstance(size := shape[axis], int)]


def _neighbours(value: ir.Value) -> Iterator[tuple[str, list[ir.Value]]]:
    """The values that one operator ties to this one, with its kind. An If ties its result to those of its branches."""
    producer = value.producer()
    for node in [*(node for node, _ in value.uses()), *([producer] if producer else [])]:
        if (kind := operator(node)) in (*_COUNTING, *_COMPARISONS):
            yield kind, [*operands(node), *node.outputs]
    if producer and operator(producer) == "If":
        yield "If", [branch.outputs[list(producer.outputs).index(value)] for branch in subgraphs(producer)]


def _numbers(values: Iterable[ir.Value]) -> list[float]:
    """Those of the small constants among `values`."""
    constants = [x for value in values if (x := constant_of(value)) is not None and x.size <= 8]
    return [float(number) for x in constants if x.dtype.kind in "iuf" for number in x.flat if np.isfinite(number)]


def _first_values(state: ir.Value) -> list[float]:
    """A counter may start at its limit, and count down."""
    first = np.zeros(0) if state.const_value is None else state.const_value.numpy()
    return [float(number) for number in first.flat[:8] if np.isfinite(number)]


def _is_finite(x: Any) -> bool:
    return not isinstance(x, np.floating | float) or math.isfinite(x)


def _as_size(x: Any) -> Dim:
    return max(-(1 << 40), min(math.floor(x), 1 << 40)) if isinstance(x, np.generic | float | int) else x
