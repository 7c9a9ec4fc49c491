"""Samples come from the user's own pipeline, and a live module builds from them."""

import numpy as np
import onnx
import onnxruntime
import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import deploykit
from deploykit import DeploykitError
from deploykit.samples import Interface, Samples, Tensor
from deploykit.samples.sources import read_npz
from tests.compiler.running import parse


@pytest.fixture(autouse=True)
def in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    torch.manual_seed(0)


def saved(tmp_path):
    return [read_npz(file) for file in sorted(tmp_path.glob("calibration/*"))]


def read(shape, states=(), stream=None):
    interface = Interface((Tensor("x", "float32", shape),), (), states, {}, stream)
    return [sample.arrays["x"] for sample in Samples("calibration", interface)]


class Classifier(nn.Module):
    def __init__(self, batch_first=True):
        super().__init__()
        self.lstm, self.head = nn.LSTM(4, 32, batch_first=batch_first), nn.Linear(32, 3)

    def forward(self, x):
        return self.head(self.lstm(x)[0].mean(int(self.lstm.batch_first)))


class Step(Classifier):
    def forward(self, x, state=None):
        y, state = self.lstm(x, state)
        return self.head(y), state


class Keeper(Step):
    hidden = None

    def forward(self, x):
        y, self.hidden = super().forward(x, self.hidden)
        return y


