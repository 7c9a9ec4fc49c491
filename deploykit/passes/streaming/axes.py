"""Which axes an operator passes through untouched, written as in `einsum`: equal labels are one axis.

An axis labelled None is mixed or consumed. An input without labels is a parameter.
"""

from collections.abc import Callable, Collection, Hashable, Sequence

import onnx_ir as ir

from deploykit.graph.edit import ELEMENTWISE, RECURRENT, attribute, operand
from deploykit.graph.facts import Facts, Unknown
from deploykit.graph.facts.windows import WINDOWS, Window
from deploykit.symbolic.dims import product

Labels = Sequence[Hashable]
# The inputs' labels, and the outputs'. The last output's labels serve for any further ones.
Axes = tuple[Sequence[Labels], Sequence[Labels]]
Rule = Callable[[ir.Node, Facts], Axes]

REDUCTIONS = [
    f"Reduce{kind}" for kind in ("Sum", "Mean", "Max", "Min", "Prod", "L1", "L2", "SumSquare", "LogSum", "LogSumExp")
]
_INPUTS_ALIKE = ("Concat", "GatherElements", "ScatterElements")


def _rank(value: ir.Value | None, facts: Facts) -> int:
    return 0 if value is None else len(facts.shape(value))


def _except(rank: int, mixed: Collection[int]) -> Labels:
    return [None if axis in mixed or axis - rank in mixed else axis for axis in range(rank)]


def _broadcast(node: ir.Node, facts: Facts) -> Axes:
    return [range(-_rank(value, facts), 0) for value in node.inputs], [range(-_rank(node.outputs[0], facts), 0)]


def _across(mixed: Callable[[ir.Node, Facts, int], Collection[int]]) -> Rule:
    """For operators that keep the rank of their first input, and mix some of its axes."""

    def rule(node: ir.Node, facts: Facts) -> Axes:
        rank = _rank(node.inputs[0], facts)
        labels = _except(rank, mixed(node, facts, rank))
        return [labels] * (len(node.inputs) if node.op_type in _INPUTS_ALIKE else 1), [labels]

    return rule


def _along(default: int) -> Rule:
    return _across(lambda node, facts, rank: [attribute(node, "axis", default)])


def _windowed(node: ir.Node, facts: Facts, rank: int) -> list[int]:
    channels = [1] if node.op_type == "Conv" else []
    return channels + [axis for axis, window in WINDOWS[node.op_type](node, facts).items() if window != Window()]


def _scaled(node: ir.Node, facts: Facts, rank: int) -> Collection[int]:
    """The axes along which the scale changes."""
    scales = facts.shape(node.inputs[1])
    return [] if product(scales) == 1 else [attribute(node, "axis", 1)] if len(scales) == 1 else range(rank)


def _resized(node: ir.Node, facts: Facts, rank: int) -> list[int]:
    return [axis for axis in range(rank) if facts.shape(node.inputs[0])[axis] != facts.shape(node.outputs[0])[axis]]


def _transformed(node: ir.Node, facts: Facts, rank: int) -> list[int]:
    """DFT's axis became an input, with another default, in opset 20."""
    axes = (
        facts.numbers(node.inputs[2]) if operand(node, 2) else [attribute(node, "axis", 1 if facts.opset < 20 else -2)]
    )
    return [*axes, -1]


def reduced_axes(node: ir.Node, facts: Facts) -> list[int]:
    rank = _rank(node.inputs[0], facts)
    if node.op_type.startswith("Global"):
        return list(range(2, rank))
    if node.op_type.startswith("Arg"):
        return [attribute(node, "axis", 0) % rank]
    axes = facts.numbers(node.inputs[1]) if operand(node, 1) else attribute(node, "axes")
    return [axis % rank for axis in axes or ([] if attribute(node, "noop_with_empty_axes", 0) else range(rank))]


def _reduce(node: ir.Node, facts: Facts) -> Axes:
    labels = _except(_rank(node.inputs[0], facts), reduced_axes(node, facts))
    return [labels], [labels if attribute(node, "keepdims", 1) else [axis for axis in labels if axis is not None]]


def _transpose(node: ir.Node, facts: Facts) -> Axes:
    labels = range(_rank(node.inputs[0], facts))
    return [labels], [attribute(node, "perm", labels[::-1])]


