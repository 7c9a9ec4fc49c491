"""Every operator's record, against what ONNX Runtime does."""

from functools import cache

import numpy as np
import onnx
import onnx_ir as ir
import onnxruntime
import pytest

from deploykit.graph.build import Builder, new_model
from deploykit.graph.facts import Facts
from deploykit.graph.operators import CONTROL, ELEMENTWISE, MOVES, RECORDS, REDUCTIONS, RESHAPES, record_of
from deploykit.graph.shapes import dims
from deploykit.symbolic.sizes import evaluate

LENGTHS = [11, 12, 13]
X, END = (2, 4, "T"), 2**63 - 1
FLAGS, WHOLE = (np.bool_, *X), (np.uint8, *X)


def weights(*shape):
    return np.random.default_rng(shape).uniform(0.2, 1, shape).astype(np.float32)


def case(op_type, *operands, **attributes):
    """A tuple is an input's shape, perhaps after its type. A function builds an operand. The rest are constants."""
    return op_type, operands, attributes


def length(b):
    return b.Shape(b.graph.inputs[0], start=-1)


def elementwise(name):
    schema = onnx.defs.get_schema(name)
    types = {each.type_param_str: each.allowed_type_strs for each in schema.type_constraints}[schema.inputs[0].type_str]
    dtype = np.float32 if "tensor(float)" in types else np.bool_ if "tensor(bool)" in types else np.uint8
    count = 2 if schema.max_input > 3 else schema.min_input
    needed = {"Cast": {"to": 11}, "BitShift": {"direction": "RIGHT"}, "Mod": {"fmod": 1}}.get(name, {})
    return case(name, *[(dtype, *X), (dtype, 4, 1)][:count], **needed)


def recurrent(name, gates):
    layer = weights(2, 3 * gates, 4), weights(2, 3 * gates, 3), None, None, (2, "T", 3)
    return case(name, (5, "T", 4), *layer, hidden_size=3, direction="bidirectional", outputs=2)