class Buffered(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("total", torch.ones(4))

    def forward(self, x):
        self.total.add_(x.sum((0, 1)).tanh())
        return x * self.total


def test_each_call_is_a_sample_and_the_module_is_left_as_it_was(tmp_path):
    net, buffer = Classifier(), torch.zeros(1, 5, 4)
    inputs, attributes = torch.randn(3, 1, 5, 4), set(vars(net))
    with deploykit.record(net, "calibration"):
        results = [net(buffer.copy_(inputs[0])), net(x=buffer.copy_(inputs[1])), net.forward(buffer.copy_(inputs[2]))]
    np.testing.assert_equal(saved(tmp_path), [{"x": x.numpy()} for x in inputs])
    assert set(vars(net)) == attributes and not net.lstm._forward_pre_hooks
    assert all(torch.equal(result, net(x)) for result, x in zip(results, inputs, strict=True))


@pytest.mark.parametrize("batch_first", [True, False])
def test_a_recorded_batch_exports_with_a_batch_of_one(batch_first):
    net, x = Classifier(batch_first), torch.randn(11, 6, 4)
    with deploykit.record(net):
        for batch in x.split(8):
            net(batch if batch_first else batch.transpose(0, 1))
    (tensor,) = deploykit.export(net, "m.onnx", data={"calibration": "calibration"}).inputs
    assert tensor.shape == ((1, "T", 4) if batch_first else ("T", 1, 4))
    np.testing.assert_array_equal(np.squeeze(read(tensor.shape)), x)


def fed_back(net, streams):
    for stream in streams:
        state = None
        for x in stream:
            _, state = net(x, state)
            state = tuple(each.detach() for each in state)


def kept(net, streams):
    for stream in streams:
        net.hidden = None
        for x in stream:
            net(x)


def buffered(net, streams):
    for stream in streams:
        net.total.fill_(1)
        for x in stream:
            net(x)


def in_turns(net, streams):
    states = [None] * len(streams)
    for call in range(max(map(len, streams))):
        for number, stream in enumerate(streams):
            if call < len(stream):
                _, states[number] = net(stream[call], states[number])


PIPELINES = {
    "fed back": (Step, fed_back),
    "in turns": (Step, in_turns),
    "in an attribute": (Keeper, kept),
    "in a buffer": (Buffered, buffered),
    "in TorchScript": (lambda: torch.jit.script(Buffered()), buffered),
}


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.parametrize("kind", PIPELINES)
def test_it_knows_where_a_stream_starts(kind, tmp_path):
    make, pipeline = PIPELINES[kind]
    net, streams = make(), [torch.randn(calls, 1, 2, 4) for calls in (5, 1, 7)]
    streams.append(streams[0])
    with deploykit.record(net):
        pipeline(net, streams)
    np.testing.assert_equal(saved(tmp_path), [{"x": stream.numpy()} for stream in streams])
    assert [x.shape for x in read((1, "T", 4), ("h",), "T")] == [(1, 2 * len(stream), 4) for stream in streams]


def test_a_last_shorter_chunk_is_left_out(tmp_path):
    net, x = Keeper(), torch.randn(1, 14, 4)
    with deploykit.record(net):
        kept(net, [x.split(4, 1)] * 2)
    assert [sample["x"].shape for sample in saved(tmp_path)] == [(3, 1, 4, 4)] * 2


def test_an_attribute_that_is_only_written_leaves_the_calls_apart():
    class Noting(Classifier):
        def forward(self, x):
            self.last = super().forward(x)
            return self.last

    net, inputs = Noting(), torch.randn(3, 1, 5, 4)
    with deploykit.record(net):
        for x in inputs:
            net(x)
    np.testing.assert_array_equal(read((1, "T", 4)), inputs)


def test_a_state_that_starts_anywhere_is_an_input(tmp_path):
    cell = nn.GRUCell(4, 8)
    with deploykit.record(cell.forward):
        for h in torch.randn(3, 1, 8):
            for x in torch.randn(4, 1, 4):
                h = cell(x, h)
    assert [list(sample) for sample in saved(tmp_path)] == [["input", "hx"]] * 12


def test_a_session_and_the_state_that_it_feeds_back(tmp_path):
    text = """g (float[1, 4] x, float[1, 4] h, float gain) => (float[1, 4] y, float[1, 4] hn) {
        s = Add(x, h) hn = Tanh(s) y = Mul(s, gain) }"""
    onnx.save(parse(text), "step.onnx")
    session, streams = onnxruntime.InferenceSession("step.onnx"), torch.randn(3, 6, 1, 4).numpy()

    def pipeline():
        for stream in streams:
            h = np.zeros((1, 4), np.float32)
            for x in stream:
                h, _ = session.run(["hn", "y"], {"x": x, "h": h, "gain": np.array(2, np.float32)})

    with deploykit.record(session):
        pipeline()
    np.testing.assert_equal(saved(tmp_path), [{"x": x, "gain": [2] * 6} for x in streams])
    assert deploykit.export("step.onnx", data={"calibration": "calibration"}).state == {"h": "hn"}
    with pytest.raises(DeploykitError, match=r'recorded as a stream.*\[state\] h = "hn"'):
        deploykit.quantize("step.onnx", calibration="calibration")

    with deploykit.record(session, streams=False):
        pipeline()
    assert deploykit.quantize("step.onnx", calibration="calibration").accuracy.samples == 9


def test_only_a_whole_recording_replaces_an_earlier_one_and_nothing_else(tmp_path):
    net = Classifier()
    with deploykit.record(net):
        net(torch.randn(1, 5, 4))
    with pytest.raises(KeyboardInterrupt), deploykit.record(net):
        net(torch.randn(1, 6, 4))
        raise KeyboardInterrupt
    with pytest.raises(DeploykitError, match="never called this Classifier's `forward`"), deploykit.record(net):
        net.lstm(torch.randn(1, 6, 4))
    np.savez("calibration/mine.npz", x=np.zeros((1, 7, 4)))
    with pytest.raises(DeploykitError, match="did not make"), deploykit.record(net):
        pass
    with pytest.raises(DeploykitError, match="a str cannot be recorded"), deploykit.record("model.onnx"):
        pass
    assert [sample["x"].shape[1] for sample in saved(tmp_path)] == [5, 7] and "forward" not in vars(net)


def test_a_recorded_state_becomes_the_artifacts():
    net, streams = Step(), torch.randn(2, 4, 3, 1, 4)
    with deploykit.record(net):
        fed_back(net, streams)
    exported = deploykit.export(net, data={"calibration": "calibration"})
    assert list(exported.state) == ["state_0", "state_1"]
    deploykit.run(deploykit.compile().artifact, "calibration", "results")
    (got,) = np.load("results/001_2.npz").values()
    np.testing.assert_allclose(got[:, 0, 0], net(streams[1, :, 2].transpose(0, 1))[0][0].detach(), atol=1e-5)


def test_a_live_module_builds_from_a_loader():
    net, x = Classifier().train(), torch.randn(20, 9, 4)
    labels = net(x).argmax(1)

    def accuracy(sample, results):
        return results["output"].argmax() == sample["label"]

    loader = DataLoader(TensorDataset(x, labels), 8, shuffle=True)
    built = deploykit.build(net, calibration=loader, limit={"T": 50}, metric=accuracy, max_drop=0.2, seconds=0.01)
    measured = built.targets[0].verification.accuracy
    assert built.passed and built.source == "Classifier" and net.training
    assert (measured.samples, measured.reference_metric) == (20, 1)
    longer = torch.randn(1, 50, 4)
    got = deploykit.load(built.targets[0].artifact).run({"x": longer.numpy()})["output"]
    np.testing.assert_allclose(got, net(longer).detach(), atol=0.01)
