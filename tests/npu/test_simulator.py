"""Real artifacts, the real toolkit and its simulator. No board."""

import json
import shutil
import subprocess

import numpy as np
import onnx_ir as ir
import pytest

import deploykit
from deploykit import DeploykitError
from deploykit.artifact.manifest import read_manifest
from deploykit.cli import invoke
from deploykit.graph.reference import Reference
from deploykit.machines import emulator_command, find_target
from deploykit.npu.environment import chosen_python
from deploykit.npu.split import split
from deploykit.npu.toolkit import start_toolkit
from tests.npu.graphs import feeds, layer, parse

pytestmark = pytest.mark.skipif(not chosen_python(), reason="needs Rockchip's toolkit: run `deploykit setup rknn`")

FORMS = {
    "LSTM": {"kind": "LSTM", "outputs": "y h c", "units": 128},
    "GRU": {"kind": "GRU", "outputs": "h", "direction": "bidirectional", "batch": "B", "lengths": True},
}


def samples(model, lengths=(1, 16, 21, 35)):
    return [feeds(model, seed=seed, T=length, B=2) for seed, length in enumerate(lengths)]


@pytest.fixture(scope="module")
def artifacts(tmp_path_factory):
    folder = tmp_path_factory.mktemp("npu")
    for kind, form in FORMS.items():
        ir.save(layer(**form), folder / f"{kind}.onnx")
        deploykit.compile(folder / f"{kind}.onnx", folder / kind, target="rk3588-npu", name="net")
    return folder


def placed(report, operator):
    layers = [each for region in report["regions"] for each in region["layers"]]
    return {(each["place"], each["dtype"]) for each in layers if operator in each["operator"]}


@pytest.mark.parametrize("kind", FORMS)
def test_a_layer_runs_on_the_npu_in_fp16(kind, artifacts):
    report = read_manifest(artifacts / kind).npu
    assert (report["share"], placed(report, kind)) == (1, {("NPU", "FLOAT16")})
    assert all(region["weight_bytes"] > 0 and region["internal_bytes"] > 0 for region in report["regions"])
    result = deploykit.verify(artifacts / kind, samples(layer(**FORMS[kind])))
    assert result.passed
    assert "simulator, not a board" in str(result.place)
    assert 45 < result.accuracy.snr < 90  # fp16's error: over 90 dB, the simulator would not have been asked


@pytest.mark.slow
def test_plain_operators_take_the_place_of_the_npu_s_own_layer(artifacts, tmp_path):
    result = deploykit.compile(artifacts / "LSTM.onnx", tmp_path / "plain", target="rk3588-npu", npu_plain_ops=True)
    assert result.npu["share"] == 1 and not placed(result.npu, "LSTM")
    assert 45 < deploykit.verify(result.artifact, samples(layer(**FORMS["LSTM"]), [1, 21])).accuracy.snr < 90


@pytest.mark.slow
def test_a_result_that_is_read_in_several_shapes_leaves_the_npu_once(tmp_path):
    model = parse(
        """g (float[1, 1, 128] x, float[1, 1, 128] h0, float[1, 1, 128] c0)
            => (float[1, 1, 128] h, float[1, 1, 128] c, float[1, 128, 1] turned, float[1, 1, 128] out)
            <int64[1] ways = {1}> {
            y, h, c = LSTM<hidden_size = 128>(x, W, R, "", "", h0, c0)
            frame = Squeeze(y, ways)
            turned = Transpose<perm = [0, 2, 1]>(frame)
            dense = MatMul(frame, D)
            mixed = Mul(dense, h)
            wide = Conv(turned, K)
            back = Transpose<perm = [0, 2, 1]>(wide)
            sum = Add(mixed, back)
            more = MatMul(sum, D)
            out = Div(more, gain)
        }""",
        W=(1, 512, 128),
        R=(1, 512, 128),
        D=(128, 128),
        K=(128, 128, 1),
        gain=(1,),
    )
    assert [len(region.model.graph.outputs) for region in split(model).regions] == [3]
    ir.save(model, tmp_path / "step.onnx")
    deploykit.compile(tmp_path / "step.onnx", tmp_path / "step", target="rk3588-npu")
    assert deploykit.verify(tmp_path / "step", samples(model)).accuracy.snr > 45


@pytest.mark.slow
def test_an_embedding_feeds_a_convolution_of_one_frame(tmp_path):
    """The toolkit never finishes this convolution if it is given the input's own shape."""
    model = parse(
        """g (int64[1] token) => (float[1, 256, 1] y) <int64[1] last = {2}> {
            row = Gather(E, token)
            frame = Unsqueeze(row, last)
            y = Conv(frame, K)
        }""",
        E=(5, 256),
        K=(256, 256, 1),
    )
    ir.save(model, tmp_path / "net.onnx")
    assert deploykit.compile(tmp_path / "net.onnx", tmp_path / "out", target="rk3588-npu").npu["share"] == 1
    assert deploykit.verify(tmp_path / "out", [{"token": np.array([token])} for token in range(5)]).passed