POOLINGS = [
    {"kernel_shape": [3], "strides": [2], "pads": [1, 0]},
    {"kernel_shape": [3], "strides": [3], "pads": [1, 1], "ceil_mode": 1},
    {"kernel_shape": [4], "strides": [3], "auto_pad": "SAME_LOWER"},
    {"kernel_shape": [2], "auto_pad": "SAME_UPPER"},
]
CASES = [
    *(elementwise(name) for name in ELEMENTWISE if name != "Where"),
    *(case(name, X, [1], keepdims=kept) for name in REDUCTIONS if name.startswith("Reduce") for kept in (0, 1)),
    *(case(name, X, axis=1, keepdims=0) for name in ("ArgMax", "ArgMin")),
    *(case(name, ("T", 4, 3)) for name in ("GlobalAveragePool", "GlobalMaxPool")),
    *(case(name, X, axis=1) for name in ("Softmax", "LogSoftmax", "Hardmax", "LpNormalization")),
    *(case(name, ("T", 2, 4), weights(2, 4), axis=1) for name in ("LayerNormalization", "RMSNormalization")),
    *(case(name, X, **pooling) for name in ("MaxPool", "AveragePool") for pooling in POOLINGS),
    *(recurrent(name, gates) for name, gates in {"LSTM": 4, "GRU": 3, "RNN": 1}.items()),
    case("Where", FLAGS, X, (4, 1)),
    case("LpPool", X, **POOLINGS[0]),
    case("InstanceNormalization", ("T", 4, 3), weights(4), weights(4)),
    case("GroupNormalization", ("T", 4, 3), weights(4), weights(4), num_groups=2),
    case("BatchNormalization", X, *[weights(4)] * 4),
    case("LRN", (2, 4, 3, "T"), size=3),
    case("QuantizeLinear", X, weights(4) / 50, np.zeros(4, np.uint8)),
    case("DequantizeLinear", WHOLE, 0.5),
    case("TopK", X, [2], axis=1, outputs=2),
    case("CumSum", X, 1),
    case("DFT", ("T", 3, 4, 1)),
    case("STFT", (2, "T", 2), 2, weights(4), onesided=0),
    case("Reshape", X, [0, -1, 2]),
    case("Flatten", X, axis=1),
    case("Squeeze", (2, 1, "T"), [-2]),
    case("Unsqueeze", X, [0, -2]),
    case("Transpose", X, perm=[2, 0, 1]),
    case("Expand", (1, "T"), [2, 3, 1]),
    case("Tile", X, [1, 1, 2]),
    case("Trilu", ("T", 3, 3)),
    case("DepthToSpace", (2, 4, 3, "T"), blocksize=2),
    case("SpaceToDepth", ("T", 3, 4, 2), blocksize=2),
    case("Split", X, [1, 3], axis=1, outputs=2),
    case("Concat", X, (2, 4, 3), axis=2),
    case("Concat", X, X, axis=0),
    case("Gather", X, (np.int64, 3, 5), axis=1),
    case("GatherElements", X, (np.int64, 2, 3, "T"), axis=1),
    case("ScatterElements", X, (np.int64, 2, 1, "T"), (2, 1, "T"), axis=1),
    case("OneHot", (np.int64, 2, "T"), 4, [0.0, 1.0], axis=1),
    case("Range", 1, lambda b: b.Squeeze(b.Shape(b.input("x", np.float32, ["T"]))), 3),
    case("ConstantOfShape", lambda b: b.Shape(b.input("x", np.float32, X))),
    case("Slice", X, [2], [-1], [2], [3]),
    case("Slice", X, [-12, 1], [END, 9], [-1, 1]),
    case("Slice", X, lambda b: b.Sub(length(b), 12), [12], [2]),
    case("Pad", X, [0, 0, 2, 0, 0, -1]),
    case("Pad", X, [1, 2], None, [-1]),
    case("Resize", X, None, [1.0, 1.0, 2.0], mode="linear"),
    case("Resize", X, None, None, lambda b: b.Concat([2, 4], b.Add(length(b), 3), axis=0)),
    case("Conv", X, weights(3, 4, 3), strides=[2], dilations=[2], pads=[3, 1]),
    case("Conv", (2, 4, 3, "T"), weights(3, 4, 1, 4), strides=[1, 2], auto_pad="SAME_UPPER"),
    case("ConvTranspose", X, weights(4, 3, 5), strides=[2], pads=[1, 2], output_padding=[1]),
    case("ConvTranspose", X, weights(4, 3, 5), strides=[2], auto_pad="SAME_UPPER"),
    case("MatMul", (2, 1, "T", 4), (3, 4, 5)),
    case("MatMul", (4,), (2, 4, "T")),
    case("Gemm", (4, "T"), (3, 4), (3,), transA=1, transB=1),
    case("Einsum", X, (2, 4, 3), equation="bct,bcd->tbd"),
]
IDS = [f"{op_type}-{number}" for number, (op_type, _, _) in enumerate(CASES)]


class Trial:
    def __init__(self, op_type, operands, attributes):
        # ONNX Runtime has some of the operators at one of these opsets only.
        self.model = new_model(op_type, {"RMSNormalization": 23, "Swish": 24}.get(op_type, 21))
        b = Builder(self.model.graph)
        results = b.op(op_type, *(self._operand(b, operand) for operand in operands), **attributes)
        self.node = (results[0] if isinstance(results, tuple) else results).producer()
        self.record, self.facts = record_of(self.node), Facts(self.model)
        for value in b.finish(*self.node.outputs).outputs:
            value.dtype = self.facts.dtype(value)
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads, options.log_severity_level = 1, 4
        self._session = onnxruntime.InferenceSession(ir.to_proto(self.model).SerializeToString(), options)

    @staticmethod
    def _operand(b, operand):
        if not isinstance(operand, tuple):
            return operand(b) if callable(operand) else operand
        dtype, *shape = operand if isinstance(operand[0], type) else (np.float32, *operand)
        return b.input("x", dtype, shape)

    def feeds(self, length, seed=0):
        random, feeds = np.random.default_rng(seed), {}
        for value in self.model.graph.inputs:
            shape, dtype = [length if dim == "T" else dim for dim in dims(value)], value.dtype.numpy()
            numbers = random.uniform(-0.9, 0.9, shape) if dtype.kind == "f" else random.integers(0, 4, shape)
            feeds[value] = numbers.astype(dtype)
        return feeds

    def run(self, feeds):
        return self._session.run(None, {value.name: np.ascontiguousarray(x) for value, x in feeds.items()})

    def at(self, sizes, length):
        return [evaluate(size, dict.fromkeys(self.facts.named.values(), length)) for size in sizes]

    def changes(self, feeds, value, axis, position):
        """For each output, which numbers change when one frame of an input does."""
        other, frame = feeds[value].copy(), (slice(None),) * axis + (position,)
        other[frame] = other[frame] + 100 if other.dtype.kind == "f" else other[frame] == 0
        pairs = zip(self.run(feeds), self.run(feeds | {value: other}), strict=True)
        return [~np.isclose(old, new, atol=1e-5, equal_nan=True) for old, new in pairs]


