"""Each batching rule, and the way round when it does not apply, against running the beams one by one."""

import numpy as np
import onnx_ir as ir
import pytest

from deploykit.graph.bodies import Vmap
from deploykit.graph.build import Builder, new_model
from deploykit.graph.edit import prune
from deploykit.graph.facts import Facts
from deploykit.graph.reference import Reference
from tests.graph.test_operators import CASES, LENGTHS, Trial, cases_with

BEAMS = 3


def noise(*shape):
    return np.float32(np.random.default_rng(shape).normal(size=shape))


def branch(b, op_type, x):
    body = b.subgraph(op_type)
    return body.finish(body.op(op_type, x))


def cube(b, x):
    return b.Reshape(x, [2, 3, 2])


# `x` is [3, 4], and differs between the beams.
BATCHED = {
    "broadcast to more axes": lambda b, x: b.Add(noise(3, 3, 4), x),
    "broadcast between beams' values": lambda b, x: b.Where(b.Less(x, 0.0), b.Gather(x, 0), b.ReduceSum(x, [1])),
    "clip": lambda b, x: b.Clip(x, None, 0.3),
    "softmax": lambda b, x: b.Add(b.Softmax(x, axis=0), b.LogSoftmax(x)),
    "split": lambda b, x: b.Split(x, [1, 2], outputs=2)[1],
    "top k": lambda b, x: b.TopK(x, [2], axis=0, outputs=2)[0],
    "layer norm": lambda b, x: b.LayerNormalization(x, noise(3, 4), axis=0),
    "axes as an attribute": lambda b, x: b.ReduceMean(cube(b, x), axes=[0, -1]),
    "squeeze": lambda b, x: b.Squeeze(b.Unsqueeze(x, [0, -1]), [0]),
    "slice": lambda b, x: b.Slice(x, [2, 1], [0, 3], [0, -1], [-1, 1]),
    "embedding": lambda b, x: b.Gather(noise(3, 5), b.ArgMax(x)),
    "concat": lambda b, x: b.Concat(noise(1, 4), x, axis=0),
    "transpose": lambda b, x: b.Transpose(b.Reshape(x, [0, -1, 2]), perm=[2, 0, 1]),
    "tile and expand": lambda b, x: b.Expand(b.Tile(x, [2, 1]), [3, 1, 1]),
    "shape": lambda b, x: b.Expand(0.5, b.Shape(x, start=1)),
    "product with vectors": lambda b, x: b.MatMul(b.MatMul(x, noise(4)), noise(3, 2)),
    "product with keys": lambda b, x: b.MatMul(noise(3, 2, 3), x),
    "product with itself": lambda b, x: b.MatMul(cube(b, x), b.Reshape(x, [2, 6])),
    "gemm": lambda b, x: b.Gemm(x, noise(5, 4), noise(5), transB=1, alpha=2.0),
    "conv": lambda b, x: b.Conv(cube(b, x), noise(4, 3, 2), noise(4)),
    "running sum": lambda b, x: b.CumSum(x, 0),
    "gather along columns": lambda b, x: b.Gather(noise(2, 3), b.ArgMax(x), axis=1),
    "transposed gemm": lambda b, x: b.Gemm(x, noise(3, 2), transA=1),
    "a bias with rows": lambda b, x: b.Gemm(x, noise(4, 2), noise(3, 2)),
    "lstm": lambda b, x: b.Sum(
        *b.LSTM(
            *(cube(b, x), noise(2, 8, 2), noise(2, 8, 2), None, np.int32([2, 1, 2]), noise(2, 3, 2), cube(b, x)),
            direction="bidirectional",
            hidden_size=2,
            outputs=3,
        )
    ),
}
ONE_BY_ONE = {
    "no record": lambda b, x: b.GatherND(x, [[1], [0]]),
    "sizes that name the batch": lambda b, x: b.Resize(x, None, None, [3, 8]),
    "a bias that is broadcast along the rows": lambda b, x: b.Gemm(x, noise(4, 2), noise(1, 2)),
    "all axes": lambda b, x: b.ReduceMax(x),
    "implied axes": lambda b, x: b.Transpose(b.Slice(x, [1], [3])),
    "a bound that varies": lambda b, x: b.Clip(x, b.Gather(b.Gather(x, 0), 0)),
    "gather from and by beams' values": lambda b, x: b.Gather(x, b.ArgMax(x)),
    "a vector on the right": lambda b, x: b.MatMul(noise(3, 4), b.Gather(x, 0)),
    "weights that vary": lambda b, x: b.RNN(noise(2, 1, 4), b.Unsqueeze(x, [0]), noise(1, 3, 3), hidden_size=3),
    "branches": lambda b, x: b.If(
        b.Less(b.ReduceSum(x), 0.0), then_branch=branch(b, "Sin", x), else_branch=branch(b, "Cos", x)
    ),
}


def for_all_beams(alone, beams):
    """The first output, and whether it took a loop. `beams` has the batched inputs' values, and `alone` is used up."""
    together, facts, y = new_model("together", alone.opset_imports[""]), Facts(alone), alone.graph.outputs[0]
    nodes, weights = list(alone.graph), list(alone.graph.initializers.values())
    alone.graph.outputs.clear()
    alone.graph.initializers.clear()
    alone.graph.remove(nodes)
    for weight in weights:
        together.graph.register_initializer(weight)
    b = Builder(together.graph, "batched/")
    vmap = Vmap(b, facts, {x: b.input("x", array.dtype, array.shape) for x, array in beams.items()}, BEAMS)
    for node in nodes:
        vmap.add(node)
    b.finish(vmap.for_all(y)).outputs[0].dtype = y.dtype
    prune(together.graph)
    (result,) = Reference(together).run({vmap.batched[x].name: array for x, array in beams.items()}).values()
    return result, any(node.op_type == "Loop" for node in together.graph)


@pytest.mark.parametrize("case", [*BATCHED, *ONE_BY_ONE])
def test_all_beams_at_once_equal_each_beam_alone(case):
    alone, beams = new_model("alone"), noise(BEAMS, 3, 4)
    b = Builder(alone.graph)
    x = b.input("x", np.float32, [3, 4])
    (y,) = b.finish((BATCHED | ONE_BY_ONE)[case](b, x)).outputs
    y.dtype = ir.DataType.FLOAT
    reference = Reference(alone)
    expected = np.stack([reference.run({"x": beam})[y.name] for beam in beams])

    result, loops = for_all_beams(alone, {x: beams})
    np.testing.assert_allclose(result, expected, atol=1e-5, strict=True)
    assert loops == (case in ONE_BY_ONE)


@cases_with(lambda name: True)
def test_every_record_batches_its_operator_exactly(number):
    t = Trial(*CASES[number])
    beams = [t.feeds(LENGTHS[0], seed) for seed in range(BEAMS)]
    expected = np.stack([t.run(feeds)[0] for feeds in beams])
    result, _ = for_all_beams(t.model, {x: np.stack([feeds[x] for feeds in beams]) for x in beams[0]})
    np.testing.assert_allclose(np.float64(result), np.float64(expected), atol=1e-5, strict=True)
