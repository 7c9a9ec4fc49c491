"""ONNX's sequences become tensors, which the compiler takes and which give ONNX Runtime's results for the original."""

import numpy as np
import onnx_ir as ir
import onnxruntime

import deploykit
from deploykit.frontends import normalize
from tests.compiler.running import artifact, parse, side_by_side

NUMBERS = {name: np.int64(n) for n, name in enumerate(["last", "zero", "one", "two", "three", "four"], -1)}
CONSTANTS = NUMBERS | {"sizes": np.int32([1, 2, 3]), "first": [1], "yes": np.array(True), "none": np.float32([[0] * 6])}
PEAKS = """n = SequenceLength(s)  y = Loop(n, yes, none) <body = b (int64 i, bool go, float[1, 6] total)
    => (bool more, float[1, 6] sum) {
        more = Identity(go)  piece = SequenceAt(s, i)  peak = ReduceMax(piece)  sum = Add(total, peak) }>"""
BODIES = [
    "s = SplitToSequence<axis = -1>(x, four)  a = SequenceAt(s, zero)  b = SequenceAt(s, last)"
    "  y = Concat<axis = 1>(b, a)",
    "s = SplitToSequence<axis = 1>(x, sizes)  y = SequenceAt(s, one)",
    "s = SplitToSequence(x, three)  y = SequenceAt(s, last)",
    "t = Shape<end = 1>(x)  rest = Sub(t, first)  both = Concat<axis = 0>(first, rest)  s = SplitToSequence(x, both)"
    "  y = SequenceAt(s, one)",
    "t = Shape<end = 1>(x)  u = Squeeze(t)  v = Add(u, one)  half = Div(v, two)  s = SplitToSequence(x, half)"
    "  y = SequenceAt(s, one)",
    f"s = SplitToSequence(x, three)  {PEAKS}",
    f"s = SplitToSequence<axis = 1>(x, sizes)  {PEAKS}",
    "s = SplitToSequence<keepdims = 0>(x)  y = ConcatFromSequence<axis = -1, new_axis = 1>(s)",
    "s = SplitToSequence(x, two)  j = ConcatFromSequence<axis = 0>(s)  y = Neg(j)",
    "s = SplitToSequence<axis = 1>(x, two)  a = SequenceAt(s, one)  r = Relu(a)  t = SequenceErase(s, zero)"
    "  u = SequenceInsert(t, r, last)  y = ConcatFromSequence<axis = 0>(u)",
    "s = SplitToSequence<axis = 1>(x, four)  a = SequenceAt(s, zero)  t = SplitToSequence<axis = 1>(a, two)"
    "  b = SequenceAt(t, one)  c = SequenceConstruct(b, b)  d = SequenceAt(c, zero)  e = SequenceInsert(c, d)"
    "  y = ConcatFromSequence<axis = 0>(e)",
]


def test_lists_become_tensors():
    models = [parse(f"g (float[T, 6] x) => (float[?, ?] y) {{ {body} }}", **CONSTANTS) for body in BODIES]
    compiled = deploykit.load(artifact(side_by_side([ir.to_proto(normalize(ir.from_proto(m), False)) for m in models])))
    sessions = [onnxruntime.InferenceSession(model.SerializeToString()) for model in models]
    for length in (2, 3, 10):
        x = np.float32(np.random.default_rng(length).normal(size=(length, 6)))
        results = compiled.run({f"{i}_x": x for i in range(len(models))})
        for i, session in enumerate(sessions):
            np.testing.assert_allclose(results[f"{i}_y"], *session.run(None, {"x": x}), 1e-6, err_msg=BODIES[i])
