"""Any cell under a Scan: its results, and that it runs as hoisted products and one kernel for the steps."""

import numpy as np
import onnx_ir as ir
import onnxruntime
import pytest

import deploykit
from deploykit.artifact.manifest import read_manifest
from deploykit.errors import DeploykitError
from deploykit.frontends import normalize
from deploykit.graph.build import Builder, new_model
from tests.compiler.running import artifact, compiled, parse, side_by_side
from tests.random_graphs.cells import LayerNormLSTM, MinGRU, ProjectedLSTM, StateSpace

RANDOM = np.random.default_rng(0)
INPUTS, UNITS = 48, 50
# How many products take a tile of steps at once.
HOISTED = {ProjectedLSTM: 1, LayerNormLSTM: 1, MinGRU: 2, StateSpace: 4}


def normal(*shape):
    return np.float32(RANDOM.normal(size=shape))


def scanned(kind, batch=1, backwards=0, seed=0):
    model, cell = new_model("cell", 18), kind(np.random.default_rng(seed), INPUTS, UNITS)
    b = Builder(model.graph)
    x, body = b.input("x", np.float32, ["T", batch, INPUTS]), b.subgraph("step")
    states = [body.input("state", np.float32, [batch, n]) for n in cell.widths]
    y, nexts = cell.step(body, body.input("frame", np.float32, [batch, INPUTS]), *states)
    firsts = [b.Expand(normal(n), b.Concat(b.Shape(x, start=1, end=2), [n], axis=0)) for n in cell.widths]
    options = {"num_scan_inputs": 1, "scan_input_directions": [backwards], "outputs": len(states) + 1}
    b.finish(b.Scan(*firsts, x, body=body.finish(*nexts, y), **options)[-1])
    model.graph.outputs[0].name = "y"
    for value in (*model.graph.outputs, *body.graph.outputs):
        value.dtype = ir.DataType.FLOAT
    return ir.to_proto(model)


def assert_match(models, shapes):
    """Each model has the input x and the output y."""
    together = deploykit.load(artifact(side_by_side(models)))
    sessions = [onnxruntime.InferenceSession(model.SerializeToString()) for model in models]
    for each in shapes:
        inputs = [normal(*shape) for shape in each]
        results = together.run({f"{i}_x": x for i, x in enumerate(inputs)})
        for i, (session, x) in enumerate(zip(sessions, inputs, strict=True)):
            np.testing.assert_allclose(results[f"{i}_y"], *session.run(None, {"x": x}), 1e-4, 1e-4, err_msg=str(i))


def test_cells_match_onnx_runtime_across_tiles():
    batches = [1, 5, "B", 1]
    models = [scanned(kind, batch, i % 2) for i, (kind, batch) in enumerate(zip(HOISTED, batches, strict=True))]
    assert_match(models, [[(steps, 3 if n == "B" else n, INPUTS) for n in batches] for steps in (1, 9, 48, 49, 101)])


@pytest.mark.parametrize("kind", HOISTED)
def test_a_cell_takes_the_fast_path(kind):
    made = compiled(ir.to_proto(normalize(ir.from_proto(scanned(kind)), check=False)))
    kinds = [site.kind for site in made.sites]
    assert (kinds.count("recurrence"), kinds.count("dense")) == (1, HOISTED[kind])
    assert made.workspace_limit < 300_000  # for a million steps


def test_a_staged_input_takes_room_for_the_batch_at_hand():
    text = "g (float[T, B, 8] x) => (float[] y) { r = Relu(x)  all, y = GRU<hidden_size = 4>(r, W, R) }"
    assert compiled(parse(text, W=normal(1, 12, 8), R=normal(1, 12, 4))).workspace_for([1000, 1]) < 20_000


def test_a_narrow_input_is_projected_inside_the_step():
    def layer(op, gates, inputs, batch, options=""):
        text = f"""g (float[T, {batch}, {inputs}] x) => (float[] y) {{
            r = Relu(x)  y = {op}<hidden_size = 19{options}>(r, W, R, B) }}"""
        count = 2 if "bidirectional" in options else 1
        rows = (count, gates * 19)
        return parse(text, W=normal(*rows, inputs), R=normal(*rows, 19) / 5, B=normal(count, 2 * rows[1]))

    models = [layer("LSTM", 4, 1, 1), layer("GRU", 3, 4, 3, ', direction = "bidirectional"')]
    assert "dense" not in {site.kind for model in models for site in compiled(model).sites}
    assert_match(models, [[(steps, 1, 1), (steps, 3, 4)] for steps in (1, 50)])