@pytest.mark.slow
def test_a_layer_that_the_toolkit_gives_to_the_cpu_is_shown_there():
    model = parse(
        "g (float[1, 9, 1, 129] x) => (float[1, 16, 1, 125] y) { y = Conv(x, K) }",
        K=(16, 9, 1, 5),
    )
    (region,) = split(model).regions
    with start_toolkit("rk3588") as toolkit:
        layers = toolkit.build(region.model, "fp16", [], "").layers
    assert {(each.operator, each.place) for each in layers} == {("Reshape", "CPU"), ("Conv", "NPU")}


def test_a_missing_runtime_is_a_status(artifacts):
    command = [*emulator_command(find_target("rk3588-npu")), artifacts / "GRU/bin/net-run", "--self-test"]
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    assert done.returncode == 2
    assert "librknnrt.so" in done.stderr


def test_a_runtime_that_sees_other_tensors_is_a_status(artifacts, tmp_path):
    copy = shutil.copytree(artifacts / "LSTM", tmp_path / "copy")
    shutil.copy(copy / "verify/npu/region1.onnx", copy / "verify/npu/region0.onnx")
    with pytest.raises(DeploykitError, match="the NPU failed"):
        deploykit.verify(copy)


def test_an_npu_whose_lstm_is_wrong_fails_to_open_and_names_plain_operators(artifacts, tmp_path):
    path = shutil.copytree(artifacts / "LSTM", tmp_path / "copy") / "verify/npu/region0.onnx"
    region = ir.load(path)
    (node,) = (node for node in region.graph if node.op_type == "LSTM")
    node.inputs[2].const_value = ir.tensor(np.roll(node.inputs[2].const_value.numpy(), 128, axis=1))  # by one gate
    ir.save(region, path)
    with pytest.raises(DeploykitError, match=r"region 0 failed its known-answer check.*--npu-plain-ops"):
        deploykit.verify(tmp_path / "copy")


def test_a_model_with_nothing_for_the_npu_needs_no_runtime(tmp_path, capsys):
    ir.save(layer("RNN", steps=4), tmp_path / "rnn.onnx")
    assert invoke(["compile", str(tmp_path / "rnn.onnx"), "--target", "rk3566-npu", "-o", str(tmp_path / "out")]) == 0
    assert "the NPU has no plain RNN" in capsys.readouterr().out
    command = [*emulator_command(find_target("rk3566-npu")), tmp_path / "out/bin/rnn-run", "--self-test"]
    assert subprocess.run(command, capture_output=True, check=False).returncode == 0


@pytest.mark.parametrize(
    ("kind", "min_snr", "first_state", "flags", "dtype"),
    [
        ("LSTM", 15, 0.2, [], "INT8"),
        # The NPU clips a first state at 1, which four times these would pass.
        pytest.param("LSTM", 20, 1, [], "FLOAT16", marks=pytest.mark.slow),
        pytest.param("LSTM", 50, 0.2, ["--npu-int16"], "INT16", marks=pytest.mark.slow),
        pytest.param("GRU", 15, 0.2, [], "FLOAT16", marks=pytest.mark.slow),
    ],
)
def test_the_budget_chooses_a_precision_with_headroom(kind, min_snr, first_state, flags, dtype, tmp_path, capsys):
    def inputs(lengths, gain=1):
        return [
            {name: x * gain * (1 if name == "x" else first_state) for name, x in arrays.items()}
            for arrays in samples(model, lengths)
        ]

    ir.save(model := layer(kind, outputs="y"), tmp_path / "source.onnx")
    (tmp_path / "data").mkdir()
    for index, arrays in enumerate(calibration := inputs([40] * 8)):
        np.savez(tmp_path / f"data/{index}.npz", **arrays)
    deploykit.export(tmp_path / "source.onnx", tmp_path / "net.onnx")
    deploykit.quantize(tmp_path / "net.onnx", tmp_path / "small.onnx", calibration=tmp_path / "data", min_snr=min_snr)
    arguments = [tmp_path / "small.onnx", "--target", "rk3588-npu", "-o", tmp_path / "out", "--json", *flags]
    assert invoke(["compile", *map(str, arguments)]) == 0
    assert placed(json.loads(capsys.readouterr().out)["npu"], kind) == {("NPU", dtype)}
    result = deploykit.verify(tmp_path / "out", [*inputs([33, 34]), *inputs([35, 36], gain=4)])
    assert result.passed and result.accuracy.outputs[0].worst_snr > min_snr
    stored = b"".join(path.read_bytes() for path in (tmp_path / "out/verify/npu").iterdir())
    assert not any(arrays["x"][0].tobytes() in stored for arrays in calibration)


@pytest.mark.slow
@pytest.mark.parametrize("target", ["rk3576-npu", "rk3568-npu", "rk3566-npu"])
def test_the_other_chips_take_the_same_regions(target):
    regions = [region for form in FORMS.values() for region in split(layer(**form)).regions]
    with start_toolkit(find_target(target).npu) as toolkit:
        for region in regions:
            built, arrays = toolkit.build(region.model, "fp16", [], target), feeds(region.model)
            assert {each.place for each in built.layers if each.operator in ("exLSTM", "exGRU", "Conv")} == {"NPU"}
            expected = Reference(region.model).run(arrays).values()
            for got, wanted in zip(toolkit.simulate(built, list(arrays.values())), expected, strict=True):
                np.testing.assert_allclose(got, wanted, atol=5e-3)
