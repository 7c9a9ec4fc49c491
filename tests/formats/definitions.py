"""Models with weights in any format, and what each format's products are, in numpy."""

import numpy as np
import onnx_ir as ir

from deploykit.formats import FORMATS, format_of
from deploykit.graph.build import Builder
from tests.compiler.running import parse

TOP_LEVELS = {"int8": 127, "int8x15": 127 * 128, "int8acc16": 127, "int8grouped": 127 * 127, "int4": 127}


def positions(shape, depth_axis=-1):
    numbers = np.moveaxis(np.arange(np.prod(shape)).reshape(shape), depth_axis, -1)
    return [numbers.reshape(-1, shape[depth_axis])]


def rounded(precision, values, depth_axis=-1, columns=None):
    return FORMATS[precision].nearest(np.float32(values), positions(values.shape, depth_axis), columns)


def with_weights(text, weights, **constants):
    """The model, with each of `weights` in its format's ONNX form, and the precisions for its metadata."""
    model = ir.from_proto(parse(text, 21, **{name: w.values for name, w in weights.items()}, **constants))
    for name, weight in weights.items():
        plain = model.graph.initializers.pop(name)
        value = format_of(weight).write(Builder(model.graph).before(model.graph[0]), weight)
        plain.replace_all_uses_with(value)
        value.name = name
    return ir.to_proto(model), {name: weight.precision for name, weight in weights.items()}


def _in_runs(x):
    """`[..., runs, 16, 2]`: the last axis tells even columns from odd ones."""
    return np.pad(x, [(0, 0), (0, -x.shape[1] % 32)]).reshape(len(x), -1, 16, 2)


def _bounds(x, weight_norm, axes):
    """`[rows, runs, 1, 2]`, or with one for all along `axes`."""
    runs = _in_runs(x)
    peak = np.maximum(*(abs(each).max(axes, keepdims=True) for each in (runs, runs[:, :, ::2] + runs[:, :, 1::2])))
    peak = np.maximum(peak, np.float32(2**-48))
    with np.errstate(over="ignore"):
        squares = np.float32(np.float64(runs[:, :, :8]) ** 2 + runs[:, :, 8:] ** 2)
    while squares.shape[2] > 1:
        squares = np.add(*np.split(squares, 2, 2))
    norm = np.minimum(np.sqrt(squares.max(axes, keepdims=True)), 4 * peak)
    return np.maximum(peak, norm * np.float32(127 / (32767 / weight_norm - 2.01)))


def _levels(x, precision, weight_norm):
    """And the peak that stands for the top level."""
    top, peak = np.float32(TOP_LEVELS[precision]), np.maximum(abs(x).max(1, keepdims=True), np.float32(1e-30))
    factors = np.float32(1)
    if precision == "int8acc16":
        peak = _bounds(x, weight_norm, (1, 2, 3))[..., 0, 0]
    elif precision == "int8grouped":
        bounds = _bounds(x, weight_norm, 2).repeat(16, 2).reshape(len(x), -1)[:, : x.shape[1]]
        peak = bounds.max(1, keepdims=True)
        factors = np.minimum(np.floor(bounds * (top / peak * np.float32(1 / 127))) + 1, 127)
    return np.rint(np.float64(x) * (top / peak / factors)) * factors, peak


def product(x, weight, arrange=lambda w: w, block_depth=None):
    """`x` of `[rows, depth]` times the `[units, depth]` that `arrange` makes of the weight, in float64."""
    values = np.float64(arrange(weight.values))
    if weight.precision not in TOP_LEVELS:
        return np.float64(x) @ values.T
    columns = np.ones(x.shape[1], np.float32)
    if len(weight.grid.factors) > 1:
        columns = weight.grid.factors[1].ravel()
    size, top, total = block_depth or x.shape[1], TOP_LEVELS[weight.precision], 0
    blocks = [slice(first, first + size) for first in range(0, x.shape[1], size)]
    weight_norm = max(np.linalg.norm(_in_runs(arrange(weight.levels)[:, b]), axis=2).max() for b in blocks)
    for block in blocks:
        levels, peak = _levels(x[:, block] * columns[block], weight.precision, weight_norm)
        total = total + levels @ (values / columns)[:, block].T * (np.float64(peak) / top)
    return total


def pruned(random, units, depth, height, width, density, diagonal=False):
    """`[units, depth]`, of which only some blocks are left, and perhaps the diagonal of each square."""
    blocks = random.random((-(-units // height), -(-depth // width))) < density
    kept = np.kron(blocks, np.ones((height, width), bool))[:units, :depth]
    kept |= diagonal & (np.arange(units)[:, None] % depth == np.arange(depth))
    return np.float32(random.normal(size=(units, depth)) * kept)