def test_a_joined_input_is_hoisted_and_quantized(tmp_path):
    model = next(m for seed in range(20) if "Concat" in str((m := scanned(ProjectedLSTM, seed=seed)).graph.node[-1]))
    (tmp_path / "cell.onnx").write_bytes(model.SerializeToString())
    exported = deploykit.export(tmp_path / "cell.onnx", tmp_path / "exported.onnx").path
    samples = [{"x": normal(30, 1, INPUTS)} for _ in range(12)]
    quantized = deploykit.quantize(exported, tmp_path / "int8.onnx", calibration=samples[:8]).path
    folder = deploykit.compile(quantized, tmp_path / "cell").artifact
    assert deploykit.verify(folder, samples[8:]).passed
    sites = [site for site in read_manifest(folder).sites if site.kind in ("dense", "recurrence")]
    assert [(site.kind, site.precision[:4]) for site in sites] == [("dense", "int8"), ("recurrence", "int8")]


CONSTANTS = {"W": normal(12, 12) / 4, "R": normal(12, 12) / 4, "first": normal(1, 12), "table": normal(3, 12)}
CONSTANTS |= {"zero": [0], "one": [1], "half": np.float32(0.5), "far": np.float32(30), "start": np.int64(0)}
UPDATE = "a = MatMul(f, W)  b = MatMul(h, R)  s = Add(a, b)  new = Tanh(s)"
AWKWARD = [
    # The output layer reads the old state, or the old and the new one.
    f"{UPDATE}  out = MatMul(h, W)",
    f"{UPDATE}  p = MatMul(new, W)  out = Add(p, h)",
    # An output layer that moves behind the steps, and that reads what moved in front of them.
    f"{UPDATE}  p = MatMul(new, W)  q = Softmax(p)  r = MatMul(q, R)  out = Add(r, a)",
    # A product of the whole sequence, which is the same in every step.
    f"{UPDATE}  keys = MatMul(x, R)  w = Mul(keys, new)  out = ReduceMean<keepdims = 0>(w, zero)",
    # Each step reads another number of frames.
    f"{UPDATE}  n = Add(i, one)  past = Slice(x, zero, n, zero)  p = MatMul(past, W)"
    "  out = ReduceMax<keepdims = 0>(p, zero)",
    # A checked index in front of a product.
    "k = ArgMax<axis = 1, keepdims = 0>(f)  three = Add(one, one)  m = Mod(k, three)  e = Gather(table, m)"
    "  g = Add(e, f)  a = MatMul(g, W)  new = Sub(a, h)  out = Tanh(new)",
    # An output layer that reads at a place which the driver works out in each step.
    f"{UPDATE}  k = ArgMax<axis = 1, keepdims = 0>(new)  shift = Neg(k)  pads = Concat<axis = 0>(zero, k, zero, shift)"
    "  p = Pad(new, pads)  shape = Shape(f)  q = Reshape(p, shape)  out = MatMul(q, W)",
    # A recurrence inside the step, which does not read the state.
    "t = Transpose(f)  inner = Scan(first, t) <num_scan_inputs = 1, body = b (float[1, 12] u, float[1] v)"
    "  => (float[1, 12] w) { j = MatMul(u, R)  l = Add(j, v)  w = Tanh(l) }>"
    "  a = MatMul(inner, W)  new = Sub(a, h)  out = Tanh(new)",
]


def awkward(body):
    text = f"""g (float[T, 1, 12] x) => (float[T, 1, 12] y) {{
        size = Shape<end = 1>(x)  count = Squeeze(size)  pace = Squeeze(one)  steps = Range(start, count, pace)
        last, y = Scan(first, x, steps) <num_scan_inputs = 2, body = step (float[1, 12] h, float[1, 12] f, int64 i)
            => (float[1, 12] new, float[1, 12] out) {{ {body} }}> }}"""
    return parse(text, **CONSTANTS)


def test_work_moves_out_of_a_step_only_where_it_may():
    assert_match(list(map(awkward, AWKWARD)), [[(steps, 1, 12)] * len(AWKWARD) for steps in (1, 5, 50)])


def test_a_gate_keeps_its_relative_accuracy_where_its_logarithm_is_taken():
    body = "new = Neg(h)  low = Sub(f, far)  z = Sigmoid(low)  p = Mul(z, half)  out = Log(p)"
    x = normal(3, 1, 12)
    np.testing.assert_allclose(deploykit.load(artifact(awkward(body))).run({"x": x})["y"], x - 30 - np.log(2), 1e-6)


def test_no_product_moves_in_front_of_the_check_of_its_index():
    body = "k = Cast<to = 7>(f)  m = ReduceMax<keepdims = 0>(k, one)  e = Gather(table, m)  g = Add(e, f)"
    model = deploykit.load(artifact(awkward(f"{body}  a = MatMul(g, W)  new = Sub(a, h)  out = Tanh(new)")))
    x = np.zeros((5, 1, 12), np.float32)
    x[3] = 1e12  # far outside any memory
    with pytest.raises(DeploykitError, match="range"):
        model.run({"x": x})
