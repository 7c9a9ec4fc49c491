"""Operators that rearrange numbers, or make them from sizes."""

from itertools import zip_longest
from typing import Any

import numpy as np
import onnx_ir as ir

from deploykit.graph.edit import attribute
from deploykit.graph.known import Known, Unknown, fixed, known
from deploykit.graph.operators.classes import MOVES, RESHAPES
from deploykit.graph.operators.record import (
    Axes,
    AxisArgument,
    across,
    agreed,
    all_but,
    all_but_the_batch,
    define,
    named_axes,
    right_aligned,
    shape_from_axes,
)
from deploykit.symbolic.dims import ceil_div, product
from deploykit.symbolic.geometry import reshaped
from deploykit.symbolic.sizes import Shape


def _same_data(node: ir.Node, shape: Shape, data: Any, *arguments: Any) -> Any:
    return data.reshape(shape)


def _reshape_shape(node: ir.Node, facts: Known) -> Shape:
    return reshaped(facts.shape(node.inputs[0]), facts.sizes(node.inputs[1]), attribute(node, "allowzero", 0))


def _flatten_shape(node: ir.Node, facts: Known) -> Shape:
    shape, axis = facts.shape(node.inputs[0]), attribute(node, "axis", 1)
    return product(shape[:axis]), product(shape[axis:])


def _squeeze_axes(node: ir.Node, facts: Known) -> Axes:
    if not (ones := named_axes(node, facts)):
        raise Unknown
    labels = all_but(max(facts.rank(node.inputs[0]), facts.rank(node.outputs[0])), ones)
    kept = [axis for axis in labels if axis is not None]
    return ([labels], [kept]) if node.op_type == "Squeeze" else ([kept], [labels])


define("Reshape", RESHAPES, shape=_reshape_shape, fold=_same_data)
define("Flatten", RESHAPES, shape=_flatten_shape, fold=_same_data)
define("Squeeze Unsqueeze", RESHAPES, axes=_squeeze_axes, axis=AxisArgument("axes", slot=1), fold=_same_data)


def _transpose_axes(node: ir.Node, facts: Known) -> Axes:
    labels = range(facts.rank(node.inputs[0]))
    return [labels], [attribute(node, "perm", labels[::-1])]


def _expand_shape(node: ir.Node, facts: Known) -> Shape:
    pairs = zip_longest(facts.shape(node.inputs[0])[::-1], facts.sizes(node.inputs[1])[::-1], fillvalue=1)
    return tuple(known(agreed(pair)) for pair in pairs)[::-1]


def _tile_shape(node: ir.Node, facts: Known) -> Shape:
    return tuple(map(product, zip(facts.shape(node.inputs[0]), facts.sizes(node.inputs[1]), strict=True)))


def _shuffle_shape(node: ir.Node, facts: Known) -> Shape:
    (batch, channels, height, width), n = facts.shape(node.inputs[0]), attribute(node, "blocksize")
    if node.op_type == "DepthToSpace":
        return batch, channels // n**2, height * n, width * n
    return batch, channels * n**2, height // n, width // n


define("Transpose", MOVES, axes=_transpose_axes, fold=lambda node, shape, x: x.transpose(attribute(node, "perm")))
define(
    "Expand",
    MOVES,
    axes=lambda node, facts: ([right_aligned(node.inputs[0], facts)], [right_aligned(node.outputs[0], facts)]),
    shape=_expand_shape,
    fold=lambda node, shape, data, sizes: np.broadcast_to(data, shape),
)
define(
    "Tile",
    MOVES,
    axes=across(lambda node, facts: [axis for axis, n in enumerate(facts.numbers(node.inputs[1])) if n != 1]),
    shape=_tile_shape,
)
define("DepthToSpace SpaceToDepth", axes=across(all_but_the_batch), shape=_shuffle_shape)
define("Trilu", axes=across(lambda node, facts: [-2, -1]))


def _split(node: ir.Node, shape: Shape, data: Any, sizes: Any = None) -> Any:
    axis = attribute(node, "axis", 0)
    ends = np.cumsum([shape[axis]] * len(node.outputs) if sizes is None else sizes)
    return tuple(np.split(data, ends[:-1], axis))


def _concat_shape(node: ir.Node, facts: Known) -> Shape:
    shape, axis = list(shape_from_axes(node, facts)), attribute(node, "axis")
    shape[axis] = sum(facts.shape(value)[axis] for value in node.inputs)
    return tuple(shape)


define("Split", MOVES, axes=across(), axis=AxisArgument(default=0), fold=_split)
define(
    "Concat",
    axes=across(),
    shape=_concat_shape,
    axis=AxisArgument(of_all_inputs=True),
    fold=lambda node, shape, *parts: np.concatenate(parts, attribute(node, "axis")),
)


def _gather_axes(node: ir.Node, facts: Known) -> Axes:
    rank = facts.rank(node.inputs[0])
    axis, indices = attribute(node, "axis", 0) % rank, right_aligned(node.inputs[1], facts)
    return [all_but(rank, [axis]), indices], [[*range(axis), *indices, *range(axis + 1, rank)]]


def _one_hot_axes(node: ir.Node, facts: Known) -> Axes:
    labels = all_but(facts.rank(node.outputs[0]), named_axes(node, facts))
    return [[axis for axis in labels if axis is not None]], [labels]


define(
    "Gather",
    MOVES,
    axes=_gather_axes,
    axis=AxisArgument(default=0),
    fold=lambda node, shape, data, indices: np.take(data, indices, attribute(node, "axis", 0)),
)
define("GatherElements ScatterElements", axes=across(), axis=AxisArgument(default=0, of_all_inputs=True))
define("OneHot", axes=_one_hot_axes, axis=AxisArgument(default=-1))


def _range_shape(node: ir.Node, facts: Known) -> Shape:
    (start,), (limit,), (delta,) = (facts.sizes(value) for value in node.inputs)
    if fixed(delta) < 1:
        raise Unknown
    return (facts.clamped(ceil_div(limit - start, delta)),)


def _fill(node: ir.Node, shape: Shape, sizes: Any) -> Any:
    fill = attribute(node, "value")
    return np.full(shape, 0 if fill is None else fill.numpy().item())


define("Range", shape=_range_shape)
define("ConstantOfShape", shape=lambda node, facts: tuple(facts.sizes(node.inputs[0])), fold=_fill)