@cache
def trial(number):
    return Trial(*CASES[number])


def cases_with(holds):
    numbers = [number for number, (op_type, _, _) in enumerate(CASES) if holds(op_type)]
    return pytest.mark.parametrize("number", numbers, ids=[IDS[number] for number in numbers])


def test_every_record_has_a_case():
    assert {op_type for op_type, _, _ in CASES} == RECORDS.keys() - set(CONTROL)


@cases_with(lambda name: True)
def test_the_shape_is_known_at_every_length(number):
    t = trial(number)
    for length in LENGTHS:
        assert t.at(t.facts.shape(t.node.outputs[0]), length) == list(t.run(t.feeds(length))[0].shape)


@cases_with(lambda name: True)
def test_the_shape_is_known_at_a_fixed_length(number):
    t = Trial(*CASES[number])
    feeds = t.feeds(LENGTHS[0])
    for value, array in feeds.items():
        value.shape = ir.Shape(array.shape)
    assert Facts(t.model).shape(t.node.outputs[0]) == t.run(feeds)[0].shape


@cases_with(lambda name: RECORDS[name].axes)
def test_a_frame_that_moves_or_changes_along_a_labelled_axis_does_just_that_in_the_results(number):
    t = trial(number)
    feeds, (inputs, outputs) = t.feeds(LENGTHS[0]), t.record.axes(t.node, t.facts)
    inputs = {value: labels for value, labels in zip(t.node.inputs, inputs, strict=False) if value in feeds}
    outputs = [outputs[min(index, len(outputs) - 1)] for index in range(len(t.node.outputs))]
    results, checked = t.run(feeds), 0
    for labels, array in [*((inputs[x], feeds[x]) for x in inputs), *zip(outputs, results, strict=True)]:
        assert len(labels) == array.ndim
    for label in set(outputs[0]) - {None}:
        along = {x: labels.index(label) for x, labels in inputs.items() if label in labels}
        along = {x: axis for x, axis in along.items() if feeds[x].shape[axis] > 1}
        moved = t.run(feeds | {x: np.roll(feeds[x], 1, axis) for x, axis in along.items()})
        for labels, old, new in zip(outputs, results, moved, strict=True):
            np.testing.assert_allclose(new, np.roll(old, 1, labels.index(label)), atol=1e-5)
        for x, axis in along.items():
            checked += 1
            for labels, changed in zip(outputs, t.changes(feeds, x, axis, 1), strict=True):
                assert not np.delete(changed, 1, labels.index(label)).any()
    assert checked


@cases_with(lambda name: RECORDS[name].windows)
def test_a_frame_reaches_the_results_whose_windows_cover_it(number):
    t = trial(number)
    source, dilation = t.node.inputs[0], max(t.node.attributes.get_ints("dilations", [1]))
    for length in LENGTHS:
        feeds = t.feeds(length)
        for axis, window in t.record.windows(t.node, t.facts).items():
            before, _, span, step = t.at(window, length)
            for position in range(feeds[source].shape[axis]):
                changed = np.moveaxis(t.changes(feeds, source, axis, position)[0], axis, 0)
                taps = range(0, span, dilation)
                covering = [index for index in range(len(changed)) if position + before - index * step in taps]
                assert [index for index, frame in enumerate(changed) if frame.any()] == covering


@cases_with(lambda name: name in MOVES)
def test_a_move_makes_no_new_number(number):
    t = trial(number)
    feeds = t.feeds(LENGTHS[0])
    given, result = feeds[t.node.inputs[0]], t.run(feeds)[0]
    assert np.isin(result, given).all()
    assert np.array_equal(result.ravel(), given.ravel()) or t.node.op_type not in RESHAPES
