"""Tell from the graph whether a model's scores are probabilities, which a second softmax would flatten."""

from enum import Flag, auto
from functools import reduce

import numpy as np
import onnx_ir as ir

from deploykit.errors import DeploykitError
from deploykit.graph.edit import operator, subgraphs
from deploykit.graph.facts import Facts
from deploykit.graph.operators import MOVES, PRODUCTS
from deploykit.recipe.decoding import Decode
from deploykit.samples import Arrays


class _Origin(Flag):
    """What a value is made from. A mask, a count or a positive constant is none of these."""

    LOGITS = auto()  # weights of both signs, or a logarithm. What is computed from logits stays logits
    SOFTMAX = auto()
    GATE = auto()
    UNKNOWN = auto()


_NEUTRAL = _Origin(0)
_ORIGINS = {
    **dict.fromkeys(("Softmax", "Exp"), _Origin.SOFTMAX),
    **dict.fromkeys(("Sigmoid", "HardSigmoid"), _Origin.GATE),
    **dict.fromkeys(("LogSoftmax", "Log"), _Origin.LOGITS),
}
# They mask, mix, sum or rearrange probabilities, and make no negative number of positive ones.
_KEEP_SIGN = {
    *MOVES,
    *PRODUCTS,
    *("Add", "Sum", "Mean", "Mul", "Div", "Reciprocal", "Pow", "Sqrt", "Min", "Max", "Clip", "Relu", "Cast", "Pad"),
    *("ReduceSum", "ReduceMean", "ReduceMax", "ConstantOfShape", "OneHot"),
    *("GatherElements", "GatherND", "ScatterElements", "ScatterND"),
}


def gives_probabilities(model: ir.Model, scores: ir.Value, decode: Decode, seen: Arrays) -> bool:
    """`seen` holds the results of a run. That decides nothing, but it may show that the graph was misread."""
    if decode.probabilities is not None:
        return decode.probabilities
    origin = _Origins(model)[scores]
    if _Origin.SOFTMAX in origin and _Origin.UNKNOWN not in origin:
        return True
    in_doubt = origin & (_Origin.SOFTMAX | _Origin.GATE) or _are_distributions(seen.get(str(scores.name)))
    if in_doubt and decode.needs_log_probabilities:
        raise DeploykitError(
            f"[decode] cannot tell from the graph whether {scores.name!r} holds probabilities. "
            "Set probabilities = true if it does, or false for logits and log-probabilities."
        )
    return False


class _Origins(dict[ir.Value | None, _Origin]):
    def __init__(self, model: ir.Model) -> None:
        self._facts = Facts(model)
        self._walk(model.graph)

    def __missing__(self, value: ir.Value | None) -> _Origin:
        """For what no rule gives: inputs, constants, masks and indices."""
        if value is None or not self._is_float(value):
            return _NEUTRAL
        if (data := self._facts[value].data) is None:
            return _Origin.UNKNOWN
        if self._facts.holds_sizes(value) or (data >= 0).all():
            return _NEUTRAL
        return _Origin.LOGITS if (data > 0).any() else _Origin.UNKNOWN

    def _walk(self, graph: ir.Graph) -> None:
        for node in graph:
            for body in subgraphs(node):
                self.update(zip(body.inputs, [self[value] for value in node.inputs], strict=False))
                self._walk(body)
            for index, value in enumerate(node.outputs, -len(node.outputs)):
                if self._is_float(value) and self._facts[value].data is None:
                    self[value] = self._of_result(node, index)

    def _of_result(self, node: ir.Node, index: int) -> _Origin:
        """`index` counts from the last result, since a loop's body gives its condition first."""
        kind = operator(node)
        if kind in _ORIGINS:
            return _ORIGINS[kind]
        parts = [self[value] for value in [body.outputs[index] for body in subgraphs(node)] or node.inputs]
        origin = reduce(_Origin.__or__, parts, _NEUTRAL)
        chooses = kind in ("If", "Loop", "Scan", "Where", "Concat")
        if chooses and _Origin.LOGITS | _Origin.SOFTMAX in origin:
            return _Origin.SOFTMAX | _Origin.UNKNOWN
        if _Origin.LOGITS in origin:
            return _Origin.LOGITS
        is_complement = kind == "Sub" and self._facts.fill(node.inputs[0]) == 1
        return origin if chooses or is_complement or kind in _KEEP_SIGN else origin | _Origin.UNKNOWN

    def _is_float(self, value: ir.Value) -> bool:
        dtype = self._facts[value].dtype
        return dtype is None or dtype.is_floating_point()


def _are_distributions(x: np.ndarray | None) -> bool:
    """Along any axis. A masked row may be all zeros."""
    if x is None or (x < 0).any():
        return False
    totals = (x.sum(axis).round(2) for axis, size in enumerate(x.shape) if size > 1)
    return any(total.any() and np.isin(total, (0, 1)).all() for total in totals)