def _squeeze(node: ir.Node, facts: Facts) -> Axes:
    short, long = sorted(_rank(value, facts) for value in (node.inputs[0], node.outputs[0]))
    labels = _except(long, facts.numbers(operand(node, 1)))
    kept = [axis for axis in labels if axis is not None][:short]
    return ([labels], [kept]) if node.op_type == "Squeeze" else ([kept], [labels])


def _gather(node: ir.Node, facts: Facts) -> Axes:
    rank = _rank(node.inputs[0], facts)
    axis, indices = attribute(node, "axis", 0) % rank, range(-_rank(node.inputs[1], facts), 0)
    return [_except(rank, [axis]), indices], [[*range(axis), *indices, *range(axis + 1, rank)]]


def _one_hot(node: ir.Node, facts: Facts) -> Axes:
    labels = _except(_rank(node.outputs[0], facts), [attribute(node, "axis", -1)])
    return [[axis for axis in labels if axis is not None]], [labels]


def _matmul(node: ir.Node, facts: Facts) -> Axes:
    left, right = (_rank(value, facts) for value in node.inputs)
    rows, columns = ["row"] * (left > 1), ["column"] * (right > 1)
    inputs: list[Labels] = [[*range(2 - left, 0), *rows, None], [*range(2 - right, 0), None, *columns]]
    return inputs, [[*range(2 - max(left, right), 0), *rows, *columns]]


def _gemm(node: ir.Node, facts: Facts) -> Axes:
    left = [None, -2] if attribute(node, "transA", 0) else [-2, None]
    right = [-1, None] if attribute(node, "transB", 0) else [None, -1]
    return [left, right, range(-_rank(operand(node, 2), facts), 0)], [[-2, -1]]


def _einsum(node: ir.Node, facts: Facts) -> Axes:
    inputs, arrow, output = attribute(node, "equation").replace(" ", "").partition("->")
    terms = inputs.split(",")
    if not arrow or any(len(set(term)) < len(term) for term in terms):
        raise Unknown
    return [[letter if letter in output else None for letter in term] for term in terms], [list(output)]


def _recurrent(node: ir.Node, facts: Facts) -> Axes:
    """Only the batch passes through. Dual-path models put their frames there."""
    first = attribute(node, "layout", 0)
    state = [0, None, None] if first else [None, 0, None]
    return [state, [], [], [], [0], state, state], [[0, None, None, None] if first else [None, None, 0, None], state]


AXES: dict[str, Rule] = {
    **dict.fromkeys(ELEMENTWISE, _broadcast),
    **dict.fromkeys([*REDUCTIONS, "ArgMax", "ArgMin", "GlobalAveragePool", "GlobalMaxPool"], _reduce),
    **dict.fromkeys(["Softmax", "LogSoftmax", "Hardmax", "LpNormalization", "TopK"], _along(-1)),
    **dict.fromkeys(["Split", *_INPUTS_ALIKE], _along(0)),
    **dict.fromkeys(["QuantizeLinear", "DequantizeLinear"], _across(_scaled)),
    **dict.fromkeys(["DepthToSpace", "SpaceToDepth"], _across(lambda node, facts, rank: range(1, rank))),
    **dict.fromkeys(["BatchNormalization", "LRN"], _along(1)),
    **dict.fromkeys(
        ["LayerNormalization", "RMSNormalization"],
        _across(lambda node, facts, rank: range(attribute(node, "axis", -1) % rank, rank)),
    ),
    **dict.fromkeys(
        ["InstanceNormalization", "GroupNormalization"],
        _across(lambda node, facts, rank: range(1, rank)),
    ),
    **dict.fromkeys(WINDOWS, _across(_windowed)),
    **dict.fromkeys(["Squeeze", "Unsqueeze"], _squeeze),
    **dict.fromkeys(RECURRENT, _recurrent),
    "ConvTranspose": _across(lambda node, facts, rank: range(1, rank)),
    "CumSum": _across(lambda node, facts, rank: facts.numbers(node.inputs[1])),
    "DFT": _across(_transformed),
    "Trilu": _across(lambda node, facts, rank: [-2, -1]),
    "Resize": _across(_resized),
    "Tile": _across(lambda node, facts, rank: [i for i, n in enumerate(facts.numbers(node.inputs[1])) if n != 1]),
    "Expand": lambda node, facts: (_broadcast(node, facts)[0][:1], _broadcast(node, facts)[1]),
    "Transpose": _transpose,
    "Gather": _gather,
    "OneHot": _one_hot,
    "MatMul": _matmul,
    "Gemm": _gemm,
    "Einsum": _einsum,
}
